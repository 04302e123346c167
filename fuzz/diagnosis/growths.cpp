#include "fuzz/diagnosis/growths.hpp"

namespace attncheck {
namespace {

// Adds to some sizes.
Growth adding(Index step, const std::vector<Index Case::*>& sizes, bool for_each_rank = false) {
  return [=](Case& c) {
    for (Index Case::*size : sizes) c.*size += step * (for_each_rank ? c.mesh : 1);
  };
}

}  // namespace

// The later steps of a list keep the remainder by a tile.
std::vector<std::vector<Growth>> growths() {
  const auto steps = [](std::initializer_list<Index> amounts, const std::vector<Index Case::*>& sizes,
                        bool for_each_rank) {
    std::vector<Growth> ways;
    for (const Index amount : amounts) ways.push_back(adding(amount, sizes, for_each_rank));
    return ways;
  };
  const auto widen = [](std::optional<Index> Case::*side) -> Growth {
    return [=](Case& c) { c.*side = (c.*side) && *(c.*side) < c.kv_len ? *(c.*side) + 2 : c.*side; };
  };
  const Growth next_seed = [](Case& c) { c.seed = c.seed % 1000 + 1; };
  const auto family = [](Values values) -> Growth {
    return [=](Case& c) { c.values = c.op == Op::kAttention ? values : c.values; };
  };
  return {steps({6, 8, 16, 64}, {&Case::head_dim, &Case::v_head_dim}, false),
          steps({6, 8, 16, 64}, {&Case::q_len, &Case::kv_len}, true),
          steps({3, 16, 64}, {&Case::kv_len}, true),
          steps({5, 16, 64}, {&Case::q_len}, true),
          {[](Case& c) {
            c.heads += 2 * (c.heads / c.kv_heads);
            c.kv_heads += 2;
          }},
          {adding(2, {&Case::batch})},
          steps({34, 32}, {&Case::head_dim, &Case::v_head_dim}, false),
          {[](Case& c) { c.mesh += c.mesh > 1 ? 1 : 0; }},
          {widen(&Case::window_left)},
          {widen(&Case::window_right)},
          {[](Case& c) { c.prefix += c.prefix > 0 && c.prefix < c.kv_len ? 2 : 0; }},
          {[](Case& c) { c.scale = c.scale ? std::optional(*c.scale * 0.375) : c.scale; }},
          {[](Case& c) { c.kv_lens = c.kv_lens == KvLens::kShort ? KvLens::kRandom : c.kv_lens; }},
          {next_seed},
          {next_seed},
          {family(Values::kPeaked)},
          {family(Values::kEdge)},
          {family(Values::kTies)}};
}

}  // namespace attncheck
