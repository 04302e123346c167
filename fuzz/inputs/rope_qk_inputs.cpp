#include <numeric>

#include "fuzz/inputs/elementwise.hpp"

namespace attncheck {
namespace {

// From the series of atanh, on a mantissa in [0.5, 1).
double portable_log2(double x) {
  int exponent = 0;
  const double mantissa = std::frexp(x, &exponent);
  const double z = (mantissa - 1) / (mantissa + 1);
  double sum = 0;
  for (int n = 35; n > 0; n -= 2) sum = sum * z * z + 1.0 / n;
  return exponent + 2 * z * sum / 0.6931471805599453;
}

// Every recipe but `counting` reaches the last position in row 0, so max_position shrinks to a fault's limit.
void draw_positions(const Case& c, Positions recipe, Index limit, Index b, std::span<int64_t> row) {
  const Draw draw = Draw(c.seed, Stream::kFamily)[b];
  const Index last = limit - 1 - (b == 0 ? 0 : draw[-1].below(std::max<Index>(1, limit + 1 - c.q_len)));
  std::iota(row.begin(), row.end(), recipe == Positions::kCounting ? 0 : last + 1 + (limit - 1) * c.q_len);
  if (recipe == Positions::kPacked) {
    // The last sequence goes on from a cache, and the others start at 0.
    const Index mean_length = Index{2} << 2 * draw[-2].below(4);
    const Index going_on = 1 + draw[-3].below(ceil_div(c.q_len, 2));
    for (Index t = 0; t < c.q_len - going_on; ++t)
      row[t] = t == 0 || draw[t].one_in(mean_length) ? 0 : row[t - 1] + 1;
  } else if (recipe == Positions::kShuffled) {
    // The ends stay, so that they look consecutive.
    for (Index t = c.q_len - 2; t > 1; --t) std::swap(row[t], row[1 + draw[t].below(t - 1)]);
  } else if (recipe == Positions::kRandom) {
    for (Index t = 0; t < c.q_len; ++t)
      row[t] = draw[t].below(limit) >> (draw[t][0].one_in(2) ? draw[t][1].below(16) : 0);
    row[draw[-4].below(c.q_len)] = last;
  }
  for (int64_t& position : row) position %= limit;
}

Tensor<int64_t> positions_of(const Case& c, Positions recipe, Index limit) {
  Tensor<int64_t> positions({c.batch, 1, 1, c.q_len});
  for (Index b = 0; b < c.batch; ++b)
    draw_positions(c, recipe, limit, b, {positions.row(b, 0, 0), static_cast<size_t>(c.q_len)});
  return positions;
}

void draw_tables(const Case& c, RopeQkProblem& p) {
  constexpr double kQuarterTurnsInARadian = 0.6366197723675814;
  // YaRN folds a factor into its tables, so cos^2 + sin^2 is not 1.
  const double factor = c.angles == Angles::kScaled ? 1.25 : 1;
  const Index pairs = p.pairs();
  const bool by_position = !p.positions.empty();
  const Shape shape{by_position || c.shared_tables ? 1 : c.batch, 1, by_position ? c.max_position : c.q_len,
                    pairs};
  // A table for each token has been gathered by positions that the kernel does not see.
  const Tensor<int64_t> gathered =
      by_position ? Tensor<int64_t>() : positions_of(c, Positions::kPacked, 4 * c.q_len);
  std::vector<double> frequencies(static_cast<size_t>(pairs));
  for (Index n = 0; n < pairs; ++n) {
    const double share = static_cast<double>(n) / static_cast<double>(pairs);
    frequencies[n] =
        kQuarterTurnsInARadian * portable_exp2(-portable_log2(static_cast<double>(c.theta)) * share);
  }
  p.cos = p.sin = Tensor<float>(shape);
  parallel_rows(shape, [&](Index b, Index h, Index row) {
    const Draw draw = Draw(c.seed, Stream::kAngle)[b][row];
    const auto position = static_cast<double>(by_position ? row : gathered(b, 0, 0, row));
    std::array<double, kMaxHeadDim / 2> angles;
    for (Index n = 0; n < pairs; ++n)
      angles[n] = c.angles == Angles::kRandom ? 4 * draw[n].uniform() : position * frequencies[n];
    float *const cos = p.cos.row(b, h, row), *const sin = p.sin.row(b, h, row);
    for (Index n = 0; n < pairs; ++n) {
      const CosSin turn = portable_cos_sin(angles[n]);
      cos[n] = static_cast<float>(factor * turn.cos);
      sin[n] = static_cast<float>(factor * turn.sin);
    }
  });
  round_in_place(c.table_dtype, p.cos.values());
  round_in_place(c.table_dtype, p.sin.values());
  repeat_for_view(p.cos, c.cos_view);
  repeat_for_view(p.sin, c.sin_view);
}

}  // namespace

RopeQkProblem build_rope_qk(const Case& c) {
  RopeQkProblem p;
  p.dtype = c.dtype;
  p.table_dtype = c.table_dtype;
  p.rotary_dim = c.rotary_channels();
  p.rounding = c.rounding;
  p.pairing = c.pairing;
  p.q = elementwise_values(c, c.heads, Draw(c.seed, Stream::kQ), c.q_view);
  if (c.with_k) p.k = elementwise_values(c, c.kv_heads, Draw(c.seed, Stream::kK), c.k_view);
  if (c.backward) {
    Case normal = c;
    normal.values = Values::kNormal;
    p.dq_out = elementwise_values(normal, c.heads, Draw(c.seed, Stream::kDo)[0], c.do_view);
    if (c.with_k) p.dk_out = elementwise_values(normal, c.kv_heads, Draw(c.seed, Stream::kDo)[1], c.do_view);
  }
  if (c.positions != Positions::kNone) p.positions = positions_of(c, c.positions, c.max_position);
  if (c.angles == Angles::kOwn) {
    p.theta = static_cast<double>(c.theta);
  } else {
    draw_tables(c, p);
  }
  return p;
}

}  // namespace attncheck
