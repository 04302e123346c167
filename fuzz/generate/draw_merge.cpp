#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {

void draw_merge_shape(Dice& dice, const Declaration& declaration, Case& c) {
  draw_rope_shape(dice, declaration, c);
  if (dice.percent(15)) c.head_dim = dice.nearby(declaration.merge.head_dims, c.head_dim - 1);
}

void draw_merge_options(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.merge;
  c.batch = 1;
  draw_call(dice, d, 40, c);
  c.rounding = dice.member_of<Rounding>(d.roundings);
  c.lse_base = static_cast<LseBase>(d.lse_base);
  c.lse_values = dice.weighted<LseValues>({{4, LseValues::kNormal},
                                           {1, LseValues::kEqual},
                                           {3, LseValues::kApart},
                                           {2, LseValues::kShifted},
                                           {2, LseValues::kFarApart}});
  if (dice.percent(45)) c.empty_sides = dice.enum_between(EmptySides::kA, EmptySides::kBoth);
  if (d.empty_lse == ATTNCHECK_EMPTY_LSE_PLUS_INF && dice.percent(50)) c.empty_lse = EmptyMark::kPlusInf;
  c.empty_out = dice.enum_between(EmptyOut::kFinite,
                                  d.has(ATTNCHECK_ANY_UNUSED_KEYS) ? EmptyOut::kNan : EmptyOut::kZero);
  c.values = draw_elementwise_values(dice);
  draw_priming(dice, declaration, 14, c);
}

}  // namespace attncheck
