// With ones on one side and zeros on the other, a merge returns that side's weight.
#include <numbers>

#include <ranges>

#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

class MergeReading {
 public:
  MergeReading(Runner& runner, const MergeEvidence& piece)
      : piece_(piece),
        p_(piece.problem),
        unit_(p_.lse_in_base_2 ? std::numbers::ln2 : 1),
        noise_(4 * unit_roundoff(p_.dtype) + 0x1p-16) {
    for (const size_t side : {0, 1}) {
      MergeProblem probe = p_;
      std::ranges::fill(probe.out_a.values(), side == 0 ? 1.0F : 0.0F);
      std::ranges::fill(probe.out_b.values(), side == 1 ? 1.0F : 0.0F);
      weights_[side] = runner.call(piece.subject, probe).results.out;
    }
  }

  bool weights_add_up() const {
    return std::ranges::equal(weights_[0].values(), weights_[1].values(), [&](float a, float b) {
      return std::abs(a + b - 1) <= noise_ || (a == 0 && b == 0);
    });
  }

  // If not, the kernel is not linear in its two sides, and what was read are no weights.
  bool accounts_for_out() const {
    return std::ranges::none_of(std::views::iota(size_t{0}, p_.out_a.values().size()), [&](size_t n) {
      const double a = weights_[0].values()[n] * p_.out_a.values()[n],
                   b = weights_[1].values()[n] * p_.out_b.values()[n];
      const double lost =
          underflow_error(p_.dtype) * (2 + std::abs(p_.out_a.values()[n]) + std::abs(p_.out_b.values()[n]));
      return std::abs(piece_.results.out.values()[n] - a - b) >
             2 * noise_ * (std::abs(a) + std::abs(b)) + lost;
    });
  }

  Quantity weight(size_t side) const {
    Quantity found = for_each_element([&](const Shape& at) { return merged(at).weights[side]; });
    for (Index n = 0; n < std::ssize(weights_[side].values()); ++n) {
      const double used = weights_[side].values()[n];
      found.readings.push_back({{place_in(found.extent.shape, n)}, used, noise_ * std::abs(used) + 1e-6});
    }
    found.beside({"tensor"_id, side == 0 ? "weight-b" : "weight-a"},
                 [&](const Shape& at) { return merged(at).weights[1 - side]; });
    found.beside("sum-of-exponentials"_id,
                 [&](const Shape& at) { return 1 / std::ranges::max(merged(at).weights); });
    found.beside("exp-of-own-lse"_id, [&](const Shape& at) { return std::exp(unit_ * lse(side, at)); });
    return found;
  }

  // What that side's LSE must be for the weights, if the other's is right. Side 2 is their difference.
  Quantity implied_lse(size_t side) const {
    const auto from_gap = [&](const Shape& at, double gap) {
      return side == 0 ? lse(1, at) + gap : side == 1 ? lse(0, at) - gap : gap;
    };
    Quantity found = for_each_element([&](const Shape& at) { return from_gap(at, lse(0, at) - lse(1, at)); });
    for (Index n = 0; n < std::ssize(weights_[0].values()); ++n) {
      const Shape at = place_in(found.extent.shape, n);
      const double a = weights_[0].values()[n], b = weights_[1].values()[n],
                   used = from_gap(at, std::log(a / b) / unit_);
      if (std::min(a, b) > 2 * underflow_error(p_.dtype) / noise_ + 1e-9 &&
          std::isfinite(used + found.right.values()[n]))
        found.readings.push_back({{at}, used, 2 * noise_});
    }
    if (side < 2)
      found.beside({"tensor"_id, "merged-lse"}, [&](const Shape& at) { return merged(at).lse / unit_; });
    if (side < 2)
      found.beside("larger-lse"_id, [&](const Shape& at) { return std::max(lse(0, at), lse(1, at)); });
    return found;
  }

  Quantity result(size_t output) const {
    const PerOutput<Expected> expected = expect(p_, piece_.results);
    Quantity found = result_quantity(piece_.subject, output, *each_output(piece_.results)[output],
                                     *each_output(expected)[output]);
    for (const size_t side : {0, 1}) {
      const Tensor<float>& given = output == kOutIndex ? side == 0 ? p_.out_a : p_.out_b
                                   : side == 0         ? p_.lse_a
                                                       : p_.lse_b;
      const char* const name = output == kOutIndex ? side == 0 ? "out_a" : "out_b"
                               : side == 0         ? "lse_a"
                                                   : "lse_b";
      found.beside({"tensor"_id, name}, [&](const Shape& at) { return given(at[0], at[1], at[2], at[3]); });
    }
    if (output == kOutIndex) return found;
    const auto larger = [&](const Shape& at) { return std::max(lse(0, at), lse(1, at)); };
    const auto sum = [&](const Shape& at) { return 1 / std::ranges::max(merged(at).weights); };
    const auto add = [&](const char* formula, const std::function<double(const Shape&)>& value) {
      found.beside({"value"_id, formula}, value);
    };
    found.beside("larger-lse"_id, larger);
    found.beside({"tensor"_id, "max(lse_a, lse_b)"}, larger);
    add("lse_a + lse_b", [&](const Shape& at) { return lse(0, at) + lse(1, at); });
    add("(lse_a + lse_b) / 2", [&](const Shape& at) { return (lse(0, at) + lse(1, at)) / 2; });
    add("w_a * lse_a + w_b * lse_b", [&](const Shape& at) {
      return merged(at).weights[0] * lse(0, at) + merged(at).weights[1] * lse(1, at);
    });
    for (const auto& [name, base] :
         std::initializer_list<std::pair<Statement, std::function<double(const Shape&)>>>{
             {"larger-lse"_id, larger},
             {"smaller-lse"_id, [&](const Shape& at) { return std::min(lse(0, at), lse(1, at)); }},
             {{"tensor"_id, "lse_a"}, [&](const Shape& at) { return lse(0, at); }},
             {{"tensor"_id, "lse_b"}, [&](const Shape& at) { return lse(1, at); }}}) {
      const auto with = [&, &first = name, &start = base](StatementId id,
                                                          const std::function<double(double)>& term) {
        found.beside({id, first}, [&](const Shape& at) { return start(at) + term(sum(at)); });
      };
      with("plus-log-of-sum"_id, [&](double x) { return std::log(x) / unit_; });
      with("minus-log-of-sum"_id, [&](double x) { return -std::log(x) / unit_; });
      with("plus-sum"_id, [](double x) { return x; });
    }
    return found;
  }

 private:
  double lse(size_t side, const Shape& at) const {
    const double given = (side == 0 ? p_.lse_a : p_.lse_b)(at[0], at[1], at[2], 0);
    return std::isinf(given) ? -kInfinity : given;
  }
  Merged merged(const Shape& at) const { return merge_sides(unit_ * lse(0, at), unit_ * lse(1, at)); }
  Quantity for_each_element(const std::function<double(const Shape&)>& right) const {
    return {piece_.subject, kLikeOut, tabulated(p_.out_a.shape(), right)};
  }

  const MergeEvidence& piece_;
  const MergeProblem& p_;
  double unit_, noise_;
  std::array<Tensor<float>, 2> weights_;
};

}  // namespace

Diagnosis read_merge_back(Runner& runner, std::span<const MergeEvidence> failing, size_t output) {
  std::vector<MergeReading> readings;
  for (const MergeEvidence& piece : failing.last(std::min<size_t>(failing.size(), 11)))
    readings.emplace_back(runner, piece);
  const auto of_all = [&](Quantity (MergeReading::*read)(size_t) const, size_t which) {
    std::vector<Quantity> all;
    all.reserve(readings.size());
    for (const MergeReading& reading : readings) all.push_back((reading.*read)(which));
    return all;
  };
  const bool has_weights = std::ranges::all_of(readings, &MergeReading::accounts_for_out);
  const bool adds_up = has_weights && std::ranges::all_of(readings, &MergeReading::weights_add_up);
  Statement found;
  for (const auto rule : {plain_rule, difference_rule}) {
    if (!found) found = rule(kOutputNames[output], of_all(&MergeReading::result, output));
    for (const size_t side : {2, 0, 1}) {
      constexpr std::array kNames{"lse-a-in-weights", "lse-b-in-weights", "lse-gap"};
      if (!found && output == kOutIndex && adds_up)
        found = rule(kNames[side], of_all(&MergeReading::implied_lse, side));
    }
  }
  if (found) return found;
  if (output != kOutIndex)
    return without_cause(difference("merged-lse", of_all(&MergeReading::result, output)));
  if (!has_weights) return {};
  Diagnosis weights;
  for (const size_t side : {0, 1}) {
    if (const Statement line =
            difference(side == 0 ? "weight-a" : "weight-b", of_all(&MergeReading::weight, side)))
      weights.lines.push_back(line);
  }
  if (!weights.lines.empty()) weights.cause = weights.lines.front();
  return weights;
}

}  // namespace attncheck
