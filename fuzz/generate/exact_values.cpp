#include "fuzz/generate/exact_values.hpp"

#include "fuzz/case/precisions.hpp"
#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

// The other families keep a share, for the faults of range that only they show.
constexpr Index kLeastExactPercent = 3, kMostExactPercent = 70;

Index exact_percent(const Precision& declared, const Case& c) {
  // These roundings add up along a row, until most other families cannot be told from zeros.
  constexpr Index kBlurredLength = 2048;
  if ((declared.out_partials || declared.row_sum) && c.kv_len > kBlurredLength) return kMostExactPercent;
  Index percent = kLeastExactPercent;
  for (const DeclarableRounding& rounding : kDeclarableRoundings)
    percent += declared.*rounding.flag ? rounding.exact_percent : 0;
  return std::min(percent, kMostExactPercent);
}

}  // namespace

Case with_exact_values_at_times(const Scope& scope, const Case& c) {
  const Precision declared = scope.declaration.attention.model().precision;
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.kv_len), 0, 0}));
  if (c.op != Op::kAttention || !dice.percent(exact_percent(declared, c))) return c;
  Case exact = c;
  const bool is_long = c.kv_len > 256;
  exact.values = dice.weighted<Values>(
      {{is_long ? 6 : 2, Values::kNeedles}, {is_long ? 1 : 4, Values::kTwoLevels}, {2, Values::kReadback}});
  // A large hidden key would set the scale of its whole block.
  if (declared.int8_qk && exact.masked_keys == MaskedKeys::kLarge && dice.percent(80))
    exact.masked_keys = MaskedKeys::kPlain;
  exact = canonical(exact);
  return scope.admits(exact) ? exact : c;
}

}  // namespace attncheck
