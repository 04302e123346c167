// What several features share.
#pragma once

#include "fuzz/case/dice.hpp"
#include "fuzz/case/statement.hpp"

namespace attncheck {

// A distance in keys: none, small, at a tile's edge, at or between the ends of the two sequences, or so far
// that a narrower integer takes it for a small one.
inline Index draw_reach(Dice& dice, const Case& c) {
  const auto [shorter, longer] = std::minmax(c.q_len, c.kv_len);
  const Index end = dice.weighted<Index>({{3, c.kv_len}, {1, c.q_len}, {1, longer - shorter}});
  const Index wrap = Index{1} << dice.one_of<Index>({16, 16, 24, 30});
  return dice.weighted<Index>({{2, 0},
                               {4, dice.between(1, 8)},
                               {6, dice.between(0, c.kv_len)},
                               {4, dice.one_of<Index>({16, 32, 64, 128, 256}) + dice.between(-1, 1)},
                               {2, std::max<Index>(0, end + dice.between(-2, 1))},
                               {c.q_len > c.kv_len ? 12 : 0, dice.between(shorter, (shorter + longer) / 2)},
                               {1, wrap + dice.between(0, 3)},
                               {2, INT32_MAX}});
}

inline Statement unusual_reach(Index reach) {
  return reach > Index{1} << 30 ? "unusual-far-reach"_id : Statement();
}

// For a priming call: a side tensor that the case lacks, or none in place of the one that it has.
template <class Recipe>
void toggle_side_tensor(Priming priming, Recipe& recipe, Recipe on) {
  if (priming == Priming::kSideInputs) recipe = recipe == Recipe::kNone ? on : Recipe::kNone;
}

// Whether the priming call differs in this option, alone or among all.
inline bool varies(Priming priming, Priming option) {
  return priming == option || priming == Priming::kOptions;
}

}  // namespace attncheck
