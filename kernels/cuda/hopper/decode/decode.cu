// Decode: one block takes a tile of packed queries over one split of the keys. Memory is the limit, so one
// warp keeps a ring of K and V tiles in flight, and one warpgroup does the arithmetic, step by step.
#include "kernels/cuda/hopper/decode/splits.cuh"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/softmax.cuh"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

constexpr int kThreads = kWarpgroupThreads + kWarpSize;
constexpr int kRingBytes = 64 * 1024;  // enough to cover the memory's latency; more is no faster

template <int kHeadDim>
struct Shared {
  static constexpr int kKeys = tile_keys(kHeadDim);
  using Tile = SharedTile<kKeys, kHeadDim>;
  static constexpr int kStages = kRingBytes / sizeof(Tile);

  SharedTile<kWarpgroupRows, kHeadDim> queries;
  Tile ring[kStages];  // K, V, K, V and so on
  Barrier full[kStages], empty[kStages];
};

// What one block does.
struct Work {
  int batch, kv_head;
  int first_head, heads;
  int split, first_key, end_key;
  Sequence sequence;
};

__device__ Work work_of_block(const Launch& launch) {
  unsigned batch = blockIdx.x;
  const int skipped_heads = static_cast<int>(take_coordinate(batch, launch.group_tiles)) * launch.tile_heads;
  Work work{};
  work.kv_head = static_cast<int>(take_coordinate(batch, launch.call.k.shape[1]));
  work.split = static_cast<int>(take_coordinate(batch, launch.splits));
  work.batch = static_cast<int>(batch);
  work.first_head = work.kv_head * launch.group + skipped_heads;
  work.heads = min(launch.tile_heads, launch.group - skipped_heads);
  work.sequence = sequence_at(launch, work.batch);
  work.first_key = launch.first_key + work.split * launch.split_keys;
  work.end_key = work.first_key + min(launch.split_keys, work.sequence.end_key - work.first_key);
  return work;
}

template <int kHeadDim>
__device__ void produce(const Launch& launch, const Work& work, Shared<kHeadDim>& shared) {
  Slot<Shared<kHeadDim>::kStages> slot;
  const auto load = [&](const Cache& cache, int key) {
    shared.empty[slot.stage()].wait(slot.parity() ^ 1);
    load_tile(shared.ring[slot.stage()], cache, {work.batch, work.kv_head, key}, shared.full[slot.stage()]);
    slot = slot.next();
  };
  for (int key = work.first_key; key < work.end_key; key += shared.kKeys) {
    load(launch.keys, key);
    load(launch.values, key);
  }
}

template <class Element, int kHeadDim>
class Consumer {
 public:
  __device__ Consumer(const Launch& launch, const Work& work, Shared<kHeadDim>& shared)
      : launch_(launch), call_(launch.call), work_(work), shared_(shared), softmax_(call_.scale) {}

  __device__ __forceinline__ void run() {
    load_queries();
    for (int r = 0; r < 2; ++r) {
      rows_[r] = query_at(row_of_thread(static_cast<int>(threadIdx.x), r));
      seen_[r] = visible_positions<true>(call_, min(rows_[r].token, tokens() - 1), work_.sequence.length);
    }
    out_.clear();
    for (int key = work_.first_key; key < work_.end_key; key += kKeys) step(key);
    store();
  }

 private:
  static constexpr int kKeys = tile_keys(kHeadDim);

  __device__ int tokens() const { return static_cast<int>(call_.q.shape[2]); }

  // Rows go head by head. Those that are left over lie past the last token.
  __device__ Row query_at(int row) const {
    const int head = row / tokens();
    return {work_.batch, work_.first_head + head, head < work_.heads ? row % tokens() : tokens()};
  }

  // Two threads take a row. What lies past the queries or their channels is zero.
  __device__ void load_queries() {
    constexpr int kOwnVectors = kHeadDim / kVectorChannels / 2;
    const int row = static_cast<int>(threadIdx.x / 2);
    const int first = static_cast<int>(threadIdx.x % 2);
    const Row query = query_at(row);
    const int channels = query.token < tokens() ? static_cast<int>(call_.q.shape[3]) : 0;
    const Element* source =
        &element<Element>(call_.q, offset_of(call_.q, query.batch, query.head, query.token));
    uint4 vectors[kOwnVectors];
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) {
      const int channel = (first + 2 * i) * kVectorChannels;
      vectors[i] = channel < channels ? *reinterpret_cast<const uint4*>(source + channel) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) shared_.queries.vector(row, first + 2 * i) = vectors[i];
    // A repacked row's last vector ends in whatever the workspace held.
    for (int c = channels; c % kVectorChannels != 0 && c / kVectorChannels % 2 == first; ++c)
      reinterpret_cast<uint16_t*>(&shared_.queries.vector(row, c / kVectorChannels))[c % kVectorChannels] = 0;
    publish_shared_memory();
    named_barrier_sync(1, kWarpgroupThreads);
  }

  __device__ __forceinline__ void step(int first_key) {
    Accumulator<kKeys> scores;
    start_dots<Element>(scores, shared_.queries, await_tile());
    finish_tile(scores);
    hide_unseen(scores, first_key);
    float shrink[2];
    if (softmax_.absorb(scores, shrink)) out_.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
    Operand<Element, kKeys> weights;
    weights.round_from(scores);
    start_weighted_sum(out_, weights, await_tile());
    finish_tile(out_);
  }

  __device__ const auto& await_tile() {
    shared_.full[slot_.stage()].wait(slot_.parity());
    return shared_.ring[slot_.stage()];
  }

  template <int N>
  __device__ void finish_tile(Accumulator<N>& product) {
    wait_for_products<0>();
    pin(product.values);
    shared_.empty[slot_.stage()].arrive();
    slot_ = slot_.next();
  }

  __device__ void hide_unseen(Accumulator<kKeys>& scores, int first_key) const {
    const auto sees_all = [&](int r) {
      return seen_[r].first <= first_key && first_key + kKeys - 1 <= seen_[r].last;
    };
    if (__all_sync(kAllLanes, sees_all(0) && sees_all(1)) != 0) return;
    scores.for_each([&](float& score, int r, int c) {
      const int key = first_key + own_first_column() + column_step(c);
      if (key < seen_[r].first || key > seen_[r].last) score = -INFINITY;
    });
  }

  __device__ __forceinline__ void store() {
    const OnlineSoftmax::Totals totals = softmax_.finish();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool leads_row = rows_[r].token < tokens() && own_first_column() == 0;
      if (work_.sequence.splits == 1) {
        store_row<Element>(out_, r, totals.normaliser[r], call_.out, rows_[r]);
        if (leads_row) store_lse(call_, rows_[r], totals.lse[r]);
      } else {
        const Row partial = partial_row(launch_, work_.split, rows_[r]);
        store_float32_row(out_, r, 1.0F, launch_.partial_sums, partial);
        if (leads_row) partial_totals(launch_, partial) = {totals.reference[r], totals.sum[r]};
      }
    }
  }

  const Launch& launch_;
  const attncheck_attention& call_;
  const Work& work_;
  Shared<kHeadDim>& shared_;
  Slot<Shared<kHeadDim>::kStages> slot_;
  OnlineSoftmax softmax_;
  Row rows_[2];
  Interval seen_[2];
  Accumulator<kHeadDim> out_;
};

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kHeadDim))
    decode_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadDim>*>(memory);
  admit_next_grid();
  if (threadIdx.x == kWarpgroupThreads) {
    prepare_loads(launch.keys);
    prepare_loads(launch.values);
  }
  if (threadIdx.x < shared.kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(kWarpgroupThreads);
    publish_shared_memory();
  }
  const Work work = work_of_block(launch);
  if (work.split >= work.sequence.splits) return;
  __syncthreads();

  if (warp_uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    Consumer<Element, kHeadDim>(launch, work, shared).run();
  } else if (elect_one()) {
    produce(launch, work, shared);
  }
}

template <int kHeadDim>
void launch_at_head_dim(const Launch& launch, cudaStream_t stream) {
  const auto kernel = launch.call.q.dtype == ATTNCHECK_FP16 ? decode_kernel<__half, kHeadDim>
                                                            : decode_kernel<__nv_bfloat16, kHeadDim>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared<kHeadDim>)),
        "reserving shared memory");
  launch_grid(kernel, {launch.blocks, kThreads, sizeof(Shared<kHeadDim>), false}, stream, launch);
}

}  // namespace

void launch_splits(const Launch& launch, cudaStream_t stream) {
  if (launch.head_dim == 64) return launch_at_head_dim<64>(launch, stream);
  if (launch.head_dim == 128) return launch_at_head_dim<128>(launch, stream);
  if (launch.head_dim == 192) return launch_at_head_dim<192>(launch, stream);
  launch_at_head_dim<256>(launch, stream);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
