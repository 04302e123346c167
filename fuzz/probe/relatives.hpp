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

template <class Evidence>
struct Gatherer {
  using Filter = std::function<bool(const Evidence&)>;

  std::function<std::optional<Evidence>(const Case&)> observe;  // runs the kernel
  std::function<Outcome(const Evidence&)> resemblance;          // kFail for the same failure, kPass for none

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
