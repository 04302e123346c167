// Lists the tiles of rows of a ragged batch. The sequences with the most keys come first, so that short items
// even out the blocks' finishing times.
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/sequences.cuh"

namespace attncheck::kernels::cuda::hopper {
namespace {

constexpr int kListThreads = 256;

struct Listing {
  Ragged ragged;
  unsigned* claimed;
  int tile_rows;
  int heads, group;
  int key_bytes;  // of K and V, in one head
  int blocks;     // of the forward pass
};

__device__ int row_tiles_of(const Listing& listing, const Sequence& sequence) {
  const int queries = sequence.queries.count;
  return queries > listing.ragged.sequences.decode_queries ? (queries - 1) / listing.tile_rows + 1 : 0;
}

// As in a dense call, a section's keys fit in L2, yet it has enough items for every block.
__device__ Sections sections_of(const Listing& listing, const Sequence& sequence, int tiles) {
  const int fitting = static_cast<int>(kSectionBytes) / listing.key_bytes / max(sequence.keys.count, 1);
  const int enough = 2 * listing.blocks / tiles / listing.group + 1;
  const int heads = min(max(fitting, enough), listing.heads / listing.group) * listing.group;
  return {static_cast<unsigned>((listing.heads - 1) % heads + 1), static_cast<unsigned>(heads)};
}

// A warp takes a sequence, and counts the tiles of those that come before it.
__global__ void __launch_bounds__(kListThreads) row_tiles_kernel(const __grid_constant__ Listing listing) {
  admit_next_grid();
  const Ragged& ragged = listing.ragged;
  const auto index = static_cast<int>(thread_in_grid() / kWarpSize);
  if (index >= ragged.sequences.count) return;
  const Sequence own = sequence_at(ragged.sequences, index);
  const int own_tiles = row_tiles_of(listing, own);
  if (own_tiles == 0 && index > 0) return;

  int first = 0;
  int total = 0;
  for (int other = lane_index(); other < ragged.sequences.count; other += kWarpSize) {
    const Sequence sequence = sequence_at(ragged.sequences, other);
    const int tiles = row_tiles_of(listing, sequence);
    const int keys = sequence.keys.count;
    if (keys > own.keys.count || (keys == own.keys.count && other < index)) first += tiles;
    total += tiles;
  }
  first = __reduce_add_sync(kAllLanes, first);
  total = __reduce_add_sync(kAllLanes, total);
  for (int tile = lane_index(); tile < own_tiles; tile += kWarpSize)
    ragged.row_tiles[first + tile] = {own, first, own_tiles, sections_of(listing, own, own_tiles)};
  if (thread_in_grid() == 0) {
    *ragged.items = total * listing.heads;
    *listing.claimed = 0;
  }
}

}  // namespace

void launch_row_tiles(const Launch& launch, const Target& target) {
  const Listing listing{launch.ragged,
                        launch.schedule.claimed,
                        launch.rows.tile,
                        launch.rows.heads,
                        launch.group,
                        2 * target.head_dim * static_cast<int>(element_bytes(launch.call.k.dtype)),
                        static_cast<int>(target.blocks)};
  const unsigned blocks = grid_of(ceil_div(launch.ragged.sequences.count, kListThreads / kWarpSize));
  launch_grid(row_tiles_kernel, {blocks, kListThreads, 0, false}, target.stream, listing);
}

}  // namespace attncheck::kernels::cuda::hopper
