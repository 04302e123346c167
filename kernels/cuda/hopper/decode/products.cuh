// One warp's products with a slice of a tile's keys.
//
// An FP8 cache is widened in registers, after it is read as 16-bit words. That shuffles each 16 channels, so
// Q's are read, and the output's are stored, in a matching order.
#pragma once

#include "kernels/cuda/hopper/decode/ring.cuh"
#include "kernels/cuda/hopper/ptx/mma.cuh"

namespace attncheck::kernels::cuda::hopper::decode {

template <class C>
struct Products {
  using Element = typename C::Element;
  using Queries = Operand<Element, C::kHeadDim>;
  using Scores = Accumulator<C::kSliceKeys>;
  using Weights = Operand<Element, C::kSliceKeys>;
  using Sums = Accumulator<C::kHeadDim>;

  // The channel of a thread's column c, in Q and in the output.
  __device__ static int channel_of(int c) {
    return C::kQuantised ? 2 * own_first_column() + c / 4 * 16 + c % 4 : own_first_column() + column_step(c);
  }

  // Of columns c and c + 1 of the output, for an even c.
  __device__ static float2 pair_of(Sums& sums, int r, int c) {
    if (!C::kQuantised) return {sums.at(r, c), sums.at(r, c + 1)};
    const int even = c / 4 * 4 + c / 2 % 2;
    return {sums.at(r, even), sums.at(r, even + 2)};
  }

  // scores = queries @ keys'
  __device__ static void dots(Scores& scores, const Queries& queries, typename C::Tile& keys, int first_key) {
    const int own_key = first_key + lane_index() / 16 * 8 + lane_index() % 8;
    scores.clear();
#pragma unroll
    for (int vector = 0; vector < C::kVectors; vector += 2) {
#pragma unroll
      for (int key = 0; key < C::kSliceKeys; key += 16) {
        const uint4 blocks = load_blocks<false>(keys.vector(own_key + key, vector + lane_index() / 8 % 2));
        add_dots(&scores.values[key / 2], queries, vector, {blocks.x, blocks.y});
        add_dots(&scores.values[key / 2 + 4], queries, vector, {blocks.z, blocks.w});
      }
    }
  }

  // sums += weights @ values
  __device__ static void weighted_sum(Sums& sums, const Weights& weights, typename C::Tile& values,
                                      int first_key) {
    const int own_key = first_key + lane_index() % 16;
#pragma unroll
    for (int key = 0; key < C::kSliceKeys; key += 16) {
#pragma unroll
      for (int vector = 0; vector < C::kVectors; vector += 2) {
        const uint4 blocks = load_blocks<true>(values.vector(own_key + key, vector + lane_index() / 16));
        add_values(sums, &weights.pairs[key / 4], vector, {blocks.x, blocks.y});
        add_values(sums, &weights.pairs[key / 4], vector + 1, {blocks.z, blocks.w});
      }
    }
  }

 private:
  // Of 8 keys, over two vectors.
  __device__ static void add_dots(float* dots, const Queries& queries, int vector, uint2 words) {
    if constexpr (C::kQuantised) {
      multiply_add<Element>(dots, &queries.pairs[4 * vector], widen_e4m3<Element>(words.x));
      multiply_add<Element>(dots, &queries.pairs[4 * vector + 4], widen_e4m3<Element>(words.y));
    } else {
      multiply_add<Element>(dots, &queries.pairs[2 * vector], words);
    }
  }

  // Of one vector, over 16 keys.
  __device__ static void add_values(Sums& sums, const uint32_t* weights, int vector, uint2 words) {
    if constexpr (C::kQuantised) {
      // A register holds two channels of one key, then of the next. A product needs one channel of both.
      const uint2 early = widen_e4m3<Element>(__byte_perm(words.x, 0, 0x3120));
      const uint2 late = widen_e4m3<Element>(__byte_perm(words.y, 0, 0x3120));
      multiply_add<Element>(&sums.values[8 * vector], weights, {early.x, late.x});
      multiply_add<Element>(&sums.values[8 * vector + 4], weights, {early.y, late.y});
    } else {
      multiply_add<Element>(&sums.values[4 * vector], weights, words);
    }
  }
};

}  // namespace attncheck::kernels::cuda::hopper::decode
