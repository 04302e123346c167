#include "kernels/cuda/hopper/decode/plan.hpp"

#include <algorithm>

#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

// With splits of a fixed length, a sequence is summed in one order whatever its batch.
constexpr int64_t kInvariantSplitKeys = 1024;
constexpr int64_t kUnevenSplitKeys = 2048;  // under kv_lens, so that no long sequence is left to one block
// Evict-first loads speed a short read up. They slow a long one down if L2 holds dirty lines.
constexpr int64_t kEvictFirstBytes = int64_t{256} << 20;

// The time for `blocks` blocks of `tiles` tiles each, in units of one tile's read at the memory's full rate.
double estimated_time(int64_t blocks, int64_t tiles, int64_t block_slots, int multiprocessors) {
  constexpr double kBlockOverhead = 0.25;
  const int64_t saturating_blocks = multiprocessors * 3 / 4;  // fewer cannot keep the memory busy
  const int64_t last_wave = (blocks - 1) % block_slots + 1;
  return (static_cast<double>(tiles) + kBlockOverhead) *
         static_cast<double>(blocks - last_wave + std::max(last_wave, saturating_blocks));
}

}  // namespace

Plan::Plan(const attncheck_attention& call, Batching batching, Arena& arena)
    : multiprocessors_(std::max(1, device_attribute(cudaDevAttrMultiProcessorCount))) {
  attncheck_attention& own = launch_.call = call;
  for (attncheck_tensor* input : {&own.q, &own.k, &own.v}) repacking_.add_input(*input, arena);
  repacking_.add_output(own.out, arena);
  launch_.head_dim = panels_of(static_cast<int>(std::max(call.q.shape[3], call.v.shape[3]))) * kPanelChannels;
  pack_heads();
  split_keys(batching);
  if (launch_.splits == 1) return;
  const int64_t* shape = call.out.shape;
  const auto take = [&](int64_t floats) {
    return arena.take(ATTNCHECK_FP32, {launch_.splits * shape[0], shape[1], shape[2], floats});
  };
  launch_.partial_sums = take(round_up(shape[3], kVectorChannels));
  launch_.partial_totals = take(2);
}

void Plan::pack_heads() {
  const attncheck_attention& call = launch_.call;
  launch_.group = static_cast<int>(call.q.shape[1] / call.k.shape[1]);
  launch_.tile_heads = static_cast<int>(kWarpgroupRows / call.q.shape[2]);
  launch_.group_tiles = static_cast<int>(ceil_div(launch_.group, launch_.tile_heads));
}

// Only the keys that a window or causality leaves are split. The host cannot read kv_lens.
void Plan::split_keys(Batching batching) {
  const attncheck_attention& call = launch_.call;
  const int64_t end_position = call.q_offset + call.q.shape[2];
  int64_t end = call.k.shape[2];
  if (call.causal != 0) end = std::min(end, std::max(end_position, call.prefix));
  if (call.window_right >= 0) end = std::min(end, end_position + call.window_right);
  const int64_t first = call.window_left < 0 ? 0 : std::max<int64_t>(call.q_offset - call.window_left, 0);

  const int keys = tile_keys(launch_.head_dim);
  launch_.first_key = static_cast<int>(first / keys * keys);
  const int64_t tiles = std::max<int64_t>(ceil_div(end - launch_.first_key, keys), 1);
  const int64_t items = call.k.shape[0] * call.k.shape[1] * launch_.group_tiles;
  const int64_t split_tiles = batching == Batching::kInvariant
                                  ? kInvariantSplitKeys / keys
                                  : ceil_div(tiles, fastest_splits(items, tiles));
  launch_.split_keys = static_cast<int>(split_tiles * keys);
  launch_.splits = static_cast<int>(ceil_div(tiles, split_tiles));
  launch_.blocks = grid_of(items * launch_.splits);
  const int64_t key_bytes = (call.k.shape[3] + call.v.shape[3]) * element_bytes(call.k.dtype);
  launch_.keys.evict_first = launch_.values.evict_first =
      items * tiles * keys * key_bytes <= kEvictFirstBytes;
}

int64_t Plan::fastest_splits(int64_t items, int64_t tiles) const {
  constexpr double kMergeTime = 100;
  constexpr int64_t kFewestTiles = 2;  // splits of one tile measured slower
  constexpr int64_t kEnoughWaves = 8;  // beyond them, the last wave's gaps no longer matter
  const int64_t block_slots = int64_t{multiprocessors_} * blocks_per_multiprocessor(launch_.head_dim);
  const auto time_with = [&](int64_t splits) {
    return estimated_time(items * splits, ceil_div(tiles, splits), block_slots, multiprocessors_) +
           (splits > 1 ? kMergeTime : 0);
  };
  const int64_t fewest =
      present(launch_.call.kv_lens) ? ceil_div(tiles * tile_keys(launch_.head_dim), kUnevenSplitKeys) : 1;
  const int64_t most =
      std::min({tiles / kFewestTiles, block_slots, ceil_div(kEnoughWaves * block_slots, items)});
  int64_t fastest = fewest;
  for (int64_t splits = fewest + 1; splits <= most; ++splits) {
    if (time_with(splits) < time_with(fastest)) fastest = splits;
  }
  return fastest;
}

void Plan::run(cudaStream_t stream) {
  repacking_.pack_inputs(stream);
  launch_.keys.map = tensor_map_of(launch_.call.k, tile_keys(launch_.head_dim));
  launch_.values.map = tensor_map_of(launch_.call.v, tile_keys(launch_.head_dim));
  launch_splits(launch_, stream);
  if (launch_.splits > 1) launch_merge(launch_, stream);
  repacking_.unpack_outputs(stream);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
