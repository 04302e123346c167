#include <numeric>

#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

// Whether to use the second of two forms.
bool draw_form(Dice& dice, const OpDeclaration& d, uint32_t first, uint32_t second, Index chance) {
  return (d.forms & second) != 0 && ((d.forms & first) == 0 || dice.percent(chance));
}

// A model's heads, on a decode of many sequences or on a short prefill.
void make_served(Dice& dice, const OpDeclaration& d, Case& c) {
  const auto [heads, kv_heads, head_dim] = dice.one_of<std::array<Index, 3>>({{32, 8, 128},
                                                                              {28, 4, 128},
                                                                              {64, 8, 128},
                                                                              {40, 40, 128},
                                                                              {71, 1, 64},
                                                                              {128, 1, 64},
                                                                              {32, 32, 80},
                                                                              {32, 32, 96},
                                                                              {16, 16, 256},
                                                                              {8, 4, 256},
                                                                              {14, 2, 64},
                                                                              {64, 8, 64}});
  c.heads = heads;
  c.kv_heads = kv_heads;
  c.head_dim = dice.nearby(d.head_dims, head_dim);
  const bool is_decode = dice.percent(50);
  c.batch = is_decode ? dice.log_between(1, 33) : dice.between(1, 2);
  c.q_len = is_decode ? 1 : dice.log_between(2, 33);
}

Index draw_rotary_dim(Dice& dice, Index head_dim) {
  const Index wanted = dice.weighted<Index>({{3, head_dim / 2},
                                             {2, head_dim / 4},
                                             {1, 3 * head_dim / 4},
                                             {1, 2 * head_dim / 5},
                                             {1, head_dim - 2},
                                             {1, 16 * dice.between(1, ceil_div(head_dim, 16))},
                                             {3, dice.between(1, head_dim)}});
  return std::max<Index>(2, wanted - wanted % 2);
}

// Angles cost nothing at any position, but a table has a row for each.
void draw_max_position(Dice& dice, const OpDeclaration& d, Case& c) {
  constexpr Index kMillions = (1 << 22) + 64, kUsualTable = 1 << 16;
  if (c.angles == Angles::kOwn) {
    c.max_position = dice.weighted<Index>({{2, dice.log_between(1, 256)},
                                           {4, dice.log_between(257, 8192)},
                                           {3, dice.log_between(8193, 1 << 18)},
                                           {1, dice.between(1 << 18, kMillions)}});
  } else if (dice.percent(3)) {
    c.max_position = dice.weighted<Index>(
                         {{2, 1 << 15}, {4, 1 << 16}, {2, 1 << 17}, {1, Index{1} << dice.between(18, 22)}}) +
                     dice.between(1, 64);
    c.head_dim = d.head_dims.at_least(2).value_or(c.head_dim);
    if ((d.forms & ATTNCHECK_ROPE_PARTIAL) != 0) c.rotary_dim = 2;
  } else {
    const Index most = kUsualTable / c.rotary_channels();
    c.max_position =
        dice.percent(15) ? dice.log_between(1, c.q_len) : c.q_len + dice.log_between(1, most) - 1;
  }
}

}  // namespace

void draw_rope_qk_shape(Dice& dice, const Declaration& declaration, Case& c) {
  draw_rope_shape(dice, declaration, c);
  c.kv_heads = dice.weighted<Index>(
      {{3, c.heads}, {2, 1}, {4, std::gcd(c.heads, dice.one_of<Index>({2, 3, 4, 8, 30}))}});
  if (dice.percent(12)) make_served(dice, declaration.rope_qk, c);
}

void draw_rope_qk_options(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.rope_qk;
  if (c.heads % c.kv_heads != 0) c.kv_heads = c.heads;
  draw_call(dice, d, 40, c);
  c.with_k = !draw_form(dice, d, ATTNCHECK_ROPE_Q_AND_K, ATTNCHECK_ROPE_Q_ALONE, 15);
  c.in_place = draw_form(dice, d, ATTNCHECK_ROPE_OUT_OF_PLACE, ATTNCHECK_ROPE_IN_PLACE, 45);
  c.fused_qkv = std::min(d.level_of(&Case::q_view), d.level_of(&Case::k_view)) > 0 && dice.percent(20);
  c.backward = d.backward && dice.percent(40);
  if ((d.forms & ATTNCHECK_ROPE_PARTIAL) != 0 && dice.percent(45))
    c.rotary_dim = draw_rotary_dim(dice, c.head_dim);
  c.angles = draw_form(dice, d, ATTNCHECK_ROPE_TABLES, ATTNCHECK_ROPE_THETA, 40)
                 ? Angles::kOwn
                 : dice.weighted<Angles>({{5, Angles::kRandom}, {3, Angles::kModel}, {2, Angles::kScaled}});
  c.theta = dice.weighted<Index>({{5, 10'000},
                                  {3, 500'000},
                                  {3, 1'000'000},
                                  {1, 150'000},
                                  {1, 10'000'000},
                                  {1, 100},
                                  {1, dice.log_between(2, 1'000'000'000)}});
  if (draw_form(dice, d, ATTNCHECK_ROPE_COUNTED, ATTNCHECK_ROPE_POSITIONS, 70)) {
    c.positions = dice.weighted<Positions>({{1, Positions::kCounting},
                                            {3, Positions::kOffset},
                                            {2, Positions::kPacked},
                                            {1, Positions::kShuffled},
                                            {3, Positions::kRandom}});
    draw_max_position(dice, d, c);
  }
  c.shared_tables = dice.percent(45);
  c.table_dtype = dice.side_type(d, c.dtype);
  c.rounding = dice.member_of<Rounding>(d.roundings);
  c.pairing = dice.member_of<Pairing>(d.pairings);
  c.values = draw_elementwise_values(dice);
  draw_priming(dice, declaration, 25, c);
}

}  // namespace attncheck
