#include "fuzz/inputs/elementwise.hpp"

namespace attncheck {
namespace {

// From 100, past the range of a float32 exponential, to 12,800, with either sign.
float far_from_zero(const Draw& draw) {
  return static_cast<float>(100 * portable_exp2(7 * draw[0].uniform() * draw[1].uniform())) *
         (draw.one_in(2) ? 1.0F : -1.0F);
}

std::array<float, 2> draw_lses(LseValues values, const Draw& draw) {
  const float a = 3 + 2 * draw[0].normal(), b = 3 + 2 * draw[1].normal();
  switch (values) {
    case LseValues::kEqual: return {a, a};
    case LseValues::kApart: return {a, a + 8 * draw[2].normal()};
    case LseValues::kShifted: return {a + far_from_zero(draw[2]), b + far_from_zero(draw[2])};
    case LseValues::kFarApart:
      return draw[3].one_in(2) ? std::array{a + far_from_zero(draw[2]), b}
                               : std::array{a, b + far_from_zero(draw[2])};
    case LseValues::kNormal: break;
  }
  return {a, b};
}

// The first row always has what the recipe is named for, so that a case can shrink to that row.
std::array<bool, 2> draw_empty_sides(EmptySides recipe, const Draw& draw, bool is_first) {
  const bool is_chosen = is_first || draw.one_in(2);
  const bool on_a = draw[0].one_in(2);
  switch (recipe) {
    case EmptySides::kA: return {is_chosen, false};
    case EmptySides::kB: return {false, is_chosen};
    case EmptySides::kEither: return {is_chosen && on_a, is_chosen && !on_a};
    case EmptySides::kBoth: return {is_chosen, is_first || on_a};
    case EmptySides::kNone: break;
  }
  return {false, false};
}

}  // namespace

MergeProblem build_merge(const Case& c) {
  MergeProblem p;
  p.dtype = c.dtype;
  p.lse_in_base_2 = c.lse_base == LseBase::kTwo;
  p.rounding = c.rounding;
  p.out_a = elementwise_values(c, c.heads, Draw(c.seed, Stream::kV)[0], c.a_view);
  p.out_b = elementwise_values(c, c.heads, Draw(c.seed, Stream::kV)[1], c.b_view);
  p.lse_a = p.lse_b = Tensor<float>({1, c.heads, c.q_len, 1});
  parallel_rows(p.out_a.shape(), [&](Index b, Index h, Index t) {
    const Draw row = Draw(c.seed, Stream::kFamily)[h][t];
    const std::array lses = draw_lses(c.lse_values, row[0]);
    const std::array is_empty = draw_empty_sides(c.empty_sides, row[1], h == 0 && t == 0);
    for (size_t side = 0; side < lses.size(); ++side) {
      float& lse = (side == 0 ? p.lse_a : p.lse_b)(b, h, t, 0) = lses[side];
      if (!is_empty[side]) continue;
      lse = c.empty_lse == EmptyMark::kPlusInf ? INFINITY : -INFINITY;
      if (c.empty_out != EmptyOut::kFinite)
        std::fill_n((side == 0 ? p.out_a : p.out_b).row(b, h, t), c.head_dim,
                    c.empty_out == EmptyOut::kNan ? NAN : 0.0F);
    }
  });
  return p;
}

}  // namespace attncheck
