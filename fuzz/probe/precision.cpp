#include "fuzz/probe/precision.hpp"

#include "fuzz/case/precisions.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/probe/rounding_probes.hpp"
#include "reference/roundings.hpp"

namespace attncheck {
namespace {

using Flag = bool Precision::*;

// The first is the first to be done without: a rare one that has no probe, then a wide one before a narrow
// one, and one whose probe other roundings set off before those.
std::vector<Flag> order_of_doubt(const Precision& shown, const AttentionEvidence& piece) {
  using P = Precision;
  std::vector<Flag> order{
      &P::exp,      &P::do_scaled, &P::fp8_row_sum, &P::p_fp8_unscaled, &P::max,          &P::k_centred,
      &P::partials, &P::row_sum,   &P::lse,         &P::products,       &P::out_partials, &P::delta,
      &P::dp,       &P::fp8_sums,  &P::v_scaled,    &P::scores,         &P::k_scaled,     &P::q_scaled,
      &P::fp16_pv,  &P::tf32,      &P::p_fp8,       &P::q_fp8,          &P::int8_qk};
  const auto trust = [&](Flag flag) {
    std::ranges::stable_partition(order, [=](Flag other) { return other != flag; });
  };
  if (shown.int8_qk) trust(&P::k_centred);
  const bool is_eager = shown.scores || piece.conventions.model.precision.scores;
  if (is_eager) trust(&P::max);
  if (shown.fp8_row_sum) trust(&P::fp8_row_sum);
  if (has_narrow_lse(piece)) trust(&P::lse);
  // The backward pass scales dO where the forward pass rescaled the finished O, which an eager kernel does
  // not.
  if (!is_eager && Roundings::renormalisations(piece.problem) > 0) trust(&P::do_scaled);
  return order;
}

// kPass if no piece fails, and some piece is still judged.
Outcome fit_under(const std::vector<AttentionEvidence>& failing, const Precision& precision) {
  Outcome overall = Outcome::kInconclusive;
  for (const AttentionEvidence& piece : failing) {
    Conventions looser = piece.conventions;
    looser.model.precision = precision;
    const Outcome fit =
        judge_fit(piece.problem, expect(piece.problem, looser, piece.results.lse), piece.results);
    if (fit == Outcome::kFail) return fit;
    if (fit == Outcome::kPass) overall = fit;
  }
  return overall;
}

// The families that tell one rounding from another, and any from a mistake of logic.
void add_telling_families(const Case& c, const Observe& observe, std::vector<AttentionEvidence>& failing) {
  Case other = c;
  for (const char* values : {"two-levels", "two-levels", "two-levels", "needles", "readback", "ties",
                             "peaked", "negative", "offset", "aligned"}) {
    other = with_field(other, field_named("values"), std::string(values));
    other.masked_keys = MaskedKeys::kPlain;
    other.seed = other.seed % 1000 + 1;
    std::optional<AttentionEvidence> piece = observe(other);
    if (piece && first_wrong_output(*piece) < kOutputs.size()) failing.push_back(std::move(*piece));
  }
}

// It has room for the probes, and otherwise shows the failure best.
const AttentionEvidence& clearest_of(const std::vector<AttentionEvidence>& failing) {
  return *std::ranges::max_element(failing, {}, [](const AttentionEvidence& piece) {
    const Case& c = piece.subject;
    return std::tuple(std::min<Index>(c.head_dim, 4) * std::min<Index>(c.kv_len, 4),
                      std::min<Index>(c.batch * c.heads * c.q_len, 4), std::min<Index>(c.kv_len, 64),
                      error_over_bound(piece));
  });
}

// A sum of a few keys with equal scores may be exact, though the kernel rounds it.
bool rounds_longer_sums(Runner& runner, Case c, const Observe& observe) {
  constexpr Index kEnoughKeys = 45;
  if (c.kv_len >= kEnoughKeys) return false;
  c.kv_len = kEnoughKeys;
  const std::optional<AttentionEvidence> longer = observe(c);
  return longer && roundings_shown(runner, *longer).out_partials;
}

// The probes of the scores need two channels.
Precision shown_with_room(Runner& runner, const AttentionEvidence& piece, const Observe& observe) {
  const std::optional<AttentionEvidence> roomy =
      piece.subject.head_dim < 2 ? observe(with_field(piece.subject, field_named("head_dim"), Index{2}))
                                 : std::nullopt;
  return roundings_shown(runner, roomy ? *roomy : piece);
}

Diagnosis looser_model(const Precision& needed, const Precision& declared) {
  Statements added;
  Diagnosis found;
  for (const DeclarableRounding& rounding : kDeclarableRoundings) {
    if (!(needed.*rounding.flag) || declared.*rounding.flag) continue;
    added.emplace_back("rounding"_id, rounding.name);
    found.lines.emplace_back("stops-testing"_id, rounding.name);
  }
  found.cause = with_remedy({"looser-model"_id, added}, precision_argument(needed));
  found.lines.insert(found.lines.begin(), found.cause);
  return found;
}

}  // namespace

Diagnosis undeclared_roundings(Runner& runner, std::vector<AttentionEvidence> failing,
                               const Observe& observe) {
  if (fit_under(failing, kWidestPrecision) == Outcome::kFail) return {};
  const AttentionEvidence clearest = clearest_of(failing);
  const Precision declared = clearest.conventions.model.precision;
  Precision shown = applicable_part(clearest.problem, shown_with_room(runner, clearest, observe));
  shown.out_partials = shown.out_partials || rounds_longer_sums(runner, clearest.subject, observe);
  Precision needed = declared;
  for (const DeclarableRounding& rounding : kDeclarableRoundings)
    needed.*rounding.flag |= shown.*rounding.flag;
  if (fit_under(failing, needed) == Outcome::kFail) return {};
  add_telling_families(clearest.subject, observe, failing);
  if (fit_under(failing, needed) == Outcome::kFail) return {};

  for (const Flag flag : order_of_doubt(shown, clearest)) {
    // Nothing else sets off INT8's probe, and few inputs leave other roundings room to stand in for it.
    if (declared.*flag || !(needed.*flag) || flag == &Precision::int8_qk) continue;
    needed.*flag = false;
    needed.*flag = fit_under(failing, needed) == Outcome::kFail;
  }
  // Zeros would pass if nothing were judged any more. So then a probe must prove the rounding, or the errors
  // must be of a rounding's size.
  const bool is_slight = std::ranges::all_of(
      failing, [](const AttentionEvidence& piece) { return error_over_bound(piece) < 4 * kGrossError; });
  const bool is_proved = needed.int8_qk || needed.fp16_pv || needed.scores || needed.lse || is_slight;
  if (needed == declared || (!is_proved && fit_under(failing, needed) != Outcome::kPass)) return {};
  return is_right_where_exact(runner, clearest, needed) ? looser_model(needed, declared) : Diagnosis();
}

}  // namespace attncheck
