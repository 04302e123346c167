// Where a packed row belongs, and how partial results combine and are stored.
#pragma once

#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/fragments.cuh"
#include "kernels/cuda/hopper/vectors.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

__device__ inline Row query_at(const Launch& launch, int kv_head, const Rows& rows, int row) {
  unsigned token = rows.first + row;
  const auto head = static_cast<int>(take_coordinate(token, launch.group));
  return {rows.batch, kv_head * launch.group + head, rows.first_token + static_cast<int>(token)};
}

__device__ inline float scale_of(const Scales& scales, int kv_head) {
  return scales.data == nullptr ? 1.0F : __ldg(scales.data + kv_head * scales.stride);
}

// One vector of a row's output over some of its keys, with weights exp(score - reference).
struct Partial {
  float reference = -INFINITY;
  float total = 0.0F;
  Vector<float> sums{};

  __device__ float lse() const { return reference + __logf(total); }
};

// Empty parts change no bit.
template <int kCount>
__device__ Partial combined(const Partial (&parts)[kCount]) {
  Partial whole;
#pragma unroll
  for (const Partial& part : parts) whole.reference = fmaxf(whole.reference, part.reference);
  const float base = whole.reference == -INFINITY ? 0.0F : whole.reference;
#pragma unroll
  for (const Partial& part : parts) {
    const float weight = fast_exp2((part.reference - base) * kLog2E);
    whole.total = fmaf(weight, part.total, whole.total);
    for (int i = 0; i < kVectorChannels; ++i)
      whole.sums.channels[i] = fmaf(weight, part.sums[i], whole.sums[i]);
  }
  return whole;
}

// Where a Partial lies in the workspace.
struct PartialPlace {
  int slot, kv_head, row, channel;

  __device__ Partial load(const Launch& launch) const {
    const float2 totals = launch.splitting.totals[row_index(launch)];
    return {totals.x, totals.y, sums(launch)};
  }

  __device__ void store(const Launch& launch, const Partial& partial) const {
    sums(launch) = partial.sums;
    if (channel == 0) launch.splitting.totals[row_index(launch)] = {partial.reference, partial.total};
  }

 private:
  __device__ int64_t row_index(const Launch& launch) const {
    return (int64_t{slot} * launch.kv_heads + kv_head) * launch.splitting.slot_rows + row;
  }

  __device__ Vector<float>& sums(const Launch& launch) const {
    return reinterpret_cast<Vector<float>&>(
        launch.splitting.sums[row_index(launch) * launch.head_dim + channel]);
  }
};

// `whole` is over all of the query's keys. A sink is one more, whose value is zero.
__device__ inline void store_result(const Launch& launch, const Row& query, int channel, Partial whole,
                                    float v_scale) {
  float lse = whole.lse();
  if (launch.sinks != nullptr) {
    whole = combined({whole, Partial{__ldg(launch.sinks + query.head), 1.0F}});
    if (launch.sink_in_lse) lse = whole.lse();
  }
  const attncheck_tensor& out = launch.out;
  const float normaliser = whole.total == 0.0F ? 0.0F : __fdividef(v_scale, whole.total);
  const auto rounded = [&]<class Element>() {
    const auto pair = [&](int i) {
      return pack<Element>(whole.sums[i] * normaliser, whole.sums[i + 1] * normaliser);
    };
    return uint4{pair(0), pair(2), pair(4), pair(6)};
  };
  reinterpret_cast<uint4&>(
      element<uint16_t>(out, offset_of(out, query.batch, query.head, query.token) + channel)) =
      out.dtype == ATTNCHECK_FP16 ? rounded.template operator()<__half>()
                                  : rounded.template operator()<__nv_bfloat16>();
  if (channel == 0 && launch.lse != nullptr)
    launch.lse[(query.batch * out.shape[1] + query.head) * out.shape[2] + query.token] = lse;
}

}  // namespace attncheck::kernels::cuda::hopper::decode
