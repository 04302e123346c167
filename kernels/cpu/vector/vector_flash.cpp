#include "kernels/cpu/vector/vector_flash.hpp"

#include <algorithm>
#include <utility>

#include "kernels/cpu/vector/query_block.hpp"

namespace attncheck::kernels {
namespace {

using PerLane = std::array<Lanes, QueryBlock::kMostQueries / kLanes>;

void load_head(const attncheck_tensor& tensor, int64_t b, int64_t h, Panel& rows) {
  rows.reshape(tensor.shape[2], tensor.shape[3]);
  for (int64_t n = 0; n < rows.rows(); ++n)
    load_floats(tensor, row_start(tensor, b, h, n), tensor.shape[3], rows[n]);
}

void store_head(const attncheck_tensor& tensor, int64_t b, int64_t h, const Panel& rows) {
  for (int64_t n = 0; n < rows.rows(); ++n) store_floats(tensor, row_start(tensor, b, h, n), rows[n]);
}

void scale_columns(Panel& panel, int64_t lane, Lanes factors) {
  for (int64_t c = 0; c < panel.rows(); ++c) panel.set(c, lane, panel.at(c, lane) * factors);
}

// In both passes a query is a column, unless a panel's name ends in `rows`.
class ForwardPass {
 public:
  ForwardPass(const Call& call, const QueryBlock& block) : call_(call), block_(block) {}

  void begin_head(int64_t b, int64_t kv_head) {
    b_ = b;
    kv_head_ = kv_head;
    k_.reshape(call_.k.shape[2], call_.k.shape[3]);
    v_.reshape(call_.v.shape[2], call_.v.shape[3]);
    is_loaded_.assign(static_cast<size_t>(k_.rows()), 0);
  }
  void end_head(int64_t /*b*/, int64_t /*kv_head*/) {}

  void begin_block() {
    block_.load(call_.q, rows_);
    q_.make_transpose(rows_);
    out_.make_zeros(v_.width(), block_.lanes());
    max_.fill(all_lanes(kMinusInfinity));
    sum_ = {};
    if (!present(call_.sinks)) return;
    // The sink comes first, as a key with a value of zero.
    for (int64_t n = 0; const Query& query : block_.queries()) {
      max_[n / kLanes][n % kLanes] = load_element(call_.sinks, query.h);
      ++n;
    }
    sum_.fill(all_lanes(1));
  }

  void add_tile(Keys keys) {
    load_keys(keys);
    multiply(weights_, k_, keys, q_);
    for (int64_t lane = 0; lane < block_.lanes(); lane += kLanes) softmax_step(lane);
    add_transposed_product(out_, v_, keys, weights_);
  }

  void end_block() {
    for (int64_t lane = 0; lane < block_.lanes(); lane += kLanes) {
      const Lanes sum = sum_[lane / kLanes];
      scale_columns(out_, lane, sum == 0 ? Lanes{} : 1 / sum);
    }
    rows_.make_transpose(out_);
    block_.store(call_.out, rows_);
    if (!present(call_.lse)) return;
    for (int64_t n = 0; const Query& query : block_.queries()) {
      const float lse = max_[n / kLanes][n % kLanes] + std::log(sum_[n / kLanes][n % kLanes]);
      store_element(call_.lse, row_start(call_.lse, query.b, query.h, query.i), lse);
      ++n;
    }
  }

 private:
  // A key is converted when it is first seen, so padding and the keys before a window cost nothing.
  void load_keys(Keys keys) {
    for (const int64_t n : keys) {
      if (std::exchange(is_loaded_[n], 1) != 0) continue;
      load_floats(call_.k, row_start(call_.k, b_, kv_head_, n), call_.k.shape[3], k_[n]);
      load_floats(call_.v, row_start(call_.v, b_, kv_head_, n), call_.v.shape[3], v_[n]);
    }
  }

  // One step of the online softmax, which turns q.k into weights.
  void softmax_step(int64_t lane) {
    const Lanes old_max = max_[lane / kLanes];
    Lanes max = old_max, unused{};
    for (int64_t n = 0; n < weights_.rows(); ++n) {
      const Lanes scores = block_.scores(weights_.at(n, lane), n, lane, unused);
      weights_.set(n, lane, scores);
      max = larger(scores, max);
    }
    const Lanes shift = max == kMinusInfinity ? Lanes{} : max;
    Lanes sum{};
    for (int64_t n = 0; n < weights_.rows(); ++n) {
      const Lanes weight = exp_of(weights_.at(n, lane) - shift);
      sum += weight;
      weights_.set(n, lane, rounded(call_.q.dtype, weight));
    }
    const Lanes shrink = exp_of(old_max - shift);
    if (any_of((max != old_max) & (old_max != kMinusInfinity))) scale_columns(out_, lane, shrink);
    max_[lane / kLanes] = max;
    sum_[lane / kLanes] = sum_[lane / kLanes] * shrink + sum;
  }

  const Call& call_;
  const QueryBlock& block_;
  int64_t b_ = 0, kv_head_ = 0;
  std::vector<uint8_t> is_loaded_;
  Panel k_, v_, rows_, q_, weights_, out_;
  PerLane max_{}, sum_{};
};

class BackwardPass {
 public:
  BackwardPass(const Call& call, const QueryBlock& block, BiasSums& bias_sums)
      : call_(call), block_(block), bias_sums_(bias_sums) {}

  void begin_head(int64_t b, int64_t kv_head) {
    load_head(call_.k, b, kv_head, k_);
    load_head(call_.v, b, kv_head, v_);
    dk_.make_zeros(k_.rows(), k_.width());
    dv_.make_zeros(v_.rows(), v_.width());
  }

  void end_head(int64_t b, int64_t kv_head) {
    store_head(call_.dk, b, kv_head, dk_);
    store_head(call_.dv, b, kv_head, dv_);
  }

  void begin_block() {
    block_.load(call_.q, q_rows_);
    block_.load(call_.d_out, d_out_rows_);
    block_.load(call_.out, rows_);
    for (int64_t n = 0; const Query& query : block_.queries()) begin_query(n++, query);
    q_.make_transpose(q_rows_);
    d_out_.make_transpose(d_out_rows_);
    dq_.make_zeros(q_.rows(), block_.lanes());
  }

  void add_tile(Keys keys) {
    multiply(p_, k_, keys, q_);
    multiply(ds_, v_, keys, d_out_);
    if (present(call_.d_bias)) d_bias_.reshape(p_.rows(), block_.lanes());
    for (int64_t lane = 0; lane < block_.lanes(); lane += kLanes) differentiate(lane);
    if (present(call_.d_bias)) add_to_bias_sums(keys);
    add_transposed_product(dq_, k_, keys, ds_);
    add_product(dk_, keys, ds_, q_rows_);
    add_product(dv_, keys, p_, d_out_rows_);
  }

  void end_block() {
    rows_.make_transpose(dq_);
    block_.store(call_.dq, rows_);
  }

 private:
  void begin_query(int64_t n, const Query& query) {
    const float lse = load_element(call_.lse, row_start(call_.lse, query.b, query.h, query.i));
    Lanes products{};
    for (int64_t c = 0; c < rows_.width(); c += kLanes) products += rows_.at(n, c) * d_out_rows_.at(n, c);
    lse_[n / kLanes][n % kLanes] = lse;
    float delta = sum_of(products);
    if (present(call_.d_lse))
      delta -= load_element(call_.d_lse, row_start(call_.d_lse, query.b, query.h, query.i));
    delta_[n / kLanes][n % kLanes] = delta;
    if (lse != kMinusInfinity && query.reach.lowest <= query.reach.highest) return;
    // Padding may hold anything, and its weights of 0 would not stop a NaN.
    std::ranges::fill(q_rows_.row(n), 0.0F);
    std::ranges::fill(d_out_rows_.row(n), 0.0F);
  }

  // Turns q.k into P, and dP into dS.
  void differentiate(int64_t lane) {
    const Lanes lse = lse_[lane / kLanes], delta = delta_[lane / kLanes];
    const bool wants_d_bias = present(call_.d_bias);
    for (int64_t n = 0; n < p_.rows(); ++n) {
      Lanes slope = all_lanes(call_.scale);
      const Lanes weight = exp_of(block_.scores(p_.at(n, lane), n, lane, slope) - lse);
      const Lanes d_score = weight * (ds_.at(n, lane) - delta);
      const LaneIntegers counts = block_.sees(n, lane) & (lse != kMinusInfinity);
      p_.set(n, lane, rounded(call_.q.dtype, counts ? weight : Lanes{}));
      ds_.set(n, lane, rounded(call_.q.dtype, counts ? d_score * slope : Lanes{}));
      if (wants_d_bias) d_bias_.set(n, lane, counts ? d_score : Lanes{});
    }
  }

  void add_to_bias_sums(Keys keys) {
    for (int64_t lane = 0; const Query& query : block_.queries()) {
      const std::span<float> sums = bias_sums_.row(query.b, query.h, query.i);
      for (int64_t n = 0; n < std::ssize(keys); ++n) sums[keys[n]] += d_bias_[n][lane];
      ++lane;
    }
  }

  const Call& call_;
  const QueryBlock& block_;
  BiasSums& bias_sums_;
  Panel k_, v_, dk_, dv_, rows_, q_rows_, d_out_rows_, q_, d_out_, p_, ds_, dq_, d_bias_;
  PerLane lse_{}, delta_{};
};

}  // namespace

template <class Pass>
void VectorFlash::walk_block(QueryBlock& block, Pass& pass) const {
  const KeyTile range = block.key_range();
  pass.begin_block();
  // Tiles end at fixed keys, so that a row's bits do not depend on the other queries of its block.
  for (int64_t first = range.first, end = 0; first < range.end; first = end) {
    end = std::min(range.end, round_up(first + 1, QueryBlock::kMostKeys));
    const KeyTile tile{first, end};
    if (std::ranges::all_of(block.queries(), [&](const Query& query) { return skips(query, tile); }))
      continue;
    if (const Keys keys = block.find_seen(tile); !keys.empty()) pass.add_tile(keys);
  }
  pass.end_block();
}

template <class Pass, class... Sums>
void VectorFlash::walk(const Call& call, Sums&... sums) const {
  const int64_t length = call.q.shape[2], group = call.q.shape[1] / call.k.shape[1];
  QueryBlock block;
  Pass pass(call, block, sums...);
  std::vector<Query> queries;
  for (int64_t b = 0; b < call.q.shape[0]; ++b) {
    for (int64_t kv_head = 0; kv_head < call.k.shape[1]; ++kv_head) {
      pass.begin_head(b, kv_head);
      // A token's heads lie side by side, so that decoding fills the lanes too.
      for (int64_t first = 0; first < length * group; first += QueryBlock::kMostQueries) {
        queries.clear();
        for (int64_t n = first; n < std::min(length * group, first + QueryBlock::kMostQueries); ++n)
          queries.push_back(place_query(call, b, kv_head * group + n % group, n / group));
        block.open(queries);
        walk_block(block, pass);
      }
      pass.end_head(b, kv_head);
    }
  }
}

void VectorFlash::forward(const Call& call, attncheck_context& /*context*/) const { walk<ForwardPass>(call); }
void VectorFlash::backward(const Call& call, attncheck_context& /*context*/) const {
  BiasSums bias_sums(call.d_bias);
  walk<BackwardPass>(call, bias_sums);
  if (present(call.d_sinks)) backward_sinks(call);
  if (present(call.d_bias)) store_bias_gradient(call, bias_sums);
}

}  // namespace attncheck::kernels
