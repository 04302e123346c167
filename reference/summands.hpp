// The terms of a sum over keys or queries, as far as its rounding error depends on them.
#pragma once

#include <span>

#include "reference/tensor.hpp"

namespace attncheck {

// The shortest block of positions after which a kernel may round a running sum.
constexpr Index kSumBlock = 32;

struct Summands {
  double count;
  double blocks;  // that hold a term: up to `count`, if the terms are scattered
};

// `positions` ascend. `counts(position)` says whether there is a term.
template <class Counts>
Summands terms_among(std::span<const Index> positions, const Counts& counts) {
  Summands terms{0, 0};
  Index last_block = -1;
  for (const Index position : positions) {
    if (!counts(position)) continue;
    terms.count += 1;
    if (position / kSumBlock != last_block) terms.blocks += 1;
    last_block = position / kSumBlock;
  }
  return terms;
}

inline Summands terms_at(std::span<const Index> positions) {
  return terms_among(positions, [](Index /*position*/) { return true; });
}

}  // namespace attncheck
