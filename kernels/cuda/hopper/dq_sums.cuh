// dQ in the fused pass. Each step's share, dS @ K, is added to a float32 sum in global memory. The tiles of
// keys add to a tile of queries in their own order, so the bits repeat.
#pragma once

#include "kernels/cuda/hopper/ptx/tma.cuh"
#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper {

// A consumer warpgroup's side. Both warpgroups write each step's dS, and they take the product in turn.
template <class C>
class DqShares {
 public:
  using Place = Slot<C::kStages>;

  __device__ DqShares(Shared<C>& shared, int warpgroup) : shared_(shared), warpgroup_(warpgroup) {}

  __device__ void offer_ds(const Operand<typename C::Element, C::kColumns>& ds, Place step) {
    const Slot<kDqBuffers> slot{step.count};
    const uint32_t buffer = slot.stage();
    shared_.dq_empty[buffer].wait(slot.parity() ^ 1);
    store_operand(shared_.dq[buffer].ds, ds, static_cast<int>(threadIdx.x - kWarpgroupThreads));
    publish_shared_memory();
    shared_.ds_full[buffer].arrive();
  }

  // Says where the share belongs. Call it after offer_ds, and before the step's stage is released.
  __device__ void note_step(Place step) {
    const uint32_t buffer = Slot<kDqBuffers>{step.count}.stage();
    if (threadIdx.x == (buffer + 1) * kWarpgroupThreads)
      shared_.dq_steps[buffer] = shared_.steps[step.stage()];
  }

  __device__ void multiply_if_own(Place step) {
    const Slot<kDqBuffers> slot{step.count};
    if (slot.stage() != warpgroup_) return;
    DqBuffer<C>& buffer = shared_.dq[warpgroup_];
    Accumulator<C::kHeadDim> shares[kPanels];
    shared_.ds_full[warpgroup_].wait(slot.parity());
    begin_products();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) start_product(shares[panel], buffer.ds.panels[panel]);
    commit_products();
    wait_for_products<0>();
    named_barrier_sync(1 + warpgroup_, kWarpgroupThreads);  // no warp still reads dS

    float4* own = buffer.share + threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      pin(shares[panel].values);
      shares[panel].store_interleaved(own + panel * kWarpgroupRows * C::kHeadDim / 4);
    }
    publish_shared_memory();
    shared_.dq_full[warpgroup_].arrive();
  }

  // `end` is the place after the last step.
  __device__ void stop(Place end) {
    const Slot<kDqBuffers> slot{end.count + (end.count + warpgroup_) % kDqBuffers};
    shared_.dq_empty[warpgroup_].wait(slot.parity() ^ 1);
    if (threadIdx.x % kWarpgroupThreads == 0) shared_.dq_steps[warpgroup_].flags = kStop;
    shared_.dq_full[warpgroup_].arrive();
  }

 private:
  // A panel of dS' is 64 queries, which are the rows of one product.
  static constexpr int kPanels = C::kColumns / kPanelChannels;

  __device__ void start_product(Accumulator<C::kHeadDim>& share, const void* panel) {
    constexpr int kSteps = kWarpgroupRows / 16;
    const TileDescriptor<C::kRows> ds(panel);
#pragma unroll
    for (int step = 0; step < C::kWarpgroups * kSteps; ++step) {
      const TileDescriptor<kWarpgroupRows> keys(&shared_.resident[step / kSteps][0]);
      Wgmma<typename C::Element, C::kHeadDim>::template from_shared<true>(
          share.values, ds.tokens(step), keys.tokens(step % kSteps), step > 0);
    }
  }

  Shared<C>& shared_;
  const int warpgroup_;
};

// One thread for each buffer runs this. The tiles of keys that see a tile of queries are consecutive, so each
// waits for its neighbour, and the first stores where the others add.
template <class C>
__device__ void add_dq_shares(const Launch& launch, Shared<C>& shared, int buffer) {
  for (uint32_t parity = 0;; parity ^= 1) {
    shared.dq_full[buffer].wait(parity);
    const Step step = shared.dq_steps[buffer];
    if ((step.flags & kStop) != 0) return;
    const int key_tile = step.item.first_row / C::kRows;
    const int query_tile = step.first_column / C::kColumns;
    const auto is_seen_by = [&](int tile) {
      const Item item{step.item.batch, step.item.head, tile * C::kRows};
      return tile >= 0 && tile_coverage<C>(launch, item, step.query_head, step.kv_len, query_tile).any;
    };
    if (!is_seen_by(key_tile)) {  // the one step of an item that sees nothing
      shared.dq_empty[buffer].arrive();
      continue;
    }
    const bool follows = is_seen_by(key_tile - 1);
    const int64_t sum =
        (int64_t{step.item.batch} * launch.columns.heads + step.query_head) * launch.columns.tiles +
        query_tile;
    const auto& share = shared.dq[buffer].share;
    if (follows) await_turn(launch.dq_sums.turns[sum], key_tile);
    fence_copy_engine();
    store_array(launch.dq_sums.tiles + sum * (sizeof share / sizeof(float4)), share, follows);
    wait_for_store_sources();
    shared.dq_empty[buffer].arrive();
    wait_for_stores();
    fence_copy_engine();
    give_turn(launch.dq_sums.turns[sum], key_tile + 1);
  }
}

}  // namespace attncheck::kernels::cuda::hopper
