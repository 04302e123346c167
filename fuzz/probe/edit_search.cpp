#include "fuzz/probe/edit_search.hpp"

#include <ranges>

#include "fuzz/probe/causes.hpp"

namespace attncheck {
namespace {

std::vector<Algorithm::Input> inputs_of(const Computation& computation) {
  std::vector<Algorithm::Input> inputs;
  for (size_t n = 0; n < computation.inputs.size(); ++n) {
    const auto varies = [=](const Numbering& numbers) {
      return std::ranges::adjacent_find(numbers[n], std::not_equal_to{}) != numbers[n].end();
    };
    inputs.push_back({computation.inputs[n], std::ranges::any_of(computation.numbers, varies)});
  }
  return inputs;
}

class EditSearch {
 public:
  struct Fit {
    Statement what;
    ptrdiff_t line;  // the first that is changed
    bool spares_right_elements;
  };

  explicit EditSearch(const Computation& computation)
      : computation_(computation), algorithm_(computation.text, inputs_of(computation)) {
    for (size_t n = 0; n < computation.elements.size(); ++n) {
      const ResultElement& x = computation.elements[n];
      results_.push_back(algorithm_.variable_named(computation.results.empty() ? kOutputNames[x.output]
                                                                               : computation.results[n]));
      // The algorithm may not cover an element, as that of an empty row.
      if (std::isnan(x.right) ||
          2 * std::abs(value_under(algorithm_.code(), 0, n) - x.right) <= x.most - x.least)
        (x.is_faulty ? wrong_ : right_).push_back(n);
    }
    std::ranges::stable_sort(
        wrong_, {}, [&](size_t n) { return std::pair(computation.elements[n].bits < 1, terms_of(n)); });
  }

  // Twice as many bits as it takes to number the edits.
  bool has_enough() const {
    constexpr double kFewestBits = 32;
    std::set<size_t> pieces;
    double bits = 0;
    for (const size_t n : wrong_) {
      if (computation_.elements[n].bits > 0) pieces.insert(computation_.elements[n].piece);
      bits += computation_.elements[n].bits;
    }
    const auto needs_no_edit = [&](size_t variant) {
      return gives_nearly_all(algorithm_.code(), variant, wrong_);
    };
    return bits >= kFewestBits && pieces.size() >= 3 &&
           std::ranges::none_of(std::views::iota(size_t{0}, computation_.variants.size()), needs_no_edit);
  }

  void add_fits(Slip slip, std::vector<Fit>& fits) const {
    constexpr size_t kMostTermsForMany = 300, kMostFits = 24;
    if (slip > Slip::kMistaken && terms_of(wrong_.front()) > kMostTermsForMany) return;
    const size_t end = fits.size() + kMostFits;
    for_each_edit(algorithm_, slip, [&](const Code& code) {
      std::span<const size_t> refuting;
      for (size_t n = 0; n < computation_.variants.size() && fits.size() < end; ++n) {
        const Computation::Variant& variant = computation_.variants[n];
        if (!variant.choose && std::ranges::equal(tile_ends(n, wrong_.front()), refuting)) continue;
        if (!gives(code, n, wrong_.front())) {
          refuting = tile_ends(n, wrong_.front());
        } else if (gives_nearly_all(code, n, wrong_)) {
          const bool spares = gives_nearly_all(code, n, right_);
          fits.push_back({{"edited"_id, edit_in(algorithm_, code), variant.name},
                          std::ranges::mismatch(algorithm_.code(), code).in1 - algorithm_.code().begin(),
                          spares});
          if (spares) return;
        }
      }
    });
  }

 private:
  size_t terms_of(size_t element) const { return computation_.numbers[element].front().size(); }

  std::span<const size_t> tile_ends(size_t variant, size_t element) const {
    static constexpr std::array<size_t, 1> kOneTerm{1};
    const auto& all = computation_.variants[variant].tile_ends;
    return all.empty() ? std::span<const size_t>(kOneTerm) : all[element];
  }

  double value_under(const Code& code, size_t variant, size_t element) const {
    Numbering& numbers = computation_.numbers[element];
    if (const auto& choose = computation_.variants[variant].choose) choose(numbers);
    return algorithm_.run(code, numbers, tile_ends(variant, element), results_[element]).value_or(NAN);
  }

  bool gives(const Code& code, size_t variant, size_t element) const {
    return computation_.elements[element].allows(value_under(code, variant, element));
  }

  // The algorithm knows nothing of underflow, or of the roundings of a wrong step.
  bool gives_nearly_all(const Code& code, size_t variant, std::span<const size_t> elements) const {
    const size_t most_misses = computation_.is_exact ? 0 : elements.size() / 24;
    size_t misses = 0;
    for (size_t n = 0; n < elements.size(); ++n) {
      if (!gives(code, variant, elements[n]) && ++misses > std::min(1 + n / 8, most_misses)) return false;
    }
    return true;
  }

  const Computation& computation_;
  Algorithm algorithm_;
  std::vector<size_t> results_, wrong_, right_;
};

// The other edits of one line are the same mistake in other words.
Diagnosis with_rivals(const std::vector<EditSearch::Fit>& fits) {
  constexpr size_t kMostRivals = 3;
  Statements rivals;
  std::set<ptrdiff_t> lines;
  for (const EditSearch::Fit& fit : fits) {
    const auto is_same_edit = [&](const Statement& rival) {
      return rival.parameters.front() == fit.what.parameters.front();
    };
    if (rivals.size() < kMostRivals && lines.insert(fit.line).second &&
        std::ranges::none_of(rivals, is_same_edit))
      rivals.push_back(fit.what);
  }
  return one_of(rivals);
}

}  // namespace

std::vector<ResultElement> some_elements(size_t piece, size_t output, const Marks& marks,
                                         const Tensor<float>& got, const Expected& expected) {
  std::vector<Measurement> all;
  std::vector<Index> offsets;
  for (Index n = 0; n < std::ssize(got.values()); ++n) {
    const Mark mark = marks.marks.values()[n];
    if (mark == Mark::kUntold || !std::isfinite(got.values()[n]) || !has_bound(expected.bound.values()[n]))
      continue;
    all.push_back({0, mark == Mark::kWrong ? 1.0 : 0.0, 0, 0});
    offsets.push_back(n);
  }
  std::vector<ResultElement> elements;
  for (const size_t picked : some_of(all, 6, 3)) {
    const Index n = offsets[picked];
    const Shape at = place_in(got.shape(), n);
    const double value = got.values()[n], right = expected.exact.values()[n];
    // The errors of a row that is too large are too large as well.
    double own = 0, wanted = 0;
    for (Index c = n - at[3]; c < n - at[3] + got.columns(); ++c) {
      own += std::abs(got.values()[c]);
      wanted += std::abs(expected.exact.values()[c]);
    }
    const double rounding = output == kLseIndex ? 0x1p-18 : 2 * unit_roundoff(marks.extent.c.dtype);
    const double gain = own > wanted && wanted > 0 && output != kLseIndex ? own / wanted : 1;
    const double room = 1.5 * gain * expected.bound.values()[n] + rounding * std::abs(value);
    // Many a computation gives the right value, or 0.
    const double bits =
        std::clamp(std::log2(std::min(std::abs(value - right), std::abs(value)) / room), 0.0, 3.0);
    if (std::isfinite(room) && room > 0)
      elements.push_back(
          {{piece, right, value - room, value + room}, output, at, all[picked].is_wrong(), bits});
  }
  return elements;
}

Diagnosis fitting_edit(std::span<const Computation> computations, Slip last) {
  std::deque<EditSearch> searches;
  for (const Computation& computation : computations) {
    if (!searches.emplace_back(computation).has_enough()) searches.pop_back();
  }
  Diagnosis partial;
  for (const Slip slip : std::span(kSlips).first(static_cast<size_t>(last) + 1)) {
    std::vector<EditSearch::Fit> fits;
    for (const EditSearch& search : searches) search.add_fits(slip, fits);
    if (!partial.cause) partial = with_rivals(fits);
    std::erase_if(fits, [](const EditSearch::Fit& fit) { return !fit.spares_right_elements; });
    if (!fits.empty()) return with_rivals(fits);
  }
  if (partial.cause) partial.lines.front() = {"where-it-fails"_id, partial.lines.front()};
  return partial;
}

}  // namespace attncheck
