// Walks a problem in blocks of query rows, so that memory is linear in the sequence length.
#include "reference/attention.hpp"

#include <exception>
#include <numeric>

#include "reference/bad_input.hpp"
#include "reference/bounds.hpp"
#include "reference/float_mode.hpp"

namespace attncheck {
namespace {

constexpr size_t kBlockRows = 64;

struct GridPair {
  Grid exact, error;
};

Expected allocate(const Shape& shape) { return {Tensor<double>(shape), Tensor<double>(shape)}; }

void store(Expected& to, Index b, Index h, Index first_row, const Grid& exact, const Grid& bound) {
  std::copy_n(exact.data(), exact.size(), to.exact.row(b, h, first_row));
  std::copy_n(bound.data(), bound.size(), to.bound.row(b, h, first_row));
}

// dK or dV of one KV head, added up over the blocks of each query head and then over the heads.
class KeyGradient {
 public:
  KeyGradient(const Roundings& roundings, const Grid& like, double floor)
      : type_(roundings.type),
        floor_(floor),
        total_{Grid::Zero(like.rows(), like.cols()), Grid::Zero(like.rows(), like.cols())},
        head_(total_) {}

  void add_block(const KeyRange& keys, const Grid& exact, const Grid& error) {
    // A row with no bound may hold NaN, which a zero weight carries to every key.
    if (!error.allFinite()) head_.error.setConstant(kInfinity);
    head_.exact.middleRows(keys.first, keys.size()) += exact;
    head_.error.middleRows(keys.first, keys.size()) += error;
  }

  // Kernels that repeat K and V for each query head round each head's gradient.
  void end_head(bool grouped) {
    head_.error += floor_;
    total_.exact += head_.exact;
    total_.error += grouped ? with_final_rounding(type_, head_.exact, head_.error) : head_.error;
    head_.exact.setZero();
    head_.error.setZero();
  }

  void finish(Expected& to, Index b, Index kv_head) const {
    store(to, b, kv_head, 0, total_.exact, with_final_rounding(type_, total_.exact, total_.error));
  }

 private:
  DType type_;
  double floor_;
  GridPair total_, head_;
};

class Walk {
 public:
  Walk(const AttentionProblem& problem, const Model& model)
      : problem_(problem), model_(model), roundings_(problem, model.precision), rows_(problem.sampled_rows) {
    if (rows_.empty()) {
      rows_.resize(static_cast<size_t>(problem.q.rows()));
      std::iota(rows_.begin(), rows_.end(), Index{0});
    }
    const auto per_query = [&](Index columns) {
      return allocate({problem.q.batch(), problem.q.heads(), std::ssize(rows_), columns});
    };
    expected_.out = per_query(problem.v.columns());
    expected_.lse = per_query(1);
    if (!problem.has_gradients()) return;
    expected_.dq = per_query(problem.q.columns());
    expected_.dk = allocate(problem.k.shape());
    expected_.dv = allocate(problem.v.shape());
  }

  void visit_kv_head(Index b, Index kv_head) {
    const KvHead head(problem_, b, kv_head);
    const KvMagnitudes magnitudes(head);
    const Index group = problem_.group();
    const auto queries = static_cast<double>(group * std::ssize(rows_));
    std::optional<KeyGradient> dk, dv;
    if (problem_.has_gradients()) {
      const double floor =
          roundings_.product_floor(queries, roundings_.prescaled + roundings_.by_rank * roundings_.mesh);
      dk.emplace(roundings_, head.k, floor * std::max(1.0, roundings_.scale));
      dv.emplace(roundings_, head.v, floor);
    }

    for (Index h = kv_head * group; h < (kv_head + 1) * group; ++h) {
      for (size_t first = 0; first < rows_.size(); first += kBlockRows) {
        const RowBlock block{b, h,
                             std::span(rows_).subspan(first, std::min(kBlockRows, rows_.size() - first))};
        const auto at = static_cast<Index>(first);
        const Forward forward = attend(problem_, model_.empty_rows, head, block);
        ForwardBounds bounds = bound_forward(problem_, roundings_, magnitudes, block, forward);
        store(expected_.out, b, h, at, forward.out, bounds.out);
        store(expected_.lse, b, h, at, forward.lse, bounds.lse);
        if (!dk || !dv) continue;

        narrow_to_returned_lse(block, forward, bounds);
        const Backward backward = differentiate(problem_, head, block, forward);
        const BackwardBounds errors =
            bound_backward(roundings_, head, magnitudes, forward, backward, bounds, queries);
        store(expected_.dq, b, h, at, backward.dq, errors.dq);
        dk->add_block(forward.keys, backward.dk, errors.dk);
        dv->add_block(forward.keys, backward.dv, errors.dv);
      }
      if (!dk || !dv) continue;
      dk->end_head(group > 1);
      dv->end_head(group > 1);
    }
    if (!dk || !dv) return;
    dk->finish(expected_.dk, b, kv_head);
    dv->finish(expected_.dv, b, kv_head);
  }

  PerOutput<Expected> take() { return std::move(expected_); }

 private:
  void narrow_to_returned_lse(const RowBlock& block, const Forward& forward, ForwardBounds& bounds) const {
    for (Index r = 0; r < forward.lse.size() && !model_.returned_lse.empty(); ++r) {
      const double seen = std::abs(model_.returned_lse(block.b, block.h, block.rows[r], 0) - forward.lse[r]);
      if (seen < bounds.lse_rounding[r]) bounds.lse(r, 0) -= bounds.lse_rounding[r] - seen;
    }
  }

  const AttentionProblem& problem_;
  const Model& model_;
  const Roundings roundings_;
  std::vector<Index> rows_;
  PerOutput<Expected> expected_;
};

}  // namespace

PerOutput<Expected> expect_attention(const AttentionProblem& problem, const Model& model,
                                     [[maybe_unused]] int threads) {
  validate(problem);
  if (!model.returned_lse.empty() && model.returned_lse.shape() != problem.lse_shape())
    throw BadInput("lse must be [B, H, Sq]");
  Walk walk(problem, model);
  const Index kv_heads = problem.k.heads();
  const Index tasks = problem.k.batch() * kv_heads;
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)
  for (Index task = 0; task < tasks; ++task) {
    try {
      const DefaultFloatMode mode;
      walk.visit_kv_head(task / kv_heads, task % kv_heads);
    } catch (...) {  // an exception must not leave an OpenMP loop
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  return walk.take();
}

}  // namespace attncheck
