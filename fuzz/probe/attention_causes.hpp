// The order in which the ways to find a cause are tried.
#pragma once

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/specimens.hpp"

namespace attncheck {

class AttentionCauses {
 public:
  AttentionCauses(Runner& runner, const Gatherer<AttentionEvidence>& gatherer, Specimens& specimens,
                  const std::optional<Case>& unshrunk);

  Diagnosis find();
  // Whether only empty rows are wrong, even on wide cases with rows that are nearly empty.
  bool spares_rows_with_keys();

 private:
  using Way = std::function<Diagnosis()>;

  const Relatives<AttentionEvidence>& all() { return specimens_.all(); }

  void take(Diagnosis found);
  void otherwise(bool applies, const Way& way);
  void or_by_fitting(bool applies, const Way& way);
  Statement in_this_pass(const Statement& mistake) const;

  void try_named_mistakes();

  void try_masks();
  void try_places();
  void try_ranges_and_factors();
  void try_steps();
  void try_edits();
  Diagnosis misindexed(bool of_mask);
  Diagnosis misindexed_in_wrong_rows();
  Diagnosis roundings();
  Diagnosis steps_read_back();
  Diagnosis with_zeros_outside();

  Runner& runner_;
  const Gatherer<AttentionEvidence>& gatherer_;
  Specimens& specimens_;
  const Relatives<AttentionEvidence>& near_;
  const std::optional<Case>& unshrunk_;
  const size_t output_;
  const bool forward_;
  bool has_zeros_outside_ = false;
  Diagnosis found_, effect_;
  Diagnosis on_small_cases_;  // which wide ones refute
  Statements refuted_;        // by a case that has no other fault
};

}  // namespace attncheck
