// Decode. Memory is the limit, so one warp keeps a ring of K and V tiles in flight, and four others do the
// arithmetic. Each of those holds 16 rows. Warps that hold the same rows share out a tile's keys, and combine
// their sums when the split ends.
#include "kernels/cuda/hopper/decode/producer.cuh"
#include "kernels/cuda/hopper/decode/products.cuh"
#include "kernels/cuda/hopper/decode/results.cuh"
#include "kernels/cuda/hopper/overlap.cuh"
#include "kernels/cuda/hopper/softmax.cuh"

namespace attncheck::kernels::cuda::hopper::decode {
namespace {

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Launch& launch, Shared<C>& shared, int warp, int kv_head)
      : launch_(launch),
        shared_(shared),
        warp_(warp),
        kv_head_(kv_head),
        scale_(launch.scale * scale_of(launch.k_scales, kv_head)),
        v_scale_(scale_of(launch.v_scales, kv_head)),
        softmax_(1.0F) {}

  __device__ __forceinline__ void run() {
    for (RingPlace place;; place.advance(launch_.stages)) {
      shared_.posted[place.stage].wait(place.parity);
      const Step& step = shared_.steps[place.stage];
      Stage<C>& stage = shared_.stages[place.stage];
      const unsigned flags = warp_uniform(step.flags);
      if ((flags & kStop) != 0) return;
      if ((flags & kFirstOfItem) != 0) begin_split(step);
      shared_.full[place.stage].wait(place.parity);
      // Neighbouring warps hold all the rows between them, and each takes the slices of all.
      const int first_slice = warp_ & -row_warps_;
#pragma unroll 1
      for (int slice = first_slice; slice < first_slice + row_warps_; ++slice)
        attend(stage, slice * C::kSliceKeys, step.first_key + slice * C::kSliceKeys);
      if ((flags & kLastOfItem) != 0) end_split(step, stage);
      shared_.empty[place.stage].arrive();
    }
  }

 private:
  using P = Products<C>;

  __device__ int first_own_row() const { return (warp_ & (row_warps_ - 1)) * kWarpRows; }

  __device__ __forceinline__ void begin_split(const Step& step) {
    const Rows& rows = step.rows;
    row_warps_ = rows.count <= kWarpRows ? 1 : (rows.count <= 2 * kWarpRows ? 2 : 4);
    const int first_row = first_own_row();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Rows that are left over are zero, and see what the last one sees.
      const int row = first_row + row_of_thread(lane_index(), r);
      const Row query = query_at(launch_, kv_head_, rows, min(row, rows.count - 1));
      load_query(r, query, row < rows.count ? static_cast<int>(launch_.q.shape[3]) : 0);
      seen_[r] =
          visible_positions<true>(launch_.masks, query.token - rows.first_token + step.shift, step.kv_len);
    }
    const auto of_row = [](int value, int quad) { return __shfl_sync(kAllLanes, value, quad * kQuad); };
    seen_by_any_ = {of_row(seen_[0].first, 0), first_row < rows.count ? of_row(seen_[1].last, 7) : -1};
    seen_by_all_ = {of_row(seen_[1].first, 7), of_row(seen_[0].last, 0)};
    sums_.clear();
  }

  __device__ __forceinline__ void load_query(int r, const Row& query, int channels) {
    const uint16_t* source =
        &element<uint16_t>(launch_.q, offset_of(launch_.q, query.batch, query.head, query.token));
#pragma unroll
    for (int c = 0; c < P::Sums::kOwnColumns; c += 2) {
      const int channel = P::channel_of(c);
      queries_.pairs[c + r] =
          channel < channels ? __ldg(reinterpret_cast<const uint32_t*>(source + channel)) : 0;
    }
  }

  // The slice starts at `key` in the tile, and at `first` in the sequence.
  __device__ __forceinline__ void attend(Stage<C>& stage, int key, int first) {
    const int last = first + C::kSliceKeys - 1;
    if (first > seen_by_any_.last || last < seen_by_any_.first) return;
    typename P::Scores scores;
    P::dots(scores, queries_, stage.keys, key);
    scale_and_cap(scores, scale_, launch_.softcap);
    if (first < seen_by_all_.first || last > seen_by_all_.last) {
      scores.for_each([&](float& score, int r, int c) {
        const int own = first + own_first_column() + column_step(c);
        if (own < seen_[r].first || own > seen_[r].last) score = -INFINITY;
      });
    }
    float shrink[2];
    if (softmax_.absorb(scores, shrink)) sums_.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
    typename P::Weights weights;
    weights.round_from(scores);
    P::weighted_sum(sums_, weights, stage.values, key);
  }

  // Rows lie a multiple of the 32 banks apart, so each shuffles the four vectors that span them.
  __device__ static float* sums_at(Stage<C>& stage, int warp, int row, int channel) {
    return &stage.sums[warp][row][channel ^ (row % 4 * kVectorChannels)];
  }

  __device__ __forceinline__ void end_split(const Step& step, Stage<C>& stage) {
    const OnlineSoftmax::Totals totals = softmax_.finish();
    named_barrier_sync(1, kConsumerThreads);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = row_of_thread(lane_index(), r);
      if (first_own_row() + row >= step.rows.count) continue;
      if (own_first_column() == 0) shared_.totals[warp_][row] = {totals.reference[r], totals.sum[r]};
#pragma unroll
      for (int c = 0; c < P::Sums::kOwnColumns; c += 2) {
        float* pair = sums_at(stage, warp_, row, P::channel_of(c % 8)) + c / 8 * 32;
        *reinterpret_cast<float2*>(pair) = P::pair_of(sums_, r, c);
      }
    }
    publish_shared_memory();  // the copy engine writes this stage next
    named_barrier_sync(1, kConsumerThreads);
    constexpr int kRowThreads = C::kHeadDim / kVectorChannels;
    const int channel = static_cast<int>(threadIdx.x % kRowThreads) * kVectorChannels;
    const int rows = channel < launch_.out.shape[3] ? step.rows.count : 0;
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x / kRowThreads); row < rows;
         row += kConsumerThreads / kRowThreads)
      combine_warps(step, stage, row, channel);
  }

  __device__ __forceinline__ void combine_warps(const Step& step, Stage<C>& stage, int row,
                                                int channel) const {
    Partial parts[kConsumerWarps];
#pragma unroll
    for (int i = 0; i < kConsumerWarps; ++i) {
      const int warp = row / kWarpRows + i * row_warps_;
      if (warp >= kConsumerWarps) continue;
      const float2 totals = shared_.totals[warp][row % kWarpRows];
      parts[i] = {totals.x, totals.y,
                  *reinterpret_cast<Vector<float>*>(sums_at(stage, warp, row % kWarpRows, channel))};
    }
    const Partial split = combined(parts);
    if (step.slot == kNoSlot) {
      store_result(launch_, query_at(launch_, kv_head_, step.rows, row), channel, split, v_scale_);
    } else {
      PartialPlace{step.slot, kv_head_, row, channel}.store(launch_, split);
    }
  }

  const Launch& launch_;
  Shared<C>& shared_;
  const int warp_, kv_head_;
  const float scale_, v_scale_;
  OnlineSoftmax softmax_;
  int row_warps_ = 1;  // how many warps the rows take: 1, 2 or 4
  Interval seen_[2], seen_by_any_, seen_by_all_;
  typename P::Queries queries_;
  typename P::Sums sums_;
};

// The table is read only once the lengths have been, so it is fetched meanwhile, as far as that is cheap.
__device__ void prefetch_page_table(const Launch& launch) {
  constexpr int64_t kMostEntries = 128 * 1024;
  constexpr int kLineEntries = 32;
  const int64_t entry = (int64_t{threadIdx.x} * gridDim.x + blockIdx.x) * kLineEntries;
  if (entry < min(int64_t{launch.sequences.count} * launch.paging.table_width, kMostEntries))
    prefetch_line(launch.paging.table + entry);
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocks) decode_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  prefetch_page_table(launch);
  if (threadIdx.x == kThreads - 1) {
    prefetch_map(launch.key_map);
    prefetch_map(launch.value_map);
    for (int stage = 0; stage < kMostStages; ++stage) {
      shared.posted[stage].init(1);
      shared.full[stage].init(1);
      shared.empty[stage].init(kConsumerThreads);
    }
    publish_shared_memory();
  }
  // Neighbouring blocks take the heads of the same keys, which may be neighbours in memory too.
  unsigned worker = blockIdx.x;
  const auto kv_head = static_cast<int>(take_coordinate(worker, launch.kv_heads));
  const Share share = shared.survey.find(launch, static_cast<int>(worker));

  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp < kConsumerWarps) {
    Consumer<C>(launch, shared, warp, kv_head).run();
  } else {
    Producer<C>(launch, shared, share, static_cast<int>(worker), kv_head).run();
    // Any sooner, and the merge's blocks would crowd onto the first multiprocessors to come free.
    admit_next_grid();
    // Later work on the stream waits for this grid alone, so this grid must outlast the one it overlaps.
    wait_for_previous_grid();
  }
}

struct Kernel {
  void (*function)(Launch);
  size_t shared_bytes;
};

template <int kHeadDim, bool kQuantised>
Kernel kernel_for(uint32_t dtype) {
  using Half = Config<__half, kHeadDim, kQuantised>;
  using Bfloat = Config<__nv_bfloat16, kHeadDim, kQuantised>;
  return {dtype == ATTNCHECK_FP16 ? decode_kernel<Half> : decode_kernel<Bfloat>, sizeof(Shared<Half>)};
}

Kernel kernel_for(const Launch& launch) {
  const uint32_t dtype = launch.q.dtype;
  if (launch.head_dim == 64) return kernel_for<64, false>(dtype);
  if (launch.head_dim == 128)
    return (launch.quantised ? kernel_for<128, true> : kernel_for<128, false>)(dtype);
  return (launch.quantised ? kernel_for<256, true> : kernel_for<256, false>)(dtype);
}

}  // namespace

void launch_decode(const Launch& launch, bool overlaps_previous, cudaStream_t stream) {
  const auto [kernel, shared_bytes] = kernel_for(launch);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(shared_bytes)),
        "reserving shared memory");
  const unsigned blocks = grid_of(int64_t{launch.workers} * launch.kv_heads);
  launch_grid(kernel, {blocks, kThreads, shared_bytes, overlaps_previous}, stream, launch);
}

}  // namespace attncheck::kernels::cuda::hopper::decode
