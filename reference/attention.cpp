// Walks a problem in blocks of query rows, so that memory is linear in the sequence length.
#include "reference/attention.hpp"

#include <deque>
#include <numeric>
#include <utility>

#include "reference/bad_input.hpp"
#include "reference/blocking.hpp"
#include "reference/bounds.hpp"
#include "reference/by_head.hpp"
#include "reference/exact.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Where the weights have only a ceiling, a bound says no more than that nothing overflows.
void keep_only_finiteness(double* bounds, Index count) {
  for (double& bound : std::span(bounds, static_cast<size_t>(count))) bound = std::max(bound, kAnyFinite);
}

// Each head of a group has blocks of its own.
Summands terms_of_group(std::span<const Index> rows, Index group) {
  const Summands of_head = terms_at(rows);
  const auto heads = static_cast<double>(group);
  return {heads * of_head.count, heads * of_head.blocks};
}

// dK or dV of one KV head, added up over the blocks of each query head and then over the heads.
class KeyGradient {
 public:
  // If `whole` is empty, each KV head takes the place of the one before it.
  KeyGradient(Expected& whole, const Tensor<float>& input, DType type, bool grouped)
      : whole_(whole), keys_(input.rows()), columns_(input.columns()), type_(type), grouped_(grouped) {}

  void start_kv_head(Index b, Index kv_head) {
    const bool is_kept = !whole_.exact.empty();
    Expected& sums = is_kept ? whole_ : cleared(of_kv_head_);
    total_exact = sums.exact.row(b, kv_head, 0);
    total_error = sums.bound.empty() ? nullptr : sums.bound.row(b, kv_head, 0);
  }

  void start_head() {
    const bool is_apart = grouped_ && total_error != nullptr;
    exact = is_apart ? cleared(of_head_).exact.row(0, 0, 0) : total_exact;
    error = is_apart ? of_head_.bound.row(0, 0, 0) : total_error;
  }

  // Kernels that repeat K and V for each query head round each head's gradient, and then their sum.
  void end_head(const Column& key_floors, double floor, bool last) const {
    in_stretches(keys_, columns_, [&](Index first, Index end) {
      for (Index n = first; n < end; ++n) end_key(n * columns_, key_floors[n] + floor, last);
    });
  }

  double *exact = nullptr, *error = nullptr;              // of the current query head
  double *total_exact = nullptr, *total_error = nullptr;  // of the KV head

 private:
  Expected& cleared(Expected& sums) const {
    for (Tensor<double>* tensor : {&sums.exact, &sums.bound}) {
      if (tensor->empty()) *tensor = {{1, 1, keys_, columns_}, Unset{}};
      parallel_parts(tensor->values(), [](std::span<double> part) { std::ranges::fill(part, 0.0); });
    }
    return sums;
  }

  void end_key(Index first, double floor, bool last) const {
    const DType type = type_;
    const Index count = columns_;
    const auto round = [=](const double* values, double* errors, double added) {
#pragma omp simd
      for (Index c = 0; c < count; ++c) errors[c] = with_final_rounding(type, values[c], errors[c] + added);
    };
    round(exact + first, error + first, floor);
    if (!grouped_) return;
    Column::Map(total_exact + first, count) += Column::Map(exact + first, count);
    Column::Map(total_error + first, count) += Column::Map(error + first, count);
    if (last) round(total_exact + first, total_error + first, 0);
  }

  Expected& whole_;
  Index keys_, columns_;
  DType type_;
  bool grouped_;
  Expected of_kv_head_, of_head_;
};

// A gradient that adds up those of some scores.
class ScoreSum {
 public:
  // `relative` is the error of the sum, over that of its terms' magnitudes.
  ScoreSum(DType type, double relative, double floor) : type_(type), relative_(relative), floor_(floor) {}

  void add(double& sum_error, double term, double error) const {
    const bool bounded = has_bound(sum_error) && has_bound(error);
    sum_error =
        bounded ? sum_error + error + relative_ * (std::abs(term) + error) : std::max(sum_error, error);
  }

  void finish(Expected& sums) const {
    for (size_t n = 0; n < sums.bound.values().size(); ++n) {
      double& bound = sums.bound.values()[n];
      if (has_bound(bound)) bound = with_final_rounding(type_, sums.exact.values()[n], bound + floor_);
    }
  }

 private:
  DType type_;
  double relative_, floor_;
};

ScoreSum sum_of_scores(const Roundings& r, DType type, Summands terms) {
  // Each term may be stored in the sum's type first.
  const double stored = terms.count > 1 ? 1 : 0;
  return {type, r.product(SumOf::kGradient, terms) + stored * unit_roundoff(type),
          r.product_floor(SumOf::kGradient, terms) + stored * terms.count * underflow_error(type)};
}

Blocking blocking_of(const AttentionProblem& p, const Precision& precision) {
  return {.kv_heads = p.k.batch() * p.k.heads(),
          .group = p.group(),
          .queries = p.sampled_rows.empty() ? p.q.rows() : std::ssize(p.sampled_rows),
          .keys = p.k.rows(),
          .channels = p.k.columns() + p.v.columns(),
          .joins_heads = can_join_heads(p, precision),
          .may_be_sparse = p.window_left || !p.q_segments.empty() || !p.mask.empty(),
          .gradients = p.has_gradients(),
          .softcap = p.softcap.has_value()};
}

// What all threads share.
struct Job {
  Job(const AttentionProblem& whole, const Model& kernel, bool with_bounds, const TakeKeyGradients& taker)
      : problem(whole),
        model(kernel),
        roundings(whole, kernel.precision),
        bounded(with_bounds),
        take(taker),
        blocking(blocking_of(whole, kernel.precision)),
        block_queries(blocking.block_queries()),
        rows(whole.sampled_rows) {
    if (rows.empty()) {
      rows.resize(static_cast<size_t>(problem.q.rows()));
      std::iota(rows.begin(), rows.end(), Index{0});
    }
    const auto allocate = [&](const Shape& shape) {
      return Expected{Tensor<double>(shape), bounded ? Tensor<double>(shape) : Tensor<double>()};
    };
    const auto per_query = [&](Index columns) {
      const Shape shape{problem.q.batch(), problem.q.heads(), std::ssize(rows), columns};
      return Expected{{shape, Unset{}}, {bounded ? shape : Shape{}, Unset{}}};
    };
    expected.out = per_query(problem.v.columns());
    expected.lse = per_query(1);
    if (!problem.has_gradients()) return;
    expected.dq = per_query(problem.q.columns());
    if (!take) {
      expected.dk = allocate(problem.k.shape());
      expected.dv = allocate(problem.v.shape());
    }
    if (problem.wants_dbias && !problem.bias.empty())
      expected.dbias =
          allocate({problem.bias.batch(), problem.bias.heads(), std::ssize(rows), problem.k.rows()});
    // For each batch row, until the walk ends, so that threads share no sum.
    if (problem.wants_dsinks && !problem.sinks.empty())
      expected.dsinks = allocate({problem.q.batch(), 1, 1, problem.q.heads()});
  }

  // How many heads of the whole batch add to one element of dbias.
  Index bias_sharers() const {
    return expected.dbias.exact.empty()
               ? 1
               : problem.q.batch() * problem.q.heads() / (problem.bias.batch() * problem.bias.heads());
  }

  ScoreSum bias_sum() const {
    const auto sharers = static_cast<double>(bias_sharers());
    return sum_of_scores(roundings, problem.bias_dtype, {sharers, sharers});
  }

  ScoreSum sink_sum() const {
    return sum_of_scores(roundings, DType::kFp32, terms_of_group(rows, problem.q.batch()));
  }

  void add_up_batch_rows_of_dsinks() {
    const Expected by_row = std::exchange(expected.dsinks, {});
    const Shape shape{1, 1, 1, problem.q.heads()};
    Expected& sums =
        expected.dsinks = {Tensor<double>(shape), bounded ? Tensor<double>(shape) : Tensor<double>()};
    for (Index b = 0; b < problem.q.batch(); ++b) {
      for (Index h = 0; h < problem.q.heads(); ++h) {
        sums.exact(0, 0, 0, h) += by_row.exact(b, 0, 0, h);
        // The terms have paid for the whole sum.
        if (bounded) ScoreSum(DType::kFp32, 0, 0).add(sums.bound(0, 0, 0, h), 0, by_row.bound(b, 0, 0, h));
      }
    }
    sink_sum().finish(sums);
  }

  const AttentionProblem& problem;
  const Model& model;
  const Roundings roundings;
  const bool bounded;
  const TakeKeyGradients& take;
  const Blocking blocking;
  const Index block_queries;
  std::vector<Index> rows;
  PerOutput<Expected> expected;
};

// One thread's walk, with the memory that it reuses.
class Walk {
 public:
  explicit Walk(Job& job)
      : job_(job),
        problem_(job.problem),
        expected_(job.expected),
        queries_(terms_of_group(job.rows, problem_.group())),
        sink_sum_(job.sink_sum()),
        bias_sum_(job.bias_sum()),
        block_(problem_, job.model, head_),
        dk_(expected_.dk, problem_.k, problem_.dtype, problem_.group() > 1),
        dv_(expected_.dv, problem_.v, problem_.dtype, problem_.group() > 1) {}

  // Of each query head in the group, block `part` and every `parts`-th after it.
  void visit_kv_head(Index b, Index kv_head, Index part, Index parts) {
    head_.load(problem_, b, kv_head, job_.model.precision);
    const Index end = (kv_head + 1) * problem_.group();
    const Index rows = std::ssize(job_.rows);
    if (job_.roundings.precision.partials) count_queries_with_gradients(b, kv_head);
    if (problem_.has_gradients()) {
      key_errors_.unresolved.setConstant(problem_.k.rows() + 1, false);
      dk_.start_kv_head(b, kv_head);
      dv_.start_kv_head(b, kv_head);
    }
    const bool joins_heads = job_.blocking.joins_heads;
    for (Index h = kv_head * problem_.group(); h < end; h += joins_heads ? problem_.group() : 1) {
      if (problem_.has_gradients()) start_key_gradients();
      for (Index first = part * job_.block_queries; first < rows; first += parts * job_.block_queries) {
        const auto queries = std::span(job_.rows).subspan(first, std::min(job_.block_queries, rows - first));
        joins_heads ? block_.select_group(b, kv_head, queries) : block_.select(b, h, queries);
        forward_pass(first);
        if (problem_.has_gradients()) backward_pass(first);
        if (block_.null_score && !expected_.dsinks.exact.empty()) add_to_dsinks();
        if (!expected_.dbias.exact.empty()) add_to_dbias(first);
      }
      if (problem_.has_gradients() && job_.bounded) end_key_gradients(h == end - 1);
    }
    if (problem_.has_gradients() && job_.take)
      job_.take(b, kv_head, {dk_.total_exact, dk_.total_error}, {dv_.total_exact, dv_.total_error});
  }

 private:
  // Adding zeros to a rounded sum leaves it as it is.
  void count_queries_with_gradients(Index b, Index kv_head) {
    queries_ = {0, 0};
    for (Index h = kv_head * problem_.group(); h < (kv_head + 1) * problem_.group(); ++h) {
      const Summands of_head = terms_among(job_.rows, [&](Index i) {
        return (Eigen::ArrayXf::Map(problem_.d_out.row(b, h, i), problem_.d_out.columns()) != 0).any() ||
               (!problem_.d_lse.empty() && problem_.d_lse(b, h, i, 0) != 0);
      });
      queries_ = {queries_.count + of_head.count, queries_.blocks + of_head.blocks};
    }
  }

  // Where row r of the block goes, if its first query is judged row `first`.
  double* place(Tensor<double>& to, Index first, Index r) const {
    const Index queries = block_.row_count() / (block_.heads.back() - block_.h + 1);
    return to.row(block_.b, block_.heads[r], first + r - (block_.heads[r] - block_.h) * queries);
  }

  void store(Tensor<double>& to, Index first, const Grid& from) const {
    for (Index r = 0; r < from.rows(); ++r) std::copy_n(from[r], from.columns(), place(to, first, r));
  }

  void store(Tensor<double>& to, Index first, const Column& from) const {
    for (Index r = 0; r < from.size(); ++r) *place(to, first, r) = from[r];
  }

  void forward_pass(Index first) {
    attend(block_, job_.model.empty_rows, forward_);
    store(expected_.out.exact, first, forward_.out);
    store(expected_.lse.exact, first, forward_.lse);
    if (!job_.bounded) return;
    bound_forward(block_, job_.roundings, forward_, forward_bounds_);
    store(expected_.out.bound, first, forward_bounds_.out);
    store(expected_.lse.bound, first, forward_bounds_.lse);
    for (Index r = 0; r < block_.row_count(); ++r) {
      if (forward_bounds_.weight_ceiling[r] == 0) continue;
      keep_only_finiteness(place(expected_.out.bound, first, r), problem_.v.columns());
      keep_only_finiteness(place(expected_.lse.bound, first, r), 1);
    }
  }

  void backward_pass(Index first) {
    differentiate(block_, forward_, backward_, {dk_.exact, dv_.exact});
    store(expected_.dq.exact, first, backward_.dq);
    if (!job_.bounded) return;
    narrow_to_returned_lse();
    bound_backward(block_, job_.roundings, queries_, forward_, backward_, forward_bounds_, backward_bounds_,
                   key_errors_);
    store(expected_.dq.bound, first, backward_bounds_.dq);
    for (Index r = 0; r < block_.row_count(); ++r) {
      if (forward_bounds_.weight_ceiling[r] > 0 && has_gradient(block_, backward_, r))
        keep_only_finiteness(place(expected_.dq.bound, first, r), problem_.q.columns());
    }
  }

  void add_to_dsinks() {
    const Index sink = block_.key_count() - 1;
    for (Index r = 0; r < block_.row_count(); ++r) {
      const double term = backward_.d_scores[r][sink];
      expected_.dsinks.exact(block_.b, 0, 0, block_.h) += term;
      if (job_.bounded)
        sink_sum_.add(expected_.dsinks.bound(block_.b, 0, 0, block_.h), term,
                      backward_bounds_.d_scores[r][sink]);
    }
  }

  void add_to_dbias(Index first) {
    for (Index r = 0; r < block_.row_count(); ++r) {
      const double* const terms = backward_.d_scores[r];
      double* const exact = expected_.dbias.exact.row(block_.b, block_.h, first + r);
      block_.for_each_key([=](Index n, Index key) { exact[key] += terms[n]; });
      if (!job_.bounded) continue;
      const double* const errors = backward_bounds_.d_scores[r];
      double* const bounds = expected_.dbias.bound.row(block_.b, block_.h, first + r);
      // A zero weight does not stop NaN, even at a key outside the block.
      if (backward_bounds_.dq_floor[r] == kInfinity) std::fill_n(bounds, problem_.k.rows(), kInfinity);
      block_.for_each_key([=, this](Index n, Index key) { bias_sum_.add(bounds[key], terms[n], errors[n]); });
    }
  }

  void narrow_to_returned_lse() {
    const Tensor<double>& returned = job_.model.returned_lse;
    for (Index r = 0; r < block_.row_count() && !returned.empty() && problem_.sink_in_lse; ++r) {
      const double seen = std::abs(returned(block_.b, block_.h, block_.rows[r], 0) - forward_.lse[r]);
      const double allowed = forward_bounds_.lse_rounding[r];
      if (seen < allowed) forward_bounds_.lse[r] -= allowed - seen;
    }
  }

  void start_key_gradients() {
    dk_.start_head();
    dv_.start_head();
    key_errors_.sums = {dk_.error, dv_.error};
    key_errors_.dk_floor.setZero(problem_.k.rows() + 1);
    key_errors_.dv_floor.setZero(problem_.k.rows() + 1);
    key_errors_.dk_may_be_nan = key_errors_.dv_may_be_nan = false;
  }

  void end_key_gradients(bool last) const {
    const Roundings& r = job_.roundings;
    const double floor = r.product_floor(SumOf::kGradient, queries_, r.prescaled + r.by_rank * r.mesh);
    const double lost_d_out = r.d_out_scaled * r.underflow * queries_.count;
    dk_.end_head(key_errors_.dk_floor, key_errors_.dk_may_be_nan ? kInfinity : floor * std::max(1.0, r.scale),
                 last);
    dv_.end_head(key_errors_.dv_floor, key_errors_.dv_may_be_nan ? kInfinity : floor + lost_d_out, last);
    for (Index n = 0; n < problem_.k.rows() && last; ++n) {
      if (!key_errors_.unresolved[n]) continue;
      keep_only_finiteness(dk_.total_error + n * problem_.k.columns(), problem_.k.columns());
      keep_only_finiteness(dv_.total_error + n * problem_.v.columns(), problem_.v.columns());
    }
  }

  const Job& job_;
  const AttentionProblem& problem_;
  PerOutput<Expected>& expected_;
  Summands queries_;
  const ScoreSum sink_sum_, bias_sum_;
  KvHead head_;
  Block block_;
  Forward forward_;
  Backward backward_;
  ForwardBounds forward_bounds_;
  BackwardBounds backward_bounds_;
  KeyGradient dk_, dv_;
  KeyErrors key_errors_{};
};

void clear_rows_past_q_lens(Job& job) {
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    Expected& expected = *each_output(job.expected)[output];
    if (!has_query_rows(output) || output == kDbiasIndex) continue;  // dO of 0 leaves that at 0
    for (Tensor<double>* tensor : {&expected.exact, &expected.bound}) {
      for_each_row(tensor->shape(), [&](Index b, Index h, Index r) {
        if (job.rows[r] >= job.problem.q_len(b)) std::fill_n(tensor->row(b, h, r), tensor->columns(), 0.0);
      });
    }
  }
}

PerOutput<Expected> walk(const AttentionProblem& problem, const Model& model, bool with_bounds, int threads,
                         const TakeKeyGradients& take = {}) {
  const ThreadAllowance allowance(threads);
  validate(problem);
  if (!model.returned_lse.empty() && model.returned_lse.shape() != problem.lse_shape())
    throw BadInput("lse must be [B, H, Sq]");
  Job job(problem, model, with_bounds, take);
  // A single walk has the threads to itself, and fixes the order of dbias's sums.
  const int walkers = job.blocking.shares_blocks() || job.bias_sharers() > 1 ? 1 : std::max(1, threads);
  std::deque<Walk> walks;
  for (int thread = 0; thread < walkers; ++thread) walks.emplace_back(job);
  const Index kv_heads = problem.k.heads(), parts = job.blocking.parts(walkers);
  run_tasks(job.blocking.kv_heads * parts, walkers, [&](Index task, int thread) {
    walks[thread].visit_kv_head(task / parts / kv_heads, task / parts % kv_heads, task % parts, parts);
  });
  walks.clear();
  job.bias_sum().finish(job.expected.dbias);
  if (!job.expected.dsinks.exact.empty()) job.add_up_batch_rows_of_dsinks();
  if (!problem.sinks.empty() && !problem.sink_in_lse) {
    AttentionProblem keys_alone = problem;
    keys_alone.sinks.clear();
    keys_alone.d_out = {};
    job.expected.lse = walk(keys_alone, {model.precision, model.empty_rows}, with_bounds, threads).lse;
  }
  if (!problem.q_lens.empty()) clear_rows_past_q_lens(job);
  return std::move(job.expected);
}

}  // namespace

PerOutput<Expected> expect_attention(const AttentionProblem& problem, const Model& model, int threads) {
  return walk(problem, model, true, threads);
}

PerOutput<Expected> expect_attention_by_head(const AttentionProblem& problem, const Model& model, int threads,
                                             const TakeKeyGradients& take) {
  return walk(problem, model, true, threads, take);
}

PerOutput<Tensor<double>> exact_attention(const AttentionProblem& problem, EmptyRows empty_rows,
                                          int threads) {
  PerOutput<Expected> all = walk(problem, {.precision = {}, .empty_rows = empty_rows}, false, threads);
  PerOutput<Tensor<double>> exact;
  for (size_t output = 0; output < kOutputs.size(); ++output)
    *each_output(exact)[output] = std::move(each_output(all)[output]->exact);
  return exact;
}

}  // namespace attncheck
