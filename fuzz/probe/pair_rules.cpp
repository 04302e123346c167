#include "fuzz/probe/pair_rules.hpp"

#include <deque>

#include "fuzz/case/draws.hpp"
#include "fuzz/probe/pair_traits.hpp"

namespace attncheck {
namespace {

// In a random order, the first few pairs tell whether a trait is worth going on with.
void shuffle_pairs(std::vector<Pair>& pairs) {
  const Draw draw(0, Stream::kRows);
  for (Index n = std::ssize(pairs) - 1; n > 0; --n) std::swap(pairs[n], pairs[draw[n].below(n + 1)]);
}

class RuleSearch {
 public:
  RuleSearch(std::span<const MarkedPairs> pieces, bool in_wrong_sequences) {
    for (const auto& [evidence, marks] : pieces) {
      if (std::ranges::count(marks.values(), Mark::kWrong) == 0) continue;
      const PairLayers& layers = layers_.emplace_back(*evidence);
      bool is_passed_over = false;
      for_each_row(marks.shape(), [&, &all = marks](Index b, Index h, Index i) {
        const Index count = all.heads() * all.rows() * all.columns();
        if (h + i == 0)
          is_passed_over =
              in_wrong_sequences && std::count(all.row(b, 0, 0), all.row(b, 0, 0) + count, Mark::kWrong) == 0;
        if (is_passed_over) return;
        for (Index j = 0; j < all.columns(); ++j) {
          if (all(b, h, i, j) != Mark::kUntold)
            (all(b, h, i, j) == Mark::kWrong ? wrong_ : right_).push_back({&layers, b, h, i, j});
        }
      });
    }
    shuffle_pairs(wrong_);
    shuffle_pairs(right_);
  }

  size_t pairs() const { return wrong_.size() + right_.size(); }

  // Where only the smallest cases fail, many a rule picks out their few pairs.
  bool has_few_places() const {
    return std::ranges::all_of(layers_,
                               [](const PairLayers& each) { return each.c.q_len * each.c.kv_len <= 9; });
  }

  PairRule rule(StatementId verb) const {
    std::vector<Trait> traits = shared(plain_traits(wrong_, verb));
    PairRule plain = exact_rule(traits, 3);
    if (plain.is_exact && plain.clauses.size() <= 1) return plain;
    const auto hider = std::ranges::find_if(traits, [&](const Trait& trait) {
      return trait.what.is("hidden-only-by"_id) && std::ranges::all_of(wrong_, trait.holds) &&
             !std::ranges::all_of(right_, trait.holds);
    });
    const std::optional<Trait> first = hider != traits.end() ? std::optional(*hider) : std::nullopt;
    std::vector<Trait> telling = traits;
    std::erase_if(telling, [](const Trait& trait) { return !trait.is_telling; });
    // The traits of tiles are so many that two of them fit a few cases by chance.
    std::ranges::move(shared(tile_traits(wrong_.front())), std::back_inserter(traits));
    const size_t most = plain.is_exact ? plain.clauses.size() - 1 : layers_.size() >= 4 ? 2 : 1;
    if (PairRule named = first ? exact_rule(traits, 2, &*first) : PairRule(); named.is_exact) return named;
    if (PairRule tiled = exact_rule(traits, most); tiled.is_exact) return tiled;
    if (plain.is_exact) return plain;
    for (const Trait& trait : plain_traits(wrong_, verb)) {
      if (std::ranges::none_of(wrong_, trait.holds) && std::ranges::all_of(right_, trait.holds) &&
          std::ssize(right_) >= 4 * kSeveralRows)
        return {{{"it-is-false-that"_id, trait.what}}, true};
    }
    if (Statements clauses = comparisons(first); !clauses.empty()) {
      if (first) clauses.push_back(first->what);
      return {std::move(clauses), true};
    }
    // Where it needs whole tiles too, few cases show that.
    const auto by_corners = std::ranges::find_if(traits, [&](const Trait& trait) {
      return trait.what.is("corners-visible"_id) && std::ranges::all_of(wrong_, trait.holds) &&
             8 * std::ranges::count_if(right_, trait.holds) < std::ssize(right_);
    });
    if (by_corners != traits.end()) telling.push_back(*by_corners);
    PairRule found;
    for (const Trait& trait : telling) {
      if (wrong_.size() >= 16 &&
          (trait.what.is("hidden-only-by"_id) || !std::ranges::all_of(right_, trait.holds)))
        found.clauses.push_back(trait.what);
    }
    return found;
  }

 private:
  // Among the pairs with that trait.
  Statements comparisons(const std::optional<Trait>& among) const {
    std::vector<Pair> pairs = wrong_;
    std::ranges::copy_if(right_, std::back_inserter(pairs),
                         [&](const Pair& x) { return !among || among->holds(x); });
    std::map<const PairLayers*, size_t> pieces;
    for (const PairLayers& layers : layers_) pieces.emplace(&layers, pieces.size());
    std::vector<Measurement> measurements;
    measurements.reserve(pairs.size());
    for (size_t n = 0; n < pairs.size(); ++n)
      measurements.push_back({pieces[pairs[n].layers], n < wrong_.size() ? 1.0 : 0.0, 0, 0});
    return condition_for(pair_variables(pairs), measurements);
  }

  // Most traits that pass this are shared by all the wrong pairs.
  std::vector<Trait> shared(std::vector<Trait> traits) const {
    const std::span some = std::span(wrong_).first(std::min<size_t>(wrong_.size(), 200));
    std::erase_if(traits, [&](const Trait& trait) { return !std::ranges::all_of(some, trait.holds); });
    return traits;
  }

  // Takes the shared trait that leaves the fewest right pairs, until none is left.
  PairRule exact_rule(const std::vector<Trait>& traits, size_t most_clauses,
                      const Trait* first = nullptr) const {
    constexpr size_t kSample = 3000;
    std::vector<Pair> left = right_;
    PairRule found;
    if (first != nullptr) {
      found.clauses.push_back(first->what);
      std::erase_if(left, std::not_fn(first->holds));
    }
    while (!left.empty() && found.clauses.size() < most_clauses) {
      const bool is_last = found.clauses.size() + 1 == most_clauses;
      const auto is_shared = [&](const Trait& trait) { return std::ranges::all_of(wrong_, trait.holds); };
      auto best = std::ranges::find_if(traits, [&](const Trait& trait) {
        return std::ranges::none_of(left, trait.holds) && is_shared(trait);
      });
      const std::span sample = std::span(left).first(std::min(left.size(), kSample));
      Index fewest = best != traits.end() || is_last ? 0 : std::ssize(sample) * 3 / 4 + 1;
      for (auto trait = traits.begin(); trait != traits.end() && fewest > 0; ++trait) {
        const Index count = std::ranges::count_if(sample, trait->holds);
        if (count < fewest && is_shared(*trait)) std::tie(best, fewest) = std::pair(trait, count);
      }
      if (best == traits.end()) return {};
      found.by_itself = found.clauses.empty() ? best->by_itself : Statement();
      found.clauses.push_back(best->what);
      std::erase_if(left, std::not_fn(best->holds));
    }
    found.is_exact = left.empty();
    return found;
  }

  std::deque<PairLayers> layers_;
  std::vector<Pair> wrong_, right_;
};

}  // namespace

PairRule rule_for_pairs(std::span<const MarkedPairs> pieces, StatementId verb) {
  const RuleSearch everywhere(pieces, false);
  PairRule rule = everywhere.rule(verb);
  if (everywhere.has_few_places() && pieces.size() > 2 && !rule.by_itself) return {};
  if (rule.is_exact) return rule;
  // A fault of one path may spare the sequences that take another.
  const RuleSearch in_some(pieces, true);
  PairRule partial = in_some.pairs() < everywhere.pairs() ? in_some.rule(verb) : PairRule();
  // Two comparisons can be made to fit a few chosen sequences.
  const auto is_comparison = [](const Statement& clause) { return clause.is("infix"_id); };
  if (!partial.is_exact || std::ranges::count_if(partial.clauses, is_comparison) > 1) return rule;
  partial.clauses.emplace_back("in-wrong-sequence"_id);
  partial.by_itself = {};
  return partial;
}

}  // namespace attncheck
