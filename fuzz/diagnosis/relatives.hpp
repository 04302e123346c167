// Gathers the larger cases around a shrunk one.
#pragma once

#include "fuzz/diagnosis/evidence.hpp"
#include "fuzz/diagnosis/growths.hpp"
#include "reference/fields.hpp"

namespace attncheck {

// Each hypothesis costs one run of the reference.
inline bool small_enough(const Case& c) {
  constexpr double kMostWork = 2e7;
  const Index keys = c.op == Op::kRope ? 8 : c.kv_len;
  return static_cast<double>(c.batch * c.heads) * static_cast<double>(c.q_len + 16) *
             static_cast<double>((keys + 16) * (c.head_dim + 32)) <=
         kMostWork;
}

template <class Evidence>
struct Gatherer {
  using Filter = std::function<bool(const Evidence&)>;

  std::function<std::optional<Evidence>(const Case&)> observe;  // runs the kernel
  std::function<Outcome(const Evidence&)> likeness;             // kFail for the same failure, kPass for none

  // A failing relative that `keep` turns down is not grown further.
  Relatives<Evidence> around(Evidence failure, const Filter& keep = {}) const {
    Relatives<Evidence> relatives;
    relatives.failing.push_back(std::move(failure));
    const auto add = [&](const Case& from, const Growth& grow, bool is_contrast) {
      Case c = from;
      grow(c);
      c = canonical(c);
      std::optional<Evidence> piece = c != from && small_enough(c) ? observe(c) : std::nullopt;
      const Outcome outcome = piece ? likeness(*piece) : Outcome::kInconclusive;
      if (outcome == Outcome::kInconclusive) return false;
      const bool kept = outcome == Outcome::kFail && !is_contrast && (!keep || keep(*piece));
      (outcome == Outcome::kPass ? relatives.passing
       : kept                    ? relatives.failing
                                 : relatives.doubtful)
          .push_back(std::move(*piece));
      return kept;
    };
    for (const std::vector<Growth>& ways : growths()) {
      const Case from = relatives.failing.back().subject;
      std::ranges::any_of(ways, [&](const Growth& grow) { return add(from, grow, false); });
    }
    const Case largest = relatives.failing.back().subject;
    // If the case could not be grown, other seeds give the right rows that a cause is weighed against.
    const auto vary = [&](const Growth& grow, bool is_contrast) {
      Case from = largest;
      for (Index rows = 0; rows < kSeveralRows; rows += from.batch * from.heads * from.q_len) {
        const size_t passed = relatives.passing.size();
        add(from, grow, is_contrast);
        if (relatives.passing.size() == passed) break;
        from.seed = from.seed % 1000 + 1;
      }
    };
    for (const Growth& grow : other_values()) vary(grow, false);
    for (const Growth& grow : contrasts()) vary(grow, true);
    return relatives;
  }
};

}  // namespace attncheck
