// The cases that a diagnosis of attention works from. Each set is gathered when it is first needed.
#pragma once

#include "fuzz/probe/relatives.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

class Specimens {
 public:
  Specimens(Runner& runner, const Gatherer<AttentionEvidence>& gatherer, Relatives<AttentionEvidence> near)
      : runner_(runner), gatherer_(gatherer), near_(std::move(near)) {}

  const Relatives<AttentionEvidence>& near() const { return near_; }
  // Those, then the wide ones and the scattered ones.
  const Relatives<AttentionEvidence>& all();
  // Among those of them that fail.
  size_t first_scattered() const { return first_scattered_; }
  // All, and some with one more option each. Under one option alone, many mistakes have the same effect.
  const Relatives<AttentionEvidence>& with_more_options();
  // A few of all that have the most room for probes.
  const std::vector<AttentionEvidence>& roomy();
  const std::vector<AttentionEvidence>& stretched();

 private:
  Runner& runner_;
  const Gatherer<AttentionEvidence>& gatherer_;
  Relatives<AttentionEvidence> near_;
  std::optional<Relatives<AttentionEvidence>> all_, with_more_options_;
  std::optional<std::vector<AttentionEvidence>> roomy_, stretched_;
  size_t first_scattered_ = 0;
};

// No index fits so many plainly wrong numbers by chance, though a kernel may take one query only.
bool bears_many_guesses(const std::vector<AttentionEvidence>& failing);

}  // namespace attncheck
