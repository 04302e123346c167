// The tensors and options of one call. The reference needs nothing else, so it serves any tensors.
#pragma once

#include <optional>
#include <vector>

#include "reference/case.hpp"

namespace attncheck {

struct AttentionProblem {
  DType dtype = DType::kBf16;
  Tensor<float> q;      // [B, H, Sq, D]
  Tensor<float> k;      // [B, Hkv, Sk, D]
  Tensor<float> v;      // [B, Hkv, Sk, Dv]
  Tensor<float> d_out;  // [B, H, Sq, Dv], when gradients are wanted

  float scale = 1;
  std::optional<float> softcap;
  bool causal = false;
  Index prefix = 0;
  std::optional<Index> window_left, window_right;
  Index q_offset = 0;  // Sk - Sq for bottom-right alignment

  Tensor<int32_t> q_segments, kv_segments;  // [B, 1, 1, S]
  std::vector<int32_t> kv_lens;             // [B]
  Tensor<uint8_t> mask;                     // [B or 1, H or 1, Sq, Sk]
  Tensor<float> bias;                       // the same
  DType bias_dtype = DType::kBf16;
  std::vector<float> alibi_slopes;  // [H]

  // Only in a shard: each token's place in the whole sequence, or -1 for padding.
  std::vector<int32_t> q_positions, kv_positions;
  // How the kernel spreads the work over ranks. It may change the bounds, never the result.
  Index mesh = 1;
  Exchange exchange = Exchange::kAllGather;
  ShardOrder shard_order = ShardOrder::kContiguous;
  // The query rows to judge, ascending; empty means all. d_out must be zero on the other rows.
  std::vector<Index> sampled_rows;

  bool has_gradients() const { return !d_out.empty(); }
  Index group() const { return q.heads() / k.heads(); }
  Shape out_shape() const { return {q.batch(), q.heads(), q.rows(), v.columns()}; }
  Shape lse_shape() const { return {q.batch(), q.heads(), q.rows(), 1}; }
};

struct RopeProblem {
  DType dtype = DType::kBf16;
  DType table_dtype = DType::kBf16;
  Tensor<float> x;         // [B, H, T, D]
  Tensor<float> cos, sin;  // [B, H, T, D / 2]
  Rounding rounding = Rounding::kOrdered;
  Pairing pairing = Pairing::kSplit;
};

// A kernel's results, or anything else with one entry for each of them. LSE is [B, H, Sq, 1].
template <class T>
struct PerOutput {
  T out, lse, dq, dk, dv;
};

// Both throw BadInput, naming the tensor that does not fit.
void validate(const AttentionProblem& problem);
void validate(const RopeProblem& problem);

}  // namespace attncheck
