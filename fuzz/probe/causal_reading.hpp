// A key that keeps its own V may be read in another's place with no trace in the weights. Under a causal
// mask, though, each query has one key more than the one before, which shows what stands at that position.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// The case under a causal mask alone, with a query for each key. Nothing unless out is then wrong too.
std::optional<AttentionEvidence> under_causal_mask(Runner& runner, Case c);

struct Occupant {
  Index b, position, query;
  Index column;  // -1 for a key whose V is zeros
};

// From one head's weights under equal scores, with a column for each key or slot. Nothing unless each query
// adds one at most to those of the query before.
std::optional<std::vector<Occupant>> occupants(const AttentionProblem& problem, const Tensor<float>& weights,
                                               Index head);

}  // namespace attncheck
