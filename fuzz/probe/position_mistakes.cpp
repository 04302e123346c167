// Mistakes in where the tokens stand, and in how far a window reaches from there.
#include <fmt/format.h>

#include "fuzz/probe/hypotheses.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// Each token's position, as `position` makes it from its place in a shard.
std::vector<int32_t> positions_by(const AttentionProblem& p, Index length, Index block,
                                  Index (*position)(const ShardPlan&, sharding::Place)) {
  const ShardPlan plan(length, p.mesh, block, p.shard_order);
  std::vector<int32_t> positions(static_cast<size_t>(length));
  for (Index n = 0; n < length; ++n) positions[n] = static_cast<int32_t>(position(plan, plan.locate(n)));
  return positions;
}

Mistakes mesh_mistakes(const Case& c) {
  const auto local = [](const ShardPlan&, sharding::Place place) -> Index { return place.slot; };
  const auto gathered = [](const ShardPlan& plan, sharding::Place place) -> Index {
    return place.rank * plan.block_padded_length() + place.slot;
  };
  const auto in_one_run = [](const ShardPlan& plan, sharding::Place place) -> Index {
    return plan.positions(place.rank)[0] + place.slot;
  };
  const auto both_by = [](Index (*position)(const ShardPlan&, sharding::Place)) {
    return [=](AttentionProblem& p) {
      p.q_positions = positions_by(p, p.q.rows(), 1, position);
      p.kv_positions = positions_by(p, p.k.rows(), 1, position);
    };
  };
  const auto padded_offset = [](Index block_q, Index block_kv) {
    return [=](AttentionProblem& p) {
      p.q_offset = p.mesh * (ShardPlan(p.k.rows(), p.mesh, block_kv, p.shard_order).block_padded_length() -
                             ShardPlan(p.q.rows(), p.mesh, block_q, p.shard_order).block_padded_length());
    };
  };
  const bool bottom_right = c.causal_align == CausalAlign::kBottomRight;
  const bool reordered = c.shard_order != ShardOrder::kContiguous;
  return {{"local-query-positions"_id,
           [=](AttentionProblem& p) { p.q_positions = positions_by(p, p.q.rows(), 1, local); }},
          {"local-key-positions"_id,
           [=](AttentionProblem& p) { p.kv_positions = positions_by(p, p.k.rows(), 1, local); }},
          {"offset-from-mesh-padding"_id, padded_offset(1, 1), bottom_right},
          {"offset-from-block-padding"_id, padded_offset(c.block_q, c.block_kv), bottom_right},
          {"gathered-key-positions"_id,
           [=](AttentionProblem& p) { p.kv_positions = positions_by(p, p.k.rows(), c.block_kv, gathered); }},
          {"shards-as-contiguous"_id, both_by(gathered), reordered},
          {"shard-as-one-run"_id, both_by(in_one_run), reordered}};
}

// FlashAttention-2 opens a side of kv_len keys or more, and then closes a lone open side at kv_len. Either is
// right only if no query stands further than that from a key.
void add_wide_window_mistakes(const Case& c, Mistakes& list) {
  for (const auto& [opens, closes] : {std::pair{true, true}, {true, false}, {false, true}}) {
    const auto change = [c, opens = opens, closes = closes](AttentionProblem& p) {
      const bool is_tight = !c.is_dense() && !c.graph && !c.static_shapes && !p.kv_lens.empty();
      const Index max_kv_len = (is_tight ? std::ranges::max(p.kv_lens) : p.k.rows()) + c.max_slack;
      for (std::optional<Index>* side : {&p.window_left, &p.window_right}) {
        if (opens && *side >= max_kv_len) side->reset();
      }
      if (!closes || p.window_left.has_value() == p.window_right.has_value()) return;
      (p.window_left ? p.window_right : p.window_left) = max_kv_len;
    };
    list.push_back({"wide-window-is-open"_id, change, c.has_window()});
  }
}

}  // namespace

void add_position_mistakes(const Case& c, Mistakes& list) {
  const bool bottom_right = c.causal_align == CausalAlign::kBottomRight;
  const char* other = bottom_right ? "top-left" : "bottom-right";
  list.push_back({with_remedy({"other-alignment"_id, other}, fmt::format("causal_align=\"{}\"", other)),
                  [=](AttentionProblem& p) {
                    p.q_offset = bottom_right ? 0 : p.k.rows() - p.q.rows();
                    p.per_sequence = p.per_sequence && !bottom_right;
                  },
                  c.uses_positions()});
  if (c.mesh > 1 && (c.uses_positions() || c.kv_lens != KvLens::kNone))
    std::ranges::move(mesh_mistakes(c), std::back_inserter(list));
  for (const bool last : {false, true}) {
    const auto align = [=](AttentionProblem& p) {
      p.q_offset = first_query_position(p, last ? p.q.batch() - 1 : 0);
      p.per_sequence = false;
    };
    list.push_back({{"aligned-as-sequence"_id, last ? "last" : "first"},
                    align,
                    c.uses_positions() && c.is_per_sequence() && c.batch > 1});
  }
  list.push_back({{"option-from-other"_id, "window_right", "window_left"},
                  [](AttentionProblem& p) { p.window_right = p.window_left; },
                  c.window_left.has_value()});
  list.push_back({{"option-from-other"_id, "window_left", "window_right"},
                  [](AttentionProblem& p) { p.window_left = p.window_right; },
                  c.window_right.has_value()});
  for (const double factor : {0.5, 2.0}) {
    const auto stretch = [=](AttentionProblem& p) {
      for (std::optional<Index>* side : {&p.window_left, &p.window_right})
        *side = *side ? std::optional(static_cast<Index>(**side * factor)) : *side;
    };
    list.push_back({{"window-times"_id, factor}, stretch, c.has_window()});
  }
  list.push_back({"offset-reversed"_id,
                  [](AttentionProblem& p) {
                    if (p.per_sequence) return;
                    p.q_offset = -p.q_offset;
                  },
                  c.uses_positions() && bottom_right});
  list.push_back(
      {"offset-twice"_id, [](AttentionProblem& p) { p.q_offset *= 2; }, c.uses_positions() && bottom_right});
  list.push_back({"causal-unasked"_id, [](AttentionProblem& p) { p.causal = true; }, !c.causal});
  add_wide_window_mistakes(c, list);
}

}  // namespace attncheck
