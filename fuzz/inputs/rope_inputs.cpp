#include "fuzz/case/draws.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/inputs/parts.hpp"

namespace attncheck {
namespace {

constexpr double kLog2Of10000 = 13.287712379549449;

// LTX-2's angles, in quarter turns, for a video of 16 x 24 tokens a frame: three interleaved position axes,
// frequencies from 1 to 10,000, and identity columns in front.
class Ltx2Angles {
 public:
  explicit Ltx2Angles(const Case& c) : frames_(ceil_div(c.q_len, kHeight * kWidth)) {
    const Index columns = c.heads * c.head_dim / 2;
    const Index count = columns / kAxes;
    identity_ = columns - count * kAxes;
    for (Index k = 0; k < count; ++k) {
      frequencies_.push_back(portable_exp2(kLog2Of10000 * static_cast<double>(k) /
                                           static_cast<double>(std::max<Index>(1, count - 1))));
    }
  }

  double at(Index token, Index column) const {
    if (column < identity_) return 0;
    const std::array<Index, kAxes> place{token / (kHeight * kWidth), token / kWidth % kHeight,
                                         token % kWidth};
    const std::array<Index, kAxes> extent{frames_, kHeight, kWidth};
    const Index axis = (column - identity_) % kAxes;
    const double position = static_cast<double>(2 * place[axis] + 1) / static_cast<double>(extent[axis]) - 1;
    return frequencies_[(column - identity_) / kAxes] * position;
  }

 private:
  static constexpr Index kAxes = 3, kHeight = 16, kWidth = 24;

  Index frames_;
  Index identity_ = 0;
  std::vector<double> frequencies_;
};

// A language model's angles, in quarter turns, for packed documents: positions count from 0 and restart at
// random. Tables of other batches, heads and seeds then start alike and differ later.
class PackedAngles {
 public:
  explicit PackedAngles(const Case& c) : positions_({c.batch, c.heads, c.q_len, 1}) {
    constexpr double kQuarterTurnsInARadian = 0.6366197723675814;
    const Index half = c.head_dim / 2;
    for (Index n = 0; n < half; ++n) {
      const double share = static_cast<double>(n) / static_cast<double>(half);
      frequencies_.push_back(kQuarterTurnsInARadian * portable_exp2(-kLog2Of10000 * share));
    }
    const Draw draw(c.seed, Stream::kAngle);
    const Index mean_length = Index{4} << 2 * draw[-1].below(4);
    const bool by_head = draw[-2].one_in(2);
    for_each_row(positions_.shape(), [&](Index b, Index h, Index t) {
      const bool restarts = t == 0 || draw[b][by_head ? h : 0][t].one_in(mean_length);
      positions_(b, h, t, 0) = restarts ? 0 : positions_(b, h, t - 1, 0) + 1;
    });
  }

  double at(Index b, Index h, Index token, Index column) const {
    return positions_(b, h, token, 0) * frequencies_[column];
  }

 private:
  Tensor<int32_t> positions_;
  std::vector<double> frequencies_;
};

float draw_x(const Case& c, const Draw& draw) {
  const float normal = draw.normal();
  switch (c.values) {
    case Values::kOffset: return normal + 3;
    // RoPE has no sums to leave room for, so these reach underflow and overflow.
    case Values::kTiny: return normal * (c.dtype == DType::kFp16 ? 0x1p-14F : 0x1p-124F);
    case Values::kHuge: return normal * (c.dtype == DType::kFp16 ? 0x1p14F : 0x1p126F);
    case Values::kOutliers: return normal * std::array{0.0F, 1.0F, 0x1p-8F, 0x1p8F}[draw[0].below(4)];
    default: return normal;
  }
}

}  // namespace

RopeProblem build_rope(const Case& c) {
  const Index half = c.head_dim / 2;
  const Shape table{c.batch, c.heads, c.q_len, half};
  RopeProblem p{c.dtype, c.table_dtype, {}, {table, Unset{}}, {table, Unset{}}, c.rounding, c.pairing};
  p.x = draw_tensor<float>({c.batch, c.heads, c.q_len, c.head_dim}, Draw(c.seed, Stream::kX),
                           [&](const Draw& draw) { return draw_x(c, draw); });

  const Ltx2Angles ltx2(c);
  const auto packed = c.tables == Tables::kPacked ? std::optional(PackedAngles(c)) : std::nullopt;
  parallel_rows(table, [&](Index b, Index h, Index t) {
    const Draw row = Draw(c.seed, Stream::kAngle)[b][h][t];
    std::array<double, kMaxHeadDim / 2> angles;
    for (Index n = 0; n < half; ++n) {
      if (packed) {
        angles[n] = packed->at(b, h, t, n);
      } else {
        angles[n] = c.tables == Tables::kLtx2 ? ltx2.at(t, h * half + n) : 4 * row[n].uniform();
      }
    }
    float *const cos = p.cos.row(b, h, t), *const sin = p.sin.row(b, h, t);
    for (Index n = 0; n < half; ++n) {
      const CosSin turn = portable_cos_sin(angles[n]);
      cos[n] = static_cast<float>(turn.cos);
      sin[n] = static_cast<float>(turn.sin);
    }
  });

  round_in_place(c.dtype, p.x.values());
  round_in_place(c.table_dtype, p.cos.values());
  round_in_place(c.table_dtype, p.sin.values());
  repeat_for_view(p.x, c.x_view);
  repeat_for_view(p.cos, c.cos_view);
  repeat_for_view(p.sin, c.sin_view);
  return p;
}

}  // namespace attncheck
