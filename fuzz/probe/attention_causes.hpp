// The order in which the ways to find a cause are tried.
#pragma once

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

class AttentionCauses {
 public:
  AttentionCauses(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                  Relatives<AttentionEvidence> relatives, const std::optional<Case>& unshrunk);

  Diagnosis find();
  // The rule for the part that is wrong, if it has one.
  Statement region();
  // The rule by which results are stored in the wrong place, if they are.
  Statement written_elsewhere();
  // Whether only empty rows are wrong, even on wide cases with rows that are nearly empty.
  bool spares_rows_with_keys();

 private:
  using Way = std::function<Diagnosis()>;

  // The near cases, then the wide ones and the scattered ones.
  const Relatives<AttentionEvidence>& all();
  // Those, and some with one more option each. Under one option alone, many mistakes have the same effect.
  const Relatives<AttentionEvidence>& with_more_options();
  // A few of those that have the most room for probes.
  const std::vector<AttentionEvidence>& roomy();
  const std::vector<AttentionEvidence>& stretched();

  void take(Diagnosis found);
  void otherwise(bool applies, const Way& way);
  void or_by_fitting(bool applies, const Way& way);
  Statement in_this_pass(const Statement& mistake) const;

  void try_named_mistakes();

  void try_masks();
  void try_places();
  void try_ranges_and_factors();
  void try_steps();
  Diagnosis misindexed(bool of_mask);
  Diagnosis misindexed_in_wrong_rows();
  Diagnosis roundings();
  Statement results_rule();
  Diagnosis steps_read_back();
  Diagnosis with_zeros_outside();

  Runner& runner_;
  const Gatherer<AttentionEvidence>& gatherer_;
  Relatives<AttentionEvidence> near_;
  const std::optional<Case>& unshrunk_;
  const size_t output_;
  const bool forward_;
  std::optional<Relatives<AttentionEvidence>> all_, with_more_options_;
  std::optional<std::vector<AttentionEvidence>> roomy_, stretched_;
  size_t first_scattered_ = 0;  // of those that fail
  bool has_zeros_outside_ = false;
  Diagnosis found_, effect_;
  Diagnosis on_small_cases_;  // which wide ones refute
};

}  // namespace attncheck
