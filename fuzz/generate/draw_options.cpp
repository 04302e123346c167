#include "fuzz/case/feature.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

// Each has a random stream of its own, so that a new feature changes no draw of another.
void draw_features(Dice& dice, const OpDeclaration& d, Feature::Kind kind, Index chance, Case& c) {
  const uint64_t seed = dice.word();
  for (const Feature* feature : features()) {
    if (feature->kind != kind || !feature->is_declared(d)) continue;
    Dice own = dice_of(rc::Random({seed, feature->bits, 0, 0}));
    feature->draw(own, d, chance, c);
  }
}

// Some cases are plain, most have a feature or two, and some cross many: however few the kernel has.
Index draw_feature_chance(Dice& dice, const OpDeclaration& d) {
  constexpr Index kManyFeatures = 10;
  const Index declared =
      std::ranges::count_if(features(), [&](const Feature* feature) { return feature->is_declared(d); });
  const Index crowding = dice.weighted<Index>({{2, 0}, {4, 15}, {3, 35}, {1, 55}});
  return std::min<Index>(70,
                         crowding * kManyFeatures / std::clamp(declared, kManyFeatures / 2, kManyFeatures));
}

void draw_values(Dice& dice, const OpDeclaration& d, Case& c) {
  c.values = dice.weighted<Values>(
      {{12, Values::kNormal}, {7, Values::kOffset},   {7, Values::kPeaked},   {8, Values::kNegative},
       {8, Values::kDeep},    {4, Values::kHigh},     {4, Values::kSpread},   {4, Values::kRowLevels},
       {3, Values::kFaint},   {3, Values::kZeros},    {10, Values::kTies},    {6, Values::kReadback},
       {6, Values::kSparse},  {6, Values::kAligned},  {8, Values::kEdge},     {4, Values::kRising},
       {3, Values::kFalling}, {3, Values::kDominant}, {3, Values::kOutliers}, {3, Values::kTiny},
       {3, Values::kHuge},    {3, Values::kKeyRuns}});
  if (c.mesh > 1 && dice.percent(10)) c.values = Values::kShardLevels;
  // Among many keys most faults are diluted, and only some families still show them.
  if (c.kv_len > 1024 && dice.percent(c.kv_len > 16384 ? 90 : 50)) {
    c.values = dice.weighted<Values>({{c.backward ? 8 : 0, Values::kAligned},
                                      {3, Values::kEdge},
                                      {2, Values::kKeyRuns},
                                      {2, Values::kTies},
                                      {1, Values::kReadback},
                                      {1, Values::kNegative},
                                      {1, Values::kSpread}});
  }
  // Float32 scores of this size still leave gradients something to judge.
  const Index deepest = c.backward ? 20'000 : 200'000;
  c.depth = dice.percent(50) ? dice.between(40, 200) : dice.log_between(200, deepest);
  // The bound resolves weights down to about exp(-23) of a row's largest.
  if (c.values == Values::kFaint) c.depth = dice.between(16, 60);
  const DoValues usual =
      c.values == Values::kSparse || c.values == Values::kAligned ? DoValues::kOneHot : DoValues::kNormal;
  c.do_values =
      dice.percent(55)
          ? usual
          : dice.weighted<DoValues>({{4, DoValues::kOneHot}, {2, DoValues::kConstant}, {1, DoValues::kTiny}});
  // dV shows the roundings of a sum over ranks, heads or many queries only if its terms do not cancel.
  const bool long_sum = c.mesh > 4 || c.heads > 4 * c.kv_heads || c.q_len > 512;
  if (long_sum && c.values != Values::kAligned && dice.percent(30)) c.do_values = DoValues::kConstant;
  if (dice.percent(40)) {
    c.masked_keys =
        d.has(ATTNCHECK_NAN_IN_MASKED_KEYS) && dice.percent(50) ? MaskedKeys::kNan : MaskedKeys::kLarge;
  }
}

View draw_view(Dice& dice, uint32_t level, bool writable) {
  for (;;) {
    const View view = dice.weighted<View>(
        {{1, View::kFar}, {1, View::kFlush}, {8, dice.enum_between(View::kFenced, View::kChannelMajor)}});
    if (strided_level(view) <= level && !(writable && is_broadcast(view))) return view;
  }
}

// Models give related tensors the same view: K and V from one cache or one expand, all three from one
// projection.
void draw_shared_view(Dice& dice, const OpDeclaration& d, Case& c) {
  const View view = dice.weighted<View>({{4, View::kBroadcastHeads},
                                         {1, View::kBroadcastBatch},
                                         {2, View::kTransposed},
                                         {1, View::kPacked},
                                         {1, View::kPadded},
                                         {1, View::kOffset},
                                         {2, View::kFlush}});
  const bool with_q = !is_broadcast(view) && dice.percent(50);
  for (size_t n = with_q ? 0 : 1; n < 3; ++n) {
    if (strided_level(view) <= d.strided[n]) c.*kViewMembers[n] = view;
  }
}

void draw_views(Dice& dice, const OpDeclaration& d, Index weight_of_dense, Case& c) {
  c.layout = dice.member_of<Layout>(d.layouts);
  c.align = std::max(d.align, dice.weighted<Index>({{2, 1}, {1, 4}, {1, 8}, {4, 16}, {1, 128}}));
  const Index chance = dice.weighted<Index>({{weight_of_dense, 0}, {25, 30}, {10, 70}});
  for (size_t n = 0; n < kViewMembers.size(); ++n) {
    // Few cases have a mask or a bias at all, so those are views more often.
    const bool is_side = kViewMembers[n] == &Case::mask_view || kViewMembers[n] == &Case::bias_view;
    if (dice.percent(is_side ? chance + 25 : chance))
      c.*kViewMembers[n] = draw_view(dice, d.strided[n], kViewMembers[n] == &Case::out_view);
  }
  if (dice.percent(30) && strided_level(c.k_view) <= d.strided[2]) c.v_view = c.k_view;
  if (dice.percent(12)) draw_shared_view(dice, d, c);
}

// A sharded kernel takes short cuts in blocks that the mask fills or empties, and a mask seldom does either
// by chance. The other conditions must hold in those blocks too.
void draw_mask_of_whole_blocks(Dice& dice, const OpDeclaration& d, Case& c) {
  c.block_q = c.block_kv = dice.one_of<Index>({1, 2, 4, 4, 8, 16});
  draw_features(dice, d, Feature::Kind::kWeights, 10, c);
  draw_features(dice, d, Feature::Kind::kVisibility, 30, c);
  c.mask = dice.weighted<Mask>({{4, Mask::kBlocks}, {1, Mask::kLeftPad}, {1, Mask::kAll}});
  c.mask_axes = dice.percent(50) ? Axes::kBoth : dice.enum_between(Axes::kNone, Axes::kBoth);
  c.mask_block = c.block_kv * dice.one_of<Index>({1, 2, 4});
}

}  // namespace

// A cache shows only if the earlier call has its key, and differs in something that the key lacks.
void draw_priming(Dice& dice, const Declaration& declaration, Index chance, Case& c) {
  c.primed = dice.percent(chance);
  if (!c.primed || dice.percent(30)) return;
  const std::vector<Priming> primings = primings_of(c, declaration);
  const bool all_options = dice.percent(30) && std::ranges::count(primings, Priming::kOptions) > 0;
  c.primed_by = all_options ? Priming::kOptions : primings[dice.between(0, std::ssize(primings) - 1)];
}

void draw_call(Dice& dice, const OpDeclaration& d, Index weight_of_dense, Case& c) {
  draw_views(dice, d, weight_of_dense, c);
  c.config = dice.between(0, std::max<Index>(1, std::ssize(d.configs)) - 1);
  c.calls = dice.percent(15) ? 2 : 1;
  c.seed = dice.between(1, 999'999);
}

Values draw_elementwise_values(Dice& dice) {
  return dice.one_of(
      {Values::kNormal, Values::kNormal, Values::kOffset, Values::kOutliers, Values::kTiny, Values::kHuge});
}

void draw_values_for_long_rows(Dice& dice, Case& c) {
  c.values = dice.weighted<Values>({{c.backward ? 4 : 0, Values::kAligned},
                                    {c.backward ? 2 : 5, Values::kKeyRuns},
                                    {4, Values::kEdge},
                                    {3, Values::kPeaked},
                                    {c.kv_len > 8192 ? 0 : 2, Values::kNormal},
                                    {1, Values::kNegative},
                                    {1, Values::kTies}});
  c.do_values = c.values == Values::kAligned ? DoValues::kOneHot : DoValues::kNormal;
}

void draw_rope_options(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.rope;
  draw_call(dice, d, 40, c);
  c.table_dtype = dice.side_type(d, c.dtype);
  c.tables = dice.weighted<Tables>({{5, Tables::kRandom}, {2, Tables::kLtx2}, {3, Tables::kPacked}});
  c.rounding = dice.member_of<Rounding>(d.roundings);
  c.pairing = dice.member_of<Pairing>(d.pairings);
  c.values = draw_elementwise_values(dice);
  draw_priming(dice, declaration, 25, c);
}

void draw_attention_options(Dice& dice, const Declaration& declaration, Case& c) {
  const OpDeclaration& d = declaration.attention;
  draw_call(dice, d, 65, c);
  c.backward = d.backward && dice.percent(45);
  // A returned LSE narrows the bounds of the gradients.
  c.return_lse = d.has(ATTNCHECK_LSE) && dice.percent(c.backward ? 75 : 50);
  c.causal_align = dice.member_of<CausalAlign>(d.causal_aligns);
  const Index chance = draw_feature_chance(dice, d);
  draw_features(dice, d, Feature::Kind::kWeights, chance, c);
  draw_features(dice, d, Feature::Kind::kVisibility, chance, c);
  draw_values(dice, d, c);
  // Mostly blocks no longer than a few shards; a longer one only adds padding.
  const auto block = [&](Index length) {
    const Index size = dice.one_of<Index>({4, 16, 32, 64, 128, 128});
    return dice.percent(15) ? size
                            : std::min(size, static_cast<Index>(std::bit_ceil(
                                                 static_cast<uint64_t>(2 * ceil_div(length, c.mesh)))));
  };
  c.block_q = block(c.q_len);
  c.block_kv = block(c.kv_len);
  if (c.mesh > 1 && d.has(ATTNCHECK_MASK) && dice.percent(25)) draw_mask_of_whole_blocks(dice, d, c);
  draw_features(dice, d, Feature::Kind::kGradient, chance, c);
  draw_priming(dice, declaration, 14, c);
}

}  // namespace attncheck
