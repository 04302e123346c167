// Tiled attention with an online softmax that rounds as a GPU kernel does: float32 scores and sums, P and dS
// rounded to the input type before their products, and results rounded once.
//
// Each step is a small virtual function, so that a planted fault or a variant replaces just one.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "kernels/common/kernel.hpp"
#include "kernels/common/views.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using Call = attncheck_attention;

// Float32 rows, as a kernel holds them in shared memory or registers.
class Rows {
 public:
  Rows() = default;
  Rows(int64_t count, int64_t width) : width_(width), values_(static_cast<size_t>(count * width)) {}

  std::span<float> operator[](int64_t n) {
    return {values_.data() + n * width_, static_cast<size_t>(width_)};
  }
  std::span<const float> operator[](int64_t n) const {
    return {values_.data() + n * width_, static_cast<size_t>(width_)};
  }

 private:
  int64_t width_ = 0;
  std::vector<float> values_;
};

struct KvHead {
  Rows k, v;
};

// Float32 sums with the shape of d_bias. The queries that share a row of the bias share one here.
class BiasSums {
 public:
  explicit BiasSums(const attncheck_tensor& d_bias)
      : batch_(d_bias.shape[0]),
        heads_(d_bias.shape[1]),
        queries_(d_bias.shape[2]),
        rows_(present(d_bias) ? batch_ * heads_ * queries_ : 0, d_bias.shape[3]) {}

  std::span<float> row(int64_t b, int64_t h, int64_t i) {
    return rows_[(b % batch_ * heads_ + h % heads_) * queries_ + i % queries_];
  }

 private:
  int64_t batch_, heads_, queries_;
  Rows rows_;
};

// The keys from `first` up to `end`.
struct KeyTile {
  int64_t first, end;
};

// Both ends count.
struct Interval {
  int64_t lowest, highest;
};

struct Query {
  const Call& call;
  int64_t b, h, i;
  int64_t position = 0;
  Interval reach{0, -1};  // the key positions that it may see
  std::vector<float> q{};
};

// The online softmax of one query.
struct Running {
  float max, sum;
  std::vector<float> out;  // not yet divided by the sum
};

// What the backward pass knows of one query.
struct QueryGradient {
  std::vector<float> d_out, dq;
  float lse, delta;
};

// One query and one key in the backward pass.
struct Pair {
  int64_t n;
  float dot, p, dp;
};

// A shard's padding, or a row past the end of its sequence.
inline bool is_padding_query(const Call& call, int64_t b, int64_t i) {
  const int64_t token = present(call.q_positions) ? integer_at(call.q_positions, i) : i;
  return token < 0 || (present(call.q_lens) && token >= integer_at(call.q_lens, b));
}

// to += weight * from
void add_scaled(std::span<float> to, float weight, std::span<const float> from);

class Flash : public AttentionKernel {
 public:
  void forward(const Call& call, attncheck_context& context) const override;
  void backward(const Call& call, attncheck_context& context) const override;

 protected:
  // Launch and memory: flash_memory.cpp.
  virtual int64_t query_tile() const { return 32; }
  virtual int64_t key_tile() const { return 64; }
  virtual std::vector<KeyTile> key_tiles(const Call& call) const;
  virtual int64_t kv_head_of(const Call& call, int64_t h) const;
  // One lane writes each channel of a result.
  virtual int64_t channel_lanes(int64_t channels) const { return channels; }
  virtual int64_t row_offset(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) const;
  virtual void load_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                        std::span<float> row) const;
  virtual void store_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                         std::span<const float> row) const;
  virtual KvHead load_kv_head(const Call& call, int64_t b, int64_t kv_head) const;
  // Without its values.
  Query place_query(const Call& call, int64_t b, int64_t h, int64_t i) const;
  virtual Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const;

  // Masks and scores: flash_scores.cpp.
  virtual int64_t query_position(const Call& call, int64_t i) const;
  // What per-sequence alignment adds to that. It needs both q_lens and kv_lens.
  virtual int64_t sequence_offset(const Call& call, int64_t b) const;
  virtual int64_t key_position(const Call& call, int64_t n) const;
  virtual Interval reach(const Query& query) const;
  virtual bool same_segment(const Query& query, int64_t n) const;
  virtual int block_class(const Query& query, int64_t n) const;
  virtual bool mask_allows(const Query& query, int64_t n) const;
  virtual bool sees(const Query& query, int64_t n) const;
  virtual bool skips(const Query& query, KeyTile tile) const;
  virtual float dot(std::span<const float> a, std::span<const float> b) const;
  virtual float scale(const Call& call) const { return call.scale; }
  virtual float bias(const Query& query, int64_t n) const;
  virtual float alibi(const Query& query, int64_t n) const;
  virtual float score(const Query& query, int64_t n, float dot) const;
  virtual float hidden_score() const { return kMinusInfinity; }

  // The forward pass: flash_forward.cpp.
  virtual float exponential(float x) const { return std::exp(x); }
  virtual float as_operand(const Call& call, float value) const { return rounded(call.q.dtype, value); }
  virtual Running start(const Call& call) const;
  virtual void raise_max(Running& running, float tile_max) const;
  virtual void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                          Running& running) const;
  virtual void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                           Running& running) const;
  virtual float log_sum_exp(const Running& running) const;
  virtual void finish(const Query& query, Running& running) const;
  virtual void forward_head(const Call& call, int64_t b, int64_t h) const;

  // The backward pass: flash_backward.cpp.
  // 0 where the call has no d_lse.
  virtual float lse_gradient(const Query& query) const;
  virtual QueryGradient start_gradient(const Query& query) const;
  virtual float probability(const Query& query, const QueryGradient& gradient, int64_t n, float dot) const;
  // The derivative of a score by q.k.
  virtual float score_slope(const Query& query, float dot) const;
  virtual float score_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const;
  virtual void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                        KvHead& sums) const;
  virtual void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile,
                                  QueryGradient& gradient, KvHead& sums) const;
  // The queries from `first` up to `end`, of one head: writes their dQ, and adds to the sums for dK and dV.
  virtual void backward_queries(const Call& call, int64_t b, int64_t h, int64_t first, int64_t end,
                                const KvHead& head, KvHead& sums) const;
  virtual void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head, KvHead& sums) const;
  virtual void store_key_gradients(const Call& call, int64_t b, int64_t kv_head, const KvHead& sums) const;

  // Sinks: flash_sinks.cpp.
  virtual float sink(const Query& query) const;
  virtual void add_sink(const Query& query, Running& running) const;
  // One query's term of d_sinks.
  virtual float sink_gradient(const Query& query, const QueryGradient& gradient) const;
  // Takes the sum of one head's terms, for each batch row in order.
  virtual void add_to_d_sinks(const Call& call, int64_t b, int64_t h, float sum) const;
  void backward_sinks(const Call& call) const;

  // The bias's gradient: flash_bias_gradient.cpp.
  virtual float bias_gradient(const Query& query, const QueryGradient& gradient, const Pair& pair) const;
  virtual void add_bias_row(const Query& query, const KvHead& head, std::span<float> sums) const;
  virtual void store_bias_row(const Query& query, std::span<const float> sums) const;
  void store_bias_gradient(const Call& call, BiasSums& sums) const;
  void backward_bias(const Call& call) const;
};

}  // namespace attncheck::kernels
