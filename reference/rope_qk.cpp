#include "reference/rope_qk.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <Eigen/Core>
#include <cmath>

#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

// The rounding steps of an angle that a kernel forms itself. docs/rope.md derives the bound from these.
// The position's conversion and its product with the frequency; then 1 / 2 pi, and the product with that.
constexpr double kAngleSteps = 3;
// 2c / R, the logarithm of theta, their product and a change of base: each is relative to the exponent.
constexpr double kExponentSteps = 4;
// A frequency that is the one before times a ratio meets the ratio's error and the product's.
constexpr double kRatioSteps = 2;
// Absolute. The GPU's fast sine and cosine need 4 steps.
constexpr double kSineError = 8 * kStep;

// One head: a row for each token, and a column for each pair.
template <class T>
using ByPair = Eigen::Array<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Pairs = ByPair<double>;
using Steps = Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>;

Eigen::Map<const Pairs> pairs_of(const Tensor<double>& table, Index b) {
  return {table.row(b, 0, 0), table.rows(), table.columns()};
}

Pairs rounding_errors(DType type, const Pairs& magnitude) {
  return magnitude.unaryExpr([type](double value) { return rounding_error(type, value); });
}

// That of a float32 operation whose result may then be rounded to the tensors' type.
Pairs with_roundings(DType type, const Pairs& exact, const Pairs& error) {
  const Pairs magnitude = exact.abs() + error;
  return error + kStep * magnitude + rounding_errors(type, magnitude * (1 + kStep));
}

struct Factors {
  Pairs value, error;
};

// The kernel may cast its cosines and sines to the tensors' type.
Factors factors_of(const RopeQkProblem& p, const Pairs& value, const Pairs& error) {
  if (!p.theta && p.table_dtype == p.dtype) return {value, error};
  return {value, error + rounding_errors(p.dtype, value.abs() + error)};
}

// A subnormal x may be flushed.
Pairs product_error(DType type, const Pairs& x, const Factors& factor) {
  return with_roundings(type, x * factor.value, x.abs() * factor.error + kFlushLimit * factor.value.abs());
}

Expected expect_turned(const RopeQkProblem& p, const Tensor<float>& x, const Turns& turns, double direction) {
  Expected expected{Tensor<double>(x.shape()), Tensor<double>(x.shape())};
  std::ranges::copy(x.values(), expected.exact.values().begin());
  const Steps steps(x.columns(), p.channel(1, 0));
  for (Index b = 0; b < x.batch(); ++b) {
    const Factors cos = factors_of(p, pairs_of(turns.cos, b), pairs_of(turns.cos_error, b));
    const Factors sin = factors_of(p, direction * pairs_of(turns.sin, b), pairs_of(turns.sin_error, b));
    in_stretches(x.heads(), x.rows() * x.columns(), [&](Index first_head, Index end) {
      for (Index h = first_head; h < end; ++h) {
        const auto side_of = [&](Tensor<double>& tensor, Index side) {
          return Eigen::Map<Pairs, 0, Steps>(&tensor(b, h, 0, p.channel(0, side)), x.rows(), p.pairs(),
                                             steps);
        };
        const auto set = [&](Index side, const Pairs& own, const Pairs& partner) {
          const Pairs exact = own * cos.value + partner * sin.value;
          side_of(expected.exact, side) = exact;
          side_of(expected.bound, side) = with_roundings(
              p.dtype, exact, product_error(p.dtype, own, cos) + product_error(p.dtype, partner, sin));
        };
        const Pairs first = side_of(expected.exact, 0), second = side_of(expected.exact, 1);
        set(0, first, -second);
        set(1, second, first);
      }
    });
  }
  return expected;
}

Turns blank_turns(const Shape& shape) {
  return {Tensor<double>(shape), Tensor<double>(shape), Tensor<double>(shape), Tensor<double>(shape)};
}

const float* row_for(const RopeQkProblem& p, const Tensor<float>& table, Index b, Index t) {
  return table.row(b, 0, p.position(b, t));
}

void require_like(const char* name, const Shape& shape, const Shape& wanted, const Dims& dims = kLikeQ) {
  if (shape == wanted) return;
  throw BadInput(fmt::format("{}{} has the shape [{}], but must have [{}]",
                             dims == kLikeQ ? "as [B, H, T, D], " : "", name,
                             fmt::join(shown(dims, shape), ", "), fmt::join(shown(dims, wanted), ", ")));
}

void validate_tables(const RopeQkProblem& p) {
  const Index batch = p.q.batch(), tokens = p.q.rows();
  const Shape wanted = p.positions.empty() ? Shape{p.cos.batch() == 1 ? 1 : batch, 1, tokens, p.pairs()}
                                           : Shape{1, 1, p.cos.rows(), p.pairs()};
  const Dims dims{p.positions.empty() ? Dim::kBatch : Dim::kNone, Dim::kNone, Dim::kQueries, Dim::kPairs};
  require_like("cos", p.cos.shape(), wanted, dims);
  require_like("sin", p.sin.shape(), wanted, dims);
  for_each_row({batch, 1, tokens, 1}, [&](Index b, Index /*h*/, Index t) {
    if (p.position(b, t) >= 0 && p.position(b, t) < p.cos.rows()) return;
    throw BadInput(fmt::format("positions[{}, {}] is {}, but the tables have {} rows", b, t, p.position(b, t),
                               p.cos.rows()));
  });
}

}  // namespace

void validate(const RopeQkProblem& p) {
  if (p.q.empty()) throw BadInput("q must not be empty");
  if (p.rotary_dim < 2 || p.rotary_dim > p.q.columns() || p.rotary_dim % 2 != 0) {
    throw BadInput(fmt::format("rotary_dim is {}, but must be even, and from 2 to the head dim, {}",
                               p.rotary_dim, p.q.columns()));
  }
  if (!p.k.empty()) require_like("k", p.k.shape(), {p.q.batch(), p.k.heads(), p.q.rows(), p.q.columns()});
  if (!p.dq_out.empty()) require_like("dq_out", p.dq_out.shape(), p.q.shape());
  if (!p.dk_out.empty()) require_like("dk_out", p.dk_out.shape(), p.k.shape());
  if (!p.positions.empty()) {
    require_like("positions", p.positions.shape(), {p.q.batch(), 1, 1, p.q.rows()},
                 {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kQueries});
  }
  if (!p.theta) return validate_tables(p);
  if (!(*p.theta > 0 && std::isfinite(*p.theta))) throw BadInput("theta must be finite and above 0");
}

double frequency(double theta, Index pair, Index rotary_dim) {
  return std::pow(theta, -2 * static_cast<double>(pair) / static_cast<double>(rotary_dim));
}

std::vector<double> float32_angle_errors(double theta, Index rotary_dim) {
  std::vector errors{kAngleSteps * kStep};  // every way gives the first frequency as exactly 1
  for (Index pair = 1; pair < rotary_dim / 2; ++pair) {
    const double exponent = std::abs(std::log(frequency(theta, pair, rotary_dim)));
    errors.push_back((kAngleSteps + kExponentSteps * exponent) * kStep +
                     std::max(kExpError, kRatioSteps * static_cast<double>(pair) * kStep));
  }
  return errors;
}

Turns turns_by(const Tensor<double>& angles, std::span<const double> relative_errors) {
  using OneToken = Eigen::Array<double, 1, Eigen::Dynamic>;
  Turns turns = blank_turns(angles.shape());
  const Index tokens = angles.batch() * angles.rows();
  const auto all_of = [&](Tensor<double>& table) {
    return Eigen::Map<Pairs>(table.values().data(), tokens, angles.columns());
  };
  const Eigen::Map<const Pairs> angle(angles.values().data(), tokens, angles.columns());
  const Pairs error = angle.abs().rowwise() * OneToken::Map(relative_errors.data(), angles.columns());
  all_of(turns.cos) = angle.cos();
  all_of(turns.sin) = angle.sin();
  // Taylor's theorem, as far as the functions' range allows.
  all_of(turns.cos_error) = (all_of(turns.sin).abs() * error + error.square() / 2).min(2.0) + kSineError;
  all_of(turns.sin_error) = (all_of(turns.cos).abs() * error + error.square() / 2).min(2.0) + kSineError;
  return turns;
}

Turns turns_of(const RopeQkProblem& p) {
  validate(p);
  const Shape shape{p.q.batch(), 1, p.q.rows(), p.pairs()};
  if (p.theta) {
    Tensor<double> angles(shape);
    for (Index pair = 0; pair < p.pairs(); ++pair) {
      const double radians = frequency(*p.theta, pair, p.rotary_dim);
      for_each_row(shape, [&](Index b, Index h, Index t) {
        angles(b, h, t, pair) = static_cast<double>(p.position(b, t)) * radians;
      });
    }
    return turns_by(angles, float32_angle_errors(*p.theta, p.rotary_dim));
  }
  Turns turns = blank_turns(shape);
  for_each_row(shape, [&](Index b, Index h, Index t) {
    std::copy_n(row_for(p, p.cos, b, t), p.pairs(), turns.cos.row(b, h, t));
    std::copy_n(row_for(p, p.sin, b, t), p.pairs(), turns.sin.row(b, h, t));
  });
  return turns;
}

PerOutput<Expected> expect_rope_qk(const RopeQkProblem& problem, const Turns& turns) {
  PerOutput<Expected> expected;
  for (const auto& [output, input] : kRotated) {
    if (!(problem.*input).empty())
      *each_output(expected)[output] =
          expect_turned(problem, problem.*input, turns, is_gradient(output) ? -1 : 1);
  }
  return expected;
}

RopeProblem rotated_part(const RopeQkProblem& p, const Tensor<float>& x) {
  const Shape table{x.batch(), x.heads(), x.rows(), p.pairs()};
  RopeProblem part{p.dtype,
                   p.table_dtype,
                   Tensor<float>({x.batch(), x.heads(), x.rows(), p.rotary_dim}),
                   Tensor<float>(table),
                   Tensor<float>(table),
                   p.rounding,
                   p.pairing};
  parallel_rows(table, [&](Index b, Index h, Index t) {
    std::copy_n(x.row(b, h, t), p.rotary_dim, part.x.row(b, h, t));
    std::copy_n(row_for(p, p.cos, b, t), p.pairs(), part.cos.row(b, h, t));
    std::copy_n(row_for(p, p.sin, b, t), p.pairs(), part.sin.row(b, h, t));
  });
  return part;
}

}  // namespace attncheck
