// Other masks that a kernel might apply.
#include <fmt/format.h>

#include <utility>

#include "fuzz/probe/hypotheses.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

using Problem = AttentionProblem;

constexpr int32_t kIdOfNoQuery = -2;

void change_ids(Problem& p, int32_t (*change)(int32_t)) {
  for (Tensor<int32_t>* ids : {&p.q_segments, &p.kv_segments})
    std::ranges::transform(ids->values(), ids->values().begin(), change);
}

// Each token's slot in its own shard or, with a block size, among all the gathered and padded shards.
std::vector<int32_t> slots_of(const Problem& p, Index length, std::optional<Index> gathered_block = {}) {
  const ShardPlan plan(length, p.mesh, gathered_block.value_or(1), p.shard_order);
  std::vector<int32_t> slots(static_cast<size_t>(length));
  for (Index n = 0; n < length; ++n) {
    const sharding::Place place = plan.locate(n);
    slots[n] =
        static_cast<int32_t>(place.slot + (gathered_block ? place.rank * plan.block_padded_length() : 0));
  }
  return slots;
}

// Each token's position, if a shard's positions ran on from its first.
std::vector<int32_t> as_one_run(const Problem& p, Index length) {
  const ShardPlan plan(length, p.mesh, 1, p.shard_order);
  std::vector<int32_t> positions(static_cast<size_t>(length));
  for (Index n = 0; n < length; ++n) {
    const sharding::Place place = plan.locate(n);
    positions[n] = static_cast<int32_t>(plan.positions(place.rank)[0] + place.slot);
  }
  return positions;
}

// Applies `change` to the window alone, by turning the changed window into a dense mask.
void change_window_alone(Problem& p, const std::function<void(Problem&)>& change) {
  Problem window = p;
  remove_masks(window);
  window.window_left = std::exchange(p.window_left, std::nullopt);
  window.window_right = std::exchange(p.window_right, std::nullopt);
  change(window);
  Tensor<uint8_t> both = visibility(p);
  std::ranges::transform(both.values(), visibility(window).values(), both.values().begin(), std::bit_and{});
  p.mask = both;
}

void add_position_hypotheses(const Case& c, std::vector<OtherProblem>& list) {
  const auto add = [&](bool applies, std::string text, std::function<void(Problem&)> change) {
    if (applies) list.push_back({std::move(text), std::move(change)});
  };
  const bool placed = c.uses_positions() || c.kv_lens != KvLens::kNone;
  const bool bottom_right = c.causal_align == CausalAlign::kBottomRight;
  const auto other_alignment = [bottom_right](Problem& p) {
    p.q_offset = bottom_right ? 0 : p.k.rows() - p.q.rows();
  };
  const char* other = bottom_right ? "top-left" : "bottom-right";
  if (c.uses_positions()) {
    list.push_back({fmt::format("Queries are aligned {}.", other), other_alignment,
                    fmt::format("declare causal_align=\"{}\"", other)});
  }
  add(c.causal && c.has_window(), fmt::format("The window is aligned {}, unlike the causal mask.", other),
      [=](Problem& p) { change_window_alone(p, other_alignment); });
  add(placed && c.mesh > 1, "Queries are placed at their local position in the shard, not their global one.",
      [](Problem& p) { p.q_positions = slots_of(p, p.q.rows()); });
  add(placed && c.mesh > 1, "Keys are placed at their local position in the shard, not their global one.",
      [](Problem& p) { p.kv_positions = slots_of(p, p.k.rows()); });
  add(bottom_right && c.mesh > 1, "The bottom-right offset comes from lengths that are padded to the mesh.",
      [](Problem& p) { p.q_offset = round_up(p.k.rows(), p.mesh) - round_up(p.q.rows(), p.mesh); });
  add(bottom_right && c.mesh > 1,
      "The bottom-right offset comes from lengths that are padded to the mesh and to blocks.",
      [=](Problem& p) {
        p.q_offset =
            p.mesh * (ShardPlan(p.k.rows(), p.mesh, c.block_kv, p.shard_order).block_padded_length() -
                      ShardPlan(p.q.rows(), p.mesh, c.block_q, p.shard_order).block_padded_length());
      });
  add(placed && c.mesh > 1,
      "Keys are placed at their slot among the gathered, padded shards, not at their position.",
      [=](Problem& p) { p.kv_positions = slots_of(p, p.k.rows(), c.block_kv); });
  add(placed && c.shard_order != ShardOrder::kContiguous,
      "Tokens are placed as if the shards were contiguous.", [](Problem& p) {
        p.q_positions = slots_of(p, p.q.rows(), 1);
        p.kv_positions = slots_of(p, p.k.rows(), 1);
      });
  add(placed && c.shard_order != ShardOrder::kContiguous,
      "A shard's positions are taken to be one run, from its first token on.", [](Problem& p) {
        p.q_positions = as_one_run(p, p.q.rows());
        p.kv_positions = as_one_run(p, p.k.rows());
      });
  add(c.causal, "The causal mask is not applied.", [](Problem& p) { p.causal = false; });
  add(!c.causal, "A causal mask is applied, although none was asked for.",
      [](Problem& p) { p.causal = true; });
  add(c.prefix > 0, "The prefix is ignored.", [](Problem& p) { p.prefix = 0; });
  add(c.window_left.has_value(), "The window's left side is ignored.",
      [](Problem& p) { p.window_left.reset(); });
  add(c.window_right.has_value(), "The window's right side is ignored.",
      [](Problem& p) { p.window_right.reset(); });
  add(c.has_window(), "The window's left and right sides are swapped.",
      [](Problem& p) { std::swap(p.window_left, p.window_right); });
}

}  // namespace

std::vector<OtherProblem> other_masks(const Case& c) {
  std::vector<OtherProblem> list;
  const auto add = [&](bool applies, const char* text, std::function<void(Problem&)> change) {
    if (applies) list.push_back({text, std::move(change)});
  };
  add_position_hypotheses(c, list);

  const bool segments = c.segments != Segments::kNone;
  add(segments, "Segment ids are ignored.", [](Problem& p) { p.q_segments = p.kv_segments = {}; });
  add(segments, "Segment ids are cut to 16 bits.",
      [](Problem& p) { change_ids(p, [](int32_t id) { return id & 0xffff; }); });
  add(segments, "Segment ids are cut to 8 bits.",
      [](Problem& p) { change_ids(p, [](int32_t id) { return id & 0xff; }); });
  add(segments, "Segment ids are compared as floats, which merges large ones.", [](Problem& p) {
    change_ids(p, [](int32_t id) { return std::bit_cast<int32_t>(static_cast<float>(id)); });
  });
  add(segments, "Every batch uses the segment ids of batch 0.", [](Problem& p) {
    p.q_segments = with_first_repeated(p.q_segments, 0);
    p.kv_segments = with_first_repeated(p.kv_segments, 0);
  });
  add(segments && c.q_len != c.kv_len,
      "The keys' segment ids are read with the batch stride of the queries' ids.", [](Problem& p) {
        const Tensor<int32_t> ids = p.kv_segments;
        for_each_row(ids.shape(), [&](Index b, Index, Index) {
          for (Index n = 0; n < ids.columns(); ++n) {
            const auto at = static_cast<size_t>(b * p.q.rows() + n);
            p.kv_segments(b, 0, 0, n) = at < ids.values().size() ? ids.values()[at] : kIdOfNoQuery;
          }
        });
      });

  const bool lengths = c.kv_lens != KvLens::kNone;
  add(lengths, "kv_lens is ignored.", [](Problem& p) { p.kv_lens.clear(); });
  add(lengths, "Every batch uses kv_lens[0].",
      [](Problem& p) { p.kv_lens.assign(p.kv_lens.size(), int32_t{p.kv_lens[0]}); });
  add(lengths, "A kv_lens of 0 is taken to mean all keys.",
      [](Problem& p) { std::ranges::replace(p.kv_lens, 0, static_cast<int32_t>(p.k.rows())); });

  const bool mask = c.mask != Mask::kNone;
  add(mask, "The mask is ignored.", [](Problem& p) { p.mask = {}; });
  add(mask, "The mask is inverted: true hides a key.", [](Problem& p) {
    for (uint8_t& entry : p.mask.values()) entry ^= 1;
  });
  add(mask, "Every batch uses the mask of batch 0.",
      [](Problem& p) { p.mask = with_first_repeated(p.mask, 0); });
  add(mask, "Every head uses the mask of head 0.",
      [](Problem& p) { p.mask = with_first_repeated(p.mask, 1); });
  add(mask && is_ulysses(c), "The mask is indexed by a rank's local head, not the global one.",
      [](Problem& p) { p.mask = by_local_head(p, p.mask); });
  add(mask && c.mesh > 1, "Every rank uses the mask rows of rank 0.", [](Problem& p) {
    const ShardPlan plan(p.q.rows(), p.mesh, 1, p.shard_order);
    const std::vector<int32_t> first_rank = plan.positions(0);
    p.mask = with_rows_from(p.mask, p.mask.shape(), [&](Index b, Index h, Index i) {
      return std::array{b, h, std::max<Index>(0, first_rank[plan.locate(i).slot])};
    });
  });
  return list;
}

}  // namespace attncheck
