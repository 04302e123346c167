// Whether a failure is only a rounding that the kernel has not declared.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <numbers>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/signs.hpp"

namespace attncheck {
namespace {

using Evidence = AttentionEvidence;

constexpr size_t kQScaled = 0, kKScaled = 1, kScores = 2, kDp = 3, kPartials = 4, kTf32 = 5, kDelta = 6,
                 kOutPartials = 7;

using Choice = std::vector<size_t>;  // indices into kDeclarableRoundings

// The largest share of its bound that an error takes under the looser model; infinite if that fails,
// or if it is so loose that it would let every wrong out be zeros.
double share_of_bound(const std::vector<Evidence>& failing, const Choice& choice) {
  double share = 0;
  bool conclusive = failing.empty();
  for (const Evidence& piece : failing) {
    Conventions looser = piece.conventions;
    for (const size_t n : choice) looser.model.precision.*kDeclarableRoundings[n].flag = true;
    const PerOutput<Expected> expected = expect(piece.problem, looser, piece.results.lse);
    const Outcome fit = judge_fit(piece.problem, expected, piece.results);
    if (fit == Outcome::kFail) return kInfinity;
    conclusive = conclusive || fit == Outcome::kPass || !wrong_outputs(piece)[kOutIndex];
    share = std::max(
        share, std::ranges::max(judge_attention(piece.problem, expected, piece.results).error_over_bound));
  }
  return conclusive ? share : kInfinity;
}

// Scaling an operand in its own type gives another problem, which must then fit without any allowance.
bool fits_scaled(const std::vector<Evidence>& failing, const Choice& choice) {
  const auto fits_with = [&](float folded_in) {
    const Mistake scaled{{}, [&](AttentionProblem& p) {
                           const float whole = p.scale * folded_in;
                           const float factor = choice.size() == 2 ? std::sqrt(std::abs(whole)) : whole;
                           for (const size_t n : choice) {
                             for (float& value : (n == kQScaled ? p.q : p.k).values())
                               value = round_to(p.dtype, value * factor);
                           }
                           p.scale = (choice.size() == 2 && whole < 0 ? -1.0F : 1.0F) / folded_in;
                         }};
    return test_on(solves_instead(scaled), failing) == Outcome::kPass;
  };
  return fits_with(1) || fits_with(std::numbers::log2e_v<float>);
}

// Errors of any cause fit a model that is loose enough. So a case that is made to show that rounding must
// show it.
class Controls {
 public:
  Controls(const std::vector<Evidence>& failing, const Observe& observe)
      : failing_(failing), observe_(observe) {}

  bool show(size_t rounding, const Choice& choice) {
    const bool backward = is_gradient(first_wrong_output(failing_.front()));
    if (rounding == kTf32) return failing_.front().problem.dtype == DType::kFp32;
    if (rounding == kPartials) return short_sums_need_none(choice);
    if (rounding == kOutPartials) return sums_are_rounded();
    if (rounding == kDelta) return backward && shows_rounded_delta(failing_);
    if (rounding == kDp && !backward) return false;
    const double on_small_scores = error_on_few_keys("offset");
    const double on_large_scores = std::max(error_on_few_keys("peaked"), error_on_few_keys("negative"));
    if (rounding == kDp) return std::max(on_small_scores, on_large_scores) > 1;
    // A score of 20 errs by 20 roundings, and takes its weight along. Other errors of gradients do not grow.
    return on_large_scores > 2.5 && (!backward || on_large_scores > 2 * on_small_scores);
  }

 private:
  // What is rounded for each key needs neither a long sum nor a mesh to show.
  double error_on_few_keys(const std::string& values) {
    const auto [known, is_new] = on_few_keys_.try_emplace(values);
    if (!is_new) return known->second;
    Case c = with_field(failing_.front().subject, field_named("values"), values);
    c.batch = std::max<Index>(c.batch, 32 / c.heads);
    Case few = c;
    few.q_len = few.kv_len = 8;
    few.mesh = 1;
    // The kernel may take no such sizes.
    std::optional<Evidence> piece = observe_(few);
    if (!piece && small_enough(c)) piece = observe_(c);
    return known->second = piece ? error_over_bound(*piece) : 0;
  }

  // A short sum has no parts.
  bool short_sums_need_none(Choice choice) const {
    std::erase(choice, kPartials);
    std::vector<Evidence> short_sums;
    std::ranges::copy_if(failing_, std::back_inserter(short_sums), [](const Evidence& piece) {
      const Case& c = piece.subject;
      return std::max(c.q_len, c.kv_len) <= 16 && c.mesh == 1 && c.heads == c.kv_heads;
    });
    return share_of_bound(short_sums, choice) < kInfinity;
  }

  // With equal scores every weight is exact, and out is the mean of V, rounded once.
  bool sums_are_rounded() const {
    Case c = with_field(failing_.back().subject, field_named("values"), std::string("offset"));
    for (const Feature* feature : features()) feature->turn_off(c);
    c.scale = 0;
    c.kv_len = static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(std::max<Index>(c.kv_len, 256))));
    c.q_len = std::min(c.q_len, c.kv_len);
    const std::optional<Evidence> piece = observe_(c);
    if (!piece || !piece->problem.sampled_rows.empty()) return true;
    return !std::ranges::equal(
        piece->results.out.values(), piece->expected.out.exact.values(), [&](double got, double exact) {
          return std::abs(got - exact) <= 1.05 * rounding_error(c.dtype, std::abs(exact)) + 0x1p-18;
        });
  }

  const std::vector<Evidence>& failing_;
  const Observe& observe_;
  std::map<std::string, double> on_few_keys_;
};

std::string declaration_of(const Choice& choice, const Precision& declared) {
  std::vector<std::string> names;
  for (size_t n = 0; n < kDeclarableRoundings.size(); ++n) {
    if (declared.*kDeclarableRoundings[n].flag || std::ranges::count(choice, n) > 0)
      names.push_back(fmt::format("\"{}\"", kDeclarableRoundings[n].name));
  }
  return fmt::format("precision={{{}}}", fmt::join(names, ", "));
}

Diagnosis looser_model(const Choice& choice, const Precision& declared) {
  Statements roundings;
  for (const size_t n : choice) roundings.emplace_back("rounding"_id, kDeclarableRoundings[n].name);
  Diagnosis found = with_remedy({"looser-model"_id, roundings}, declaration_of(choice, declared));
  for (const size_t n : choice) found.lines.emplace_back("stops-testing"_id, kDeclarableRoundings[n].name);
  return found;
}

}  // namespace

Diagnosis looser_precision(const std::vector<Evidence>& failing, const Observe& observe) {
  // A rounding that is really there takes more of its allowance than this.
  constexpr double kLeastShare = 1.0 / 16;
  const Precision& declared = failing.front().conventions.model.precision;
  const auto covers = [&](const Choice& choice) {
    const double share = share_of_bound(failing, choice);
    return share >= kLeastShare && share < kInfinity;
  };
  for (const Choice& choice : {Choice{kQScaled}, Choice{kKScaled}, Choice{kQScaled, kKScaled}}) {
    if (!is_gradient(first_wrong_output(failing.front())) && fits_scaled(failing, choice) && covers(choice))
      return looser_model(choice, declared);
  }

  Controls controls(failing, observe);
  const size_t partials = is_gradient(first_wrong_output(failing.front())) ? kPartials : kOutPartials;
  const std::vector<Choice> choices{{kTf32},
                                    {kDelta},
                                    {kDp},
                                    {kScores},
                                    {partials},
                                    {kQScaled},
                                    {kKScaled},
                                    {kDp, kDelta},
                                    {kScores, kDp},
                                    {kQScaled, kKScaled},
                                    {kQScaled, kScores},
                                    {kPartials, kOutPartials},
                                    {kScores, partials},
                                    {kQScaled, partials},
                                    {kQScaled, kKScaled, kScores},
                                    {kQScaled, kKScaled, kScores, kDp, partials}};
  for (const Choice& choice : choices) {
    if (covers(choice) && std::ranges::all_of(choice, [&](size_t n) { return controls.show(n, choice); }))
      return looser_model(choice, declared);
  }
  return {};
}

}  // namespace attncheck
