// Gathers the larger cases around a shrunk one.
#pragma once

#include "fuzz/case/operation.hpp"
#include "fuzz/probe/enlargements.hpp"
#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// Each hypothesis costs one run of the reference.
inline bool small_enough(const Case& c) { return plain_work(c, 16) <= 2e7; }

// Up to this, a case is still read back by itself.
constexpr double kMostReadWork = 6e7;

// A rule in terms of whole sequences or heads gets only a few readings from each case.
constexpr Index kFewRounds = 10, kManyRounds = 32;

template <class Evidence>
struct Gatherer {
  using Filter = std::function<bool(const Evidence&)>;

  std::function<std::optional<Evidence>(const Case&)> observe;  // runs the kernel
  std::function<Outcome(const Evidence&)> resemblance;          // kFail for the same failure, kPass for none
  std::function<bool(const Case&)> is_ready{};                  // declared, and in need of no compile
  std::function<Case(Case)> nearest_declared = [](Case c) { return c; };
  Index rounds = kFewRounds;  // of scattered cases

  // A failing relative that `keep` turns down is not grown further.
  Relatives<Evidence> around(Evidence failure, const Filter& keep = {}) const {
    Relatives<Evidence> relatives;
    relatives.failing.push_back(std::move(failure));
    const auto add = [&](const Case& from, const Enlargement& grow, bool is_contrast) {
      Case c = from;
      grow(c);
      c = canonical(c);
      std::optional<Evidence> piece = c != from && small_enough(c) ? observe(c) : std::nullopt;
      const Outcome outcome = piece ? resemblance(*piece) : Outcome::kInconclusive;
      if (outcome == Outcome::kInconclusive) return false;
      const bool kept = outcome == Outcome::kFail && !is_contrast && (!keep || keep(*piece));
      (outcome == Outcome::kPass ? relatives.passing
       : kept                    ? relatives.failing
                                 : relatives.doubtful)
          .push_back(std::move(*piece));
      return kept;
    };
    for (const std::vector<Enlargement>& ways : enlargements()) {
      const Case from = relatives.failing.back().subject;
      std::ranges::any_of(ways, [&](const Enlargement& grow) { return add(from, grow, false); });
    }
    const Case largest = relatives.failing.back().subject;
    // If the case could not be grown, other seeds give the right rows that a cause is weighed against.
    const auto vary = [&](const Enlargement& grow, bool is_contrast) {
      Case from = largest;
      for (Index rows = 0; rows < kSeveralRows; rows += from.batch * from.heads * from.q_len) {
        const size_t passed = relatives.passing.size();
        add(from, grow, is_contrast);
        if (relatives.passing.size() == passed) break;
        from.seed = from.seed % 1000 + 1;
      }
    };
    for (const Enlargement& grow : other_values()) vary(grow, false);
    for (const Enlargement& grow : contrasts()) vary(grow, true);
    return relatives;
  }

  // Those cases that these changes make of one.
  Relatives<Evidence> changed(const Case& from, const std::vector<Enlargement>& changes) const {
    Relatives<Evidence> relatives;
    for (const Enlargement& change : changes) add_changed(from, change, relatives);
    return relatives;
  }

  // With several tiles of queries and keys, on which alone a mistake of tiles differs from its rivals.
  Relatives<Evidence> wide(std::span<const Evidence> failing) const {
    Case shrunk = failing.front().subject;
    const auto grown = std::ranges::find_if(failing.rbegin(), failing.rend(), [&](const Evidence& piece) {
      const Case& c = piece.subject;
      return c.batch == shrunk.batch && c.heads == shrunk.heads && c.mesh == shrunk.mesh &&
             c.values == shrunk.values && c.kv_len < shrunk.kv_len + 64;
    });
    Case larger = grown->subject;
    if (std::ranges::any_of(failing,
                            [](const Evidence& piece) { return piece.subject.values == Values::kNormal; }))
      larger.values = shrunk.values = Values::kNormal;
    Relatives<Evidence> relatives;
    std::vector<Case> starts;  // the widest, and the first that fails
    for (const Enlargement& grow : over_several_tiles()) {
      const bool fails = add_changed(larger, grow, relatives) || add_changed(shrunk, grow, relatives);
      if (starts.empty() && !fails && !relatives.passing.empty())
        starts.push_back(relatives.passing.front().subject);
      if (!fails) continue;
      starts.push_back(relatives.failing.front().subject);
      break;
    }
    for (const Case& from : starts) {
      for (const Enlargement& change : other_edges()) add_changed(from, change, relatives);
    }
    return relatives;
  }

  // Cases in which no two sizes or settings are alike but by chance, so that a rule can be told from those
  // that only agree with it. The changes after which the case has passed are made one at a time.
  Relatives<Evidence> scattered(std::span<const Evidence> failing) const {
    constexpr Index kAttempts = 3;
    constexpr size_t kMostPassing = 12;
    Case shrunk = failing.front().subject;
    if (std::ranges::any_of(failing,
                            [](const Evidence& piece) { return piece.subject.values == Values::kNormal; }))
      shrunk.values = Values::kNormal;
    const double most_work = std::max(6e6, 3 * plain_work(shrunk, 16));
    const std::vector<Scattering> ways = scatterings(shrunk.op);
    std::vector<uint8_t> is_delicate(ways.size());
    Relatives<Evidence> relatives;
    Case from = shrunk;
    for (Index round = 0; round < rounds; ++round) {
      const Draw draw(round, Stream::kRows);
      std::optional<Evidence> last;
      const auto changed = [&](Case c, size_t way, Index attempt = 0) {
        const Case before = c;
        ways[way](c, shrunk, draw[static_cast<Index>(way + attempt * ways.size())]);
        c = canonical(nearest_declared(c));
        return small_enough(c) && plain_work(c, 16) <= most_work && is_ready(c) ? c : before;
      };
      const auto still_fails = [&](const Case& c) {
        std::optional<Evidence> piece = c != from ? observe(c) : std::nullopt;
        const Outcome outcome = piece ? resemblance(*piece) : Outcome::kInconclusive;
        if (outcome == Outcome::kFail) {
          std::tie(from, last) = std::pair(c, std::move(piece));
        } else if (outcome == Outcome::kPass && relatives.passing.size() < kMostPassing) {
          relatives.passing.push_back(std::move(*piece));
        }
        return outcome == Outcome::kFail || c == from;
      };
      // The changes take turns to come first, so that each gets the room at times.
      Case c = from;
      for (size_t n = 0; n < ways.size(); ++n) {
        const size_t way = (n + 3 * static_cast<size_t>(round)) % ways.size();
        if (!is_delicate[way]) c = changed(c, way);
      }
      // A kernel that compiles for each size has none to spare.
      if (round == 0 && c == from) break;
      c.seed = round + 1;
      const bool holds = still_fails(c);
      for (size_t way = 0; way < ways.size(); ++way) {
        // A size that fails only at some values would otherwise keep a single one, and pass for a constant.
        for (Index attempt = 0;
             attempt < kAttempts && (!holds || is_delicate[way]) && !still_fails(changed(from, way, attempt));
             ++attempt)
          is_delicate[way] = 1;
      }
      if (last) relatives.failing.push_back(std::move(*last));
    }
    return relatives;
  }

  // Returns whether it fails.
  bool add_changed(const Case& from, const Enlargement& change, Relatives<Evidence>& relatives) const {
    Case c = from;
    change(c);
    c = canonical(c);
    std::optional<Evidence> piece = c != from && small_enough(c) ? observe(c) : std::nullopt;
    const Outcome outcome = piece ? resemblance(*piece) : Outcome::kInconclusive;
    if (outcome != Outcome::kInconclusive)
      (outcome == Outcome::kFail ? relatives.failing : relatives.passing).push_back(std::move(*piece));
    return outcome == Outcome::kFail;
  }
};

}  // namespace attncheck
