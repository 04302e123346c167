#include <Eigen/Core>

#include "reference/head_scores.hpp"
#include "tools/worker/peer_rules.hpp"

namespace attncheck {
namespace {

using Floats = Eigen::Array<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Doubles = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Eigen's product is slow to build, so the other two are made of this one.
Doubles times(const Doubles& a, const Doubles& b) { return a.matrix() * b.matrix(); }
Doubles times_transposed(const Doubles& a, const Doubles& b) { return times(a, b.transpose()); }
Doubles transposed_times(const Doubles& a, const Doubles& b) { return times(a.transpose(), b); }

auto head_of(const Tensor<float>& tensor, Index b, Index h) {
  return Eigen::Map<const Floats>(tensor.row(b, h, 0), tensor.rows(), tensor.columns());
}

class EagerHead {
 public:
  EagerHead(const AttentionProblem& problem, Index b, Index h)
      : p_(problem), b_(b), h_(h), kv_head_(h / problem.group()) {}

  void add_to(Results& results) const {
    const Doubles q = head_of(p_.q, b_, h_).cast<double>();
    const Doubles k = head_of(p_.k, b_, kv_head_).cast<double>();
    const Doubles v = head_of(p_.v, b_, kv_head_).cast<double>();
    Doubles scores = rounded(rounded(times_transposed(q, k)) * p_.scale);
    Doubles gain = Doubles::Constant(scores.rows(), scores.cols(), p_.scale);
    if (p_.softcap) {
      const Doubles capped = rounded((scores / *p_.softcap).tanh());
      gain *= 1 - capped.square();
      scores = rounded(capped * *p_.softcap);
    }
    Doubles lse(scores.rows(), 1);
    const Doubles weights = rounded(softmax(rounded(scores + added_to_scores()), lse));
    add(results.out, h_, rounded(times(weights, v)));
    add(results.lse, h_, lse);
    if (!p_.has_gradients()) return;

    const Doubles d_out = head_of(p_.d_out, b_, h_).cast<double>();
    const Doubles dp = rounded(times_transposed(d_out, v));
    Eigen::ArrayXd delta = (weights * dp).rowwise().sum();
    if (!p_.d_lse.empty()) delta -= head_of(p_.d_lse, b_, h_).col(0).cast<double>();
    const Doubles ds = rounded(rounded(weights * (dp.colwise() - delta)) * gain);
    add(results.dq, h_, rounded(times(ds, k)));
    add(results.dk, kv_head_, rounded(transposed_times(ds, q)));
    add(results.dv, kv_head_, rounded(transposed_times(weights, d_out)));
  }

 private:
  Doubles rounded(const Doubles& grid) const {
    Floats values = grid.cast<float>();
    round_in_place(p_.dtype, {values.data(), static_cast<size_t>(values.size())});
    return values.cast<double>();
  }

  // What the reference's scores have beyond the capped dots: -inf where a key is hidden.
  Doubles added_to_scores() const {
    const Scores exact = scores_of_head(p_, b_, h_);
    const auto grid = [](const Tensor<double>& part) {
      return Doubles::Map(part.row(0, 0, 0), part.rows(), part.columns());
    };
    Doubles added = grid(exact.whole) - p_.softcap.value_or(1) * grid(p_.softcap ? exact.tanh : exact.dot);
    added.bottomRows(added.rows() - p_.q_len(b_)).setConstant(-kInfinity);
    return added;
  }

  Doubles softmax(Doubles scores, Doubles& lse) const {
    const double sink = p_.sinks.empty() ? -kInfinity : p_.sinks[h_];
    for (Index i = 0; i < scores.rows(); ++i) {
      const double max = lse(i, 0) = std::max(scores.row(i).maxCoeff(), sink);
      if (max == -kInfinity) {
        scores.row(i).setZero();
        continue;
      }
      scores.row(i) = (scores.row(i) - max).max(-200.0).exp();
      const double sum = scores.row(i).sum() + std::exp(sink - max);
      lse(i, 0) += std::log(sum);
      scores.row(i) /= sum;
    }
    return scores;
  }

  void add(Tensor<float>& tensor, Index h, const Doubles& values) const {
    Eigen::Map<Floats>(tensor.row(b_, h, 0), tensor.rows(), tensor.columns()) += values.cast<float>();
  }

  const AttentionProblem& p_;
  Index b_, h_, kv_head_;
};

}  // namespace

Results eager_attention(const AttentionProblem& p) {
  using Result = Tensor<float>;
  Results results{Result(p.out_shape()), Result(p.lse_shape()), Result(p.q.shape()), Result(p.k.shape()),
                  Result(p.v.shape())};
  for (Index b = 0; b < p.q.batch(); ++b) {
    for (Index h = 0; h < p.q.heads(); ++h) EagerHead(p, b, h).add_to(results);
  }
  round_in_place(p.dtype, results.dk.values());
  round_in_place(p.dtype, results.dv.values());
  return results;
}

}  // namespace attncheck
