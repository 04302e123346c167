#include "kernels/cuda/hopper/decode/plan.hpp"

#include <algorithm>
#include <bit>

#include "kernels/cuda/common/runtime.hpp"
#include "kernels/cuda/hopper/layouts.hpp"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

// Evict-first loads speed a short read up. They slow a long one down if L2 holds dirty lines.
constexpr int64_t kEvictFirstBytes = int64_t{256} << 20;

// Items stay whole only if the mean load of a multiprocessor is then this share of the highest.
constexpr double kEvenLoad = 0.9;

int group_of(const attncheck_attention& call) { return static_cast<int>(call.q.shape[1] / call.k.shape[1]); }

Scales scales_of(const attncheck_tensor& scales) {
  return {data_or_null<float>(scales), broadcastable(scales).stride[1]};
}

int64_t most_items(const attncheck_attention& call, const Sequences& sequences) {
  const int64_t queries = std::min(sequences.queries.limit, sequences.decode_queries);
  return sequences.count * ceil_div(queries * group_of(call), kTileRows);
}

}  // namespace

int most_queries(const attncheck_attention& call) {
  return std::max(kFewQueries, kTileRows / group_of(call));
}

int64_t longest_line(const attncheck_attention& call, const Sequences& sequences, int tile_keys) {
  return most_items(call, sequences) * (ceil_div(sequences.keys.limit, tile_keys) + 1);
}

Plan::Plan(const attncheck_attention& call, const Sequences& sequences, Batching batching, Arena& arena) {
  describe(call);
  launch_.sequences = sequences;

  // The host knows only limits of the lengths.
  const int64_t items = most_items(call, sequences);
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  const int blocks = multiprocessors * blocks_per_multiprocessor(launch_.head_dim);
  const int64_t shares = ceil_div(longest_line(call, sequences, launch_.tile_keys), kFewestShareTiles);
  launch_.workers = static_cast<int>(std::clamp<int64_t>(blocks / launch_.kv_heads, 1, shares));
  const bool whole = batching != Batching::kInvariant && deal_whole_items(items, multiprocessors);

  // Two stages keep the memory busy, and more only slow it. A third makes up for a block that is missing,
  // or for an FP8 tile, which takes longer to use up.
  const bool half_empty = 2 * int64_t{launch_.workers} * launch_.kv_heads <= blocks;
  launch_.stages = half_empty || launch_.quantised ? kMostStages : 2;
  const int64_t head_bytes =
      sequences.keys.limit * (call.k.shape[3] + call.v.shape[3]) * element_bytes(call.k.dtype);
  launch_.evict_first = items * launch_.kv_heads <= kEvictFirstBytes / head_bytes;

  // Sequences that fit in one fixed split are left whole too, which saves the merge.
  Splitting& splitting = launch_.splitting;
  const int64_t fixed_splits = whole ? 1 : ceil_div(sequences.keys.limit, kFixedSplitKeys);
  splitting.most_splits = static_cast<int>(std::min<int64_t>(fixed_splits, kMostFixedSplits));
  splitting.fixed = batching == Batching::kInvariant || splitting.most_splits == 1;
  if (splitting.most_splits == 1) return;
  splitting.most_queries =
      std::min(sequences.queries.limit, splitting.fixed ? most_queries(call) : sequences.decode_queries);
  take_slots(arena);
}

void Plan::describe(const attncheck_attention& call) {
  launch_.quantised = call.k.dtype == ATTNCHECK_E4M3;
  const auto channels = static_cast<unsigned>(std::max(call.k.shape[3], call.v.shape[3]));
  launch_.head_dim = std::max<int>(std::bit_ceil(channels), kPanelChannels * (launch_.quantised ? 2 : 1));
  launch_.tile_keys = tile_keys(launch_.head_dim, launch_.quantised);
  launch_.paging = paging_of(call, launch_.tile_keys);
  launch_.masks = {call.q_offset, call.prefix, call.window_left, call.window_right, call.causal};
  launch_.kv_heads = static_cast<int>(call.k.shape[1]);
  launch_.group = group_of(call);
  launch_.scale = call.scale;
  launch_.softcap = call.softcap;
  launch_.k_scales = scales_of(call.k_scale);
  launch_.v_scales = scales_of(call.v_scale);
  launch_.sinks = data_or_null<float>(call.sinks);
  launch_.sink_in_lse = call.sink_in_lse != 0;
  launch_.lse = data_or_null<float>(call.lse);
  launch_.q = call.q;
  launch_.out = call.out;
  launch_.key_words = words_of(call.k);
  launch_.value_words = words_of(call.v);
}

// Items of one length need no merge if each worker can take as many of them. Returns whether they can.
bool Plan::deal_whole_items(int64_t items, int multiprocessors) {
  if (!launch_.sequences.alike) return false;
  const int64_t each = ceil_div(items, launch_.workers);
  const int64_t workers = ceil_div(items, each);
  const int64_t resident = ceil_div(workers * launch_.kv_heads, multiprocessors);
  // With more rows than one warp holds, a block alone on its multiprocessor can fall behind the memory.
  const bool many_rows = int64_t{launch_.sequences.queries.limit} * launch_.group > kWarpRows;
  if (many_rows && resident < blocks_per_multiprocessor(launch_.head_dim)) return false;
  const auto room = static_cast<double>(each * resident * multiprocessors);
  if (static_cast<double>(items * launch_.kv_heads) < kEvenLoad * room) return false;
  launch_.workers = static_cast<int>(workers);
  return true;
}

void Plan::take_slots(Arena& arena) {
  Splitting& splitting = launch_.splitting;
  const int64_t rows = int64_t{splitting.most_queries} * launch_.group;
  splitting.slots = 2 * launch_.workers;
  if (splitting.fixed) {
    splitting.items = static_cast<int>(ceil_div(rows, kTileRows));
    const int items = launch_.sequences.count * splitting.items;
    splitting.merge_parts =
        std::min(static_cast<int>(ceil_div(splitting.slots, items)), splitting.most_splits);
    splitting.slots = items * splitting.most_splits;
  } else {
    splitting.merges = static_cast<Merge*>(arena.take_bytes(splitting.slots * sizeof(Merge)));
  }
  splitting.slot_rows = static_cast<int>(std::min<int64_t>(rows, kTileRows));
  const auto take = [&](int floats) {
    return arena.take(ATTNCHECK_FP32, {splitting.slots, launch_.kv_heads, splitting.slot_rows, floats}).data;
  };
  splitting.sums = static_cast<float*>(take(launch_.head_dim));
  splitting.totals = static_cast<float2*>(take(2));
}

void Plan::run(bool overlaps_previous, cudaStream_t stream) {
  launch_.key_map = tensor_map_of(launch_.key_words, launch_.paging);
  launch_.value_map = tensor_map_of(launch_.value_words, launch_.paging);
  launch_decode(launch_, overlaps_previous, stream);
  if (launch_.splitting.most_splits > 1) launch_merge(launch_, stream);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
