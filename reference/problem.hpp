// The tensors and options of one call. The reference needs nothing else, so it serves any tensors.
#pragma once

#include <optional>
#include <vector>

#include "reference/formats.hpp"
#include "reference/tensor.hpp"

namespace attncheck {

enum class Exchange : uint8_t { kAllGather, kRing, kUlysses };
enum class ShardOrder : uint8_t { kContiguous, kZigzag, kStriped };
enum class Rounding : uint8_t { kOrdered, kSingle, kAny, kEager };
enum class Pairing : uint8_t { kSplit, kInterleaved };

struct AttentionProblem {
  DType dtype = DType::kBf16;  // of the results, and of the inputs that are not quantised
  Tensor<float> q;             // [B, H, Sq, D]
  Tensor<float> k;             // [B, Hkv, Sk, D]
  Tensor<float> v;             // [B, Hkv, Sk, Dv]
  Tensor<float> d_out;         // [B, H, Sq, Dv], when gradients are wanted
  Tensor<float> d_lse;         // [B, H, Sq, 1], if one flows in through LSE too

  // A quantised tensor above holds its real values: each is a number of this format times its scale.
  std::optional<DType> q_dtype, kv_dtype;
  Tensor<float> q_scale, k_scale, v_scale;  // [B or 1, heads or 1, rows or 1, 1]; without them, 1

  float scale = 1;
  std::optional<float> softcap;
  bool causal = false;
  Index prefix = 0;
  std::optional<Index> window_left, window_right;
  Index q_offset = 0;         // Sk - Sq for bottom-right alignment
  bool per_sequence = false;  // adds each sequence's own difference of lengths

  Tensor<int32_t> q_segments, kv_segments;  // [B, 1, 1, S]
  std::vector<int32_t> kv_lens;             // [B]
  std::vector<int32_t> q_lens;              // [B]; later rows have results of 0, and d_out must be 0 there
  Tensor<uint8_t> mask;                     // [B or 1, H or 1, Sq, Sk]
  Tensor<float> bias;                       // the same
  DType bias_dtype = DType::kBf16;
  bool wants_dbias = false;
  std::vector<float> alibi_slopes;  // [H]
  std::vector<float> sinks;         // [H]: a logit that joins the denominator alone
  bool sink_in_lse = true;
  bool wants_dsinks = false;

  // Only in a shard: each token's place in the whole sequence, or -1 for padding.
  std::vector<int32_t> q_positions, kv_positions;
  // How the kernel spreads the work over ranks. It may change the bounds, never the result.
  Index mesh = 1;
  Exchange exchange = Exchange::kAllGather;
  ShardOrder shard_order = ShardOrder::kContiguous;
  // The query rows to judge, ascending; empty means all. d_out and d_lse must be zero on the other rows.
  std::vector<Index> sampled_rows;

  bool has_gradients() const { return !d_out.empty(); }
  // Whether a score can be other than scale * q.k.
  bool changes_dots() const { return softcap || !bias.empty() || !alibi_slopes.empty() || !sinks.empty(); }
  // Whether a gradient is wanted that is a sum of those of the scores.
  bool wants_score_gradients() const { return has_gradients() && (wants_dsinks || wants_dbias); }
  Index q_len(Index b) const { return q_lens.empty() ? q.rows() : q_lens[b]; }
  Index kv_len(Index b) const { return kv_lens.empty() ? k.rows() : kv_lens[b]; }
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

enum class Pass : uint8_t { kForward, kBackward };

constexpr const char* name_of(Pass pass) { return pass == Pass::kForward ? "forward" : "backward"; }

// What each axis of a Tensor runs over. A kernel is not shown those that are kNone.
enum class Dim : uint8_t {
  kNone,
  kBatch,
  kHeads,
  kKvHeads,
  kQueries,
  kKeys,
  kChannels,
  kValueChannels,
  kPairs
};
using Dims = std::array<Dim, 4>;

constexpr Dims kLikeQ{Dim::kBatch, Dim::kHeads, Dim::kQueries, Dim::kChannels};
constexpr Dims kLikeK{Dim::kBatch, Dim::kKvHeads, Dim::kKeys, Dim::kChannels};
constexpr Dims kLikeV{Dim::kBatch, Dim::kKvHeads, Dim::kKeys, Dim::kValueChannels};
constexpr Dims kLikeOut{Dim::kBatch, Dim::kHeads, Dim::kQueries, Dim::kValueChannels};
constexpr Dims kForEachQuery{Dim::kBatch, Dim::kHeads, Dim::kQueries, Dim::kNone};
constexpr Dims kForEachPair{Dim::kBatch, Dim::kHeads, Dim::kQueries, Dim::kKeys};
constexpr Dims kForEachHead{Dim::kNone, Dim::kNone, Dim::kNone, Dim::kHeads};

// The entries of `shape`, or of an index, on the axes that a kernel is shown.
std::vector<Index> shown(const Dims& dims, const Shape& shape);

// A kernel's results, or anything else with one entry for each of them.
template <class T>
struct PerOutput {
  T out{}, lse{}, dq{}, dk{}, dv{}, dsinks{}, dbias{}, q_out{}, k_out{};
};

// In the order of kOutputs.
template <class T>
auto each_output(T& outputs) {
  return std::array{&outputs.out,    &outputs.lse,   &outputs.dq,    &outputs.dk,   &outputs.dv,
                    &outputs.dsinks, &outputs.dbias, &outputs.q_out, &outputs.k_out};
}

struct Output {
  struct Form {
    Shape shape;  // zeros if the problem does not ask for this output
    DType type;
  };

  const char* name;
  Pass pass;
  Dims dims;
  Form (*form)(const AttentionProblem&);
};

inline Output::Form gradient_of(const Tensor<float>& input, const AttentionProblem& p) {
  return {p.has_gradients() ? input.shape() : Shape{}, p.dtype};
}

inline constexpr auto kOutputs = std::to_array<Output>({
    {"out", Pass::kForward, kLikeOut,
     [](const AttentionProblem& p) {
       return Output::Form{p.out_shape(), p.dtype};
     }},
    {"lse", Pass::kForward, kForEachQuery,
     [](const AttentionProblem& p) {
       return Output::Form{p.lse_shape(), DType::kFp32};
     }},
    {"dq", Pass::kBackward, kLikeQ, [](const AttentionProblem& p) { return gradient_of(p.q, p); }},
    {"dk", Pass::kBackward, kLikeK, [](const AttentionProblem& p) { return gradient_of(p.k, p); }},
    {"dv", Pass::kBackward, kLikeV, [](const AttentionProblem& p) { return gradient_of(p.v, p); }},
    {"dsinks", Pass::kBackward, kForEachHead,
     [](const AttentionProblem& p) {
       return Output::Form{{1, 1, 1, p.has_gradients() && p.wants_dsinks ? std::ssize(p.sinks) : 0},
                           DType::kFp32};
     }},
    {"dbias", Pass::kBackward, kForEachPair,
     [](const AttentionProblem& p) {
       return Output::Form{p.has_gradients() && p.wants_dbias ? p.bias.shape() : Shape{}, p.bias_dtype};
     }},
    // RoPE's.
    {"q_out", Pass::kForward, kLikeQ,
     [](const AttentionProblem& p) {
       return Output::Form{{}, p.dtype};
     }},
    {"k_out", Pass::kForward, kLikeK,
     [](const AttentionProblem& p) {
       return Output::Form{{}, p.dtype};
     }},
});

static_assert(sizeof(PerOutput<char>) == kOutputs.size());

constexpr size_t kOutIndex = 0, kLseIndex = 1, kDqIndex = 2, kDkIndex = 3, kDvIndex = 4, kDsinksIndex = 5,
                 kDbiasIndex = 6, kQOutIndex = 7, kKOutIndex = 8;

inline constexpr auto kOutputNames = [] {
  std::array<const char*, kOutputs.size()> names{};
  std::ranges::transform(kOutputs, names.begin(), &Output::name);
  return names;
}();

constexpr bool is_gradient(size_t output) { return kOutputs[output].pass == Pass::kBackward; }
constexpr bool has_query_rows(size_t output) { return kOutputs[output].dims[2] == Dim::kQueries; }

// Both throw BadInput, naming the tensor that does not fit.
void validate(const AttentionProblem& problem);
void validate(const RopeProblem& problem);

}  // namespace attncheck
