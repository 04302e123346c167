#include "fuzz/probe/edit_search.hpp"

#include "fuzz/case/draws.hpp"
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

  EditSearch(const Computation& computation, Index& work_left)
      : computation_(computation),
        work_left_(work_left),
        algorithm_(computation.text, inputs_of(computation)) {
    for (size_t n = 0; n < computation.elements.size(); ++n) {
      const ResultElement& x = computation.elements[n];
      results_.push_back(algorithm_.variable_named(computation.results.empty() ? kOutputNames[x.output]
                                                                               : computation.results[n]));
      // The algorithm may not cover an element, as that of an empty row.
      if (std::isnan(x.right) ||
          2 * std::abs(value_under(algorithm_.code(), 0, n) - x.right) <= x.most - x.least)
        (x.is_faulty ? wrong_ : right_).push_back(n);
    }
    std::ranges::stable_sort(wrong_, {}, [&](size_t n) {
      return std::pair(computation.elements[n].bits < (computation.is_exact ? 3 : 1), terms_of(n));
    });
    std::map<size_t, std::vector<size_t>> pieces;
    for (const size_t n : wrong_) {
      pieces[computation.elements[n].piece].push_back(n);
      bits_ += computation.elements[n].bits;
    }
    // Neighbours are alike, and would seldom refute an edit that the first does not.
    std::ranges::sort(right_, {},
                      [](size_t n) { return Draw(0, Stream::kRows)[static_cast<Index>(n)].bits(); });
    for (auto& [piece, elements] : pieces) wrong_by_piece_.push_back(std::move(elements));
  }

  bool needs_an_edit() const {
    return !wrong_.empty() && variants_for(algorithm_.code(), computation_.is_exact).empty();
  }

  void add_fits(Slip slip, bool may_vary, std::vector<Fit>& fits) const {
    constexpr size_t kMostTermsForMany = 300, kMostFits = 24;
    if (slip > Slip::kMistaken && terms_of(wrong_.front()) > kMostTermsForMany) return;
    // A few bits more than it takes to number those edits, with their variants.
    const double spare_bits = bits_ - (slip == Slip::kOmitted ? 16 : slip == Slip::kMistaken ? 20 : 32);
    if (spare_bits < (may_vary ? 16 : 0) || wrong_by_piece_.size() < 3 ||
        (may_vary && !computation_.is_exact))
      return;
    const size_t end = fits.size() + kMostFits;
    for_each_edit(algorithm_, slip, computation_.is_plausible, [&](const Code& code) {
      const std::vector<size_t> variants =
          fits.size() < end && work_left_ > 0 ? variants_for(code, may_vary) : std::vector<size_t>();
      if (variants.empty()) return;
      const auto is_spared = [&](size_t n) {
        return std::ranges::none_of(variants, [&](size_t variant) { return gives(code, variant, n); });
      };
      const bool is_whole = variants.size() == 1 ? gives_nearly_all(code, variants[0], right_)
                                                 : std::ranges::none_of(right_, is_spared);
      const auto is_often_spared = [&] {
        const size_t step = 1 + right_.size() / 200;
        size_t missed = 0;
        for (size_t n = 0; n < right_.size(); n += step) missed += is_spared(right_[n]) ? step : 0;
        return 4 * missed > right_.size();
      };
      // Exact numbers are few, and a wrong edit gives some by chance.
      if (!is_whole && (spare_bits < 12 || (computation_.is_exact && is_often_spared()))) return;
      fits.push_back({{"edited"_id, edit_in(algorithm_, code), computation_.variants[variants.front()].name},
                      std::ranges::mismatch(algorithm_.code(), code).in1 - algorithm_.code().begin(),
                      is_whole});
    });
  }

 private:
  // Those under which the code gives the wrong elements: one, or if `may_vary` a few. A kernel may choose its
  // tiles by the call.
  std::vector<size_t> variants_for(const Code& code, bool may_vary) const {
    constexpr size_t kMostVariants = 3;
    std::vector<size_t> starters, whole;
    std::span<const size_t> refuting;
    for (size_t n = 0; n < computation_.variants.size(); ++n) {
      if (!computation_.variants[n].choose && std::ranges::equal(tile_ends(n, wrong_.front()), refuting))
        continue;
      if (gives(code, n, wrong_.front())) {
        starters.push_back(n);
      } else {
        refuting = tile_ends(n, wrong_.front());
      }
    }
    std::ranges::copy_if(starters, std::back_inserter(whole),
                         [&](size_t n) { return gives_nearly_all(code, n, wrong_); });
    const auto best =
        std::ranges::find_if(whole, [&](size_t n) { return gives_nearly_all(code, n, right_); });
    if (!whole.empty()) return {best != whole.end() ? *best : whole.front()};
    if (starters.empty() || !may_vary) return {};
    std::vector<size_t> chosen;
    for (std::vector left = wrong_by_piece_; !left.empty();) {
      const auto gives_piece = [&](size_t n) {
        return [&, n](const std::vector<size_t>& piece) { return gives_nearly_all(code, n, piece); };
      };
      Index most = 0;
      chosen.emplace_back();
      for (size_t n = 0; n < computation_.variants.size() && chosen.size() <= kMostVariants; ++n) {
        const Index count = gives_piece(n)(left.front()) ? std::ranges::count_if(left, gives_piece(n)) : 0;
        if (count > most) std::tie(most, chosen.back()) = std::pair(count, n);
      }
      if (most == 0) return {};
      std::erase_if(left, gives_piece(chosen.back()));
    }
    return chosen;
  }

  // The algorithm knows nothing of underflow, or of the roundings of a wrong step.
  size_t most_misses(size_t elements) const { return computation_.is_exact ? 0 : elements / 24; }

  size_t terms_of(size_t element) const { return computation_.numbers[element].front().size(); }

  std::span<const size_t> tile_ends(size_t variant, size_t element) const {
    static constexpr std::array<size_t, 1> kOneTerm{1};
    const auto& all = computation_.variants[variant].tile_ends;
    return all.empty() ? std::span<const size_t>(kOneTerm) : all[element];
  }

  double value_under(const Code& code, size_t variant, size_t element) const {
    work_left_ -= 1 + static_cast<Index>(terms_of(element) / 12);
    Numbering& numbers = computation_.numbers[element];
    if (const auto& choose = computation_.variants[variant].choose) choose(numbers);
    return algorithm_.run(code, numbers, tile_ends(variant, element), results_[element]).value_or(NAN);
  }

  bool gives(const Code& code, size_t variant, size_t element) const {
    return computation_.elements[element].allows(value_under(code, variant, element));
  }

  bool gives_nearly_all(const Code& code, size_t variant, std::span<const size_t> elements) const {
    size_t misses = 0;
    for (size_t n = 0; n < elements.size(); ++n) {
      if (!gives(code, variant, elements[n]) && ++misses > std::min(1 + n / 8, most_misses(elements.size())))
        return false;
    }
    return true;
  }

  const Computation& computation_;
  Index& work_left_;
  Algorithm algorithm_;
  std::vector<size_t> results_, wrong_, right_;
  std::vector<std::vector<size_t>> wrong_by_piece_;
  double bits_ = 0;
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
  constexpr size_t kTried = 100, kWrong = 6, kRight = 3;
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
  for (const size_t picked : some_of(all, kTried, kRight)) {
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
  // Under a wide bound, only the largest errors tell anything.
  const auto right = std::ranges::find(elements, false, &ResultElement::is_faulty);
  std::ranges::stable_sort(elements.begin(), right, std::greater{}, &ResultElement::bits);
  elements.erase(elements.begin() + std::min<ptrdiff_t>(kWrong, right - elements.begin()), right);
  return elements;
}

Diagnosis fitting_edit(std::span<const Computation> computations, Slip last) {
  // In runs on a few terms, which take a microsecond or two.
  Index work_left = last <= Slip::kMistaken ? 2'000'000 : 4'000'000;
  std::deque<EditSearch> searches;
  for (const Computation& computation : computations) {
    if (!searches.emplace_back(computation, work_left).needs_an_edit()) searches.pop_back();
  }
  Diagnosis partial;
  for (const bool may_vary : {false, true}) {
    for (const Slip slip : std::span(kSlips).first(static_cast<size_t>(last) + 1)) {
      std::vector<EditSearch::Fit> fits;
      for (const EditSearch& search : searches) search.add_fits(slip, may_vary, fits);
      if (!partial.cause) partial = with_rivals(fits);
      std::erase_if(fits, [](const EditSearch::Fit& fit) { return !fit.spares_right_elements; });
      if (!fits.empty()) return with_rivals(fits);
    }
  }
  if (partial.cause) partial.lines.front() = {"where-it-fails"_id, partial.lines.front()};
  return partial;
}

}  // namespace attncheck
