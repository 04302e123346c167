#include <Eigen/Core>

#include "reference/masks.hpp"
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
    const Doubles weights = rounded(softmax(rounded(masked(scores)), lse));
    add(results.out, h_, rounded(times(weights, v)));
    add(results.lse, h_, lse);
    if (!p_.has_gradients()) return;

    const Doubles d_out = head_of(p_.d_out, b_, h_).cast<double>();
    const Doubles dp = rounded(times_transposed(d_out, v));
    const Eigen::ArrayXd delta = (weights * dp).rowwise().sum();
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

  Doubles masked(Doubles scores) const {
    std::vector<uint8_t> visible(static_cast<size_t>(scores.cols()));
    const double slope = p_.alibi_slopes.empty() ? 0 : p_.alibi_slopes[h_];
    for (Index i = 0; i < scores.rows(); ++i) {
      visible_keys(p_, b_, h_, i, visible);
      for (Index n = 0; n < scores.cols(); ++n) {
        const double added = (p_.bias.empty() ? 0 : p_.bias(b_, h_, i, n)) -
                             slope * static_cast<double>(std::abs(query_position(p_, b_, i) - n));
        scores(i, n) = visible[n] != 0 ? scores(i, n) + added : -kInfinity;
      }
    }
    return scores;
  }

  static Doubles softmax(Doubles scores, Doubles& lse) {
    for (Index i = 0; i < scores.rows(); ++i) {
      const double max = lse(i, 0) = scores.row(i).maxCoeff();
      if (max == -kInfinity) {
        scores.row(i).setZero();
        continue;
      }
      scores.row(i) = (scores.row(i) - max).max(-200.0).exp();
      lse(i, 0) += std::log(scores.row(i).sum());
      scores.row(i) /= scores.row(i).sum();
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
