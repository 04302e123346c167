// What a run of tune compares, and on which cases.
#pragma once

#include "fuzz/case/declaration.hpp"
#include "tools/tune/tune.hpp"

namespace attncheck {

struct TuneSelection {
  Op op = Op::kAttention;
  std::vector<Index> configs;  // 0 first
  std::vector<BenchCase> cases;
  std::vector<std::string> notes;
};

// Throws as run_tune does.
TuneSelection select_for_tuning(const TunePlan& plan, const Declaration& declaration);

// The gate of one configuration. Of the conditions it follows only those on the type and the head dim: the
// others would keep out the odd sizes on which a tiling fails.
Plan gate_of(const TunePlan& plan, Op op, Index config);

}  // namespace attncheck
