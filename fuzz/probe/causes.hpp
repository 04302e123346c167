// What the diagnoses of all operations share.
#pragma once

#include <set>

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {

// What `probe` returns, or nothing if the kernel does not come through it.
template <class Probe>
auto unless_cut_short(const Runner& runner, const Probe& probe) -> decltype(probe()) {
  try {
    if (!runner.spoiled()) return probe();
  } catch (const CutShort&) {  // NOLINT(bugprone-empty-catch): a probe that ends otherwise is no evidence
  }
  return {};
}

inline bool is_declared(const Runner& runner, const Case& c) {
  return c.head_dim <= kMaxHeadDim && contradiction(c) == nullptr &&
         undeclared_field(runner.declaration(), c) == nullptr;
}

// Most kernels take only a few head dims and page sizes.
inline Case nearest_declared(const Runner& runner, Case c) {
  const OpDeclaration& declared = runner.declaration().of(c.op);
  const auto move_into = [](const SizeSet& sizes, Index& size) {
    size = sizes.at_least(size).value_or(sizes.at_most(size).value_or(size));
  };
  move_into(declared.head_dims, c.head_dim);
  declared.v_head_dims.ranges.empty() ? void(c.v_head_dim = c.head_dim)
                                      : move_into(declared.v_head_dims, c.v_head_dim);
  if (c.is_paged()) move_into(declared.page_sizes, c.page_size);
  return in_declared_alignment(runner.declaration(), c);
}

// A framework takes seconds over each compile, so the relatives of one failure get only a few.
class Compiles {
 public:
  Compiles(const Runner& runner, const Case& failing)
      : runner_(runner),
        has_odd_scale_(failing.scale.value_or(1) <= 0),
        keys_{compile_key(runner.declaration(), failing)} {}

  void allow_more(size_t count) { most_ += count; }

  bool is_ready(const Case& c) const {
    return !runner_.stays_near() && is_declared(runner_, c) &&
           keys_.contains(compile_key(runner_.declaration(), c));
  }

  bool allow(const Case& c) {
    // The contrast that tells most about such a scale comes last.
    const size_t most = has_odd_scale_ && !c.scale ? most_ + 1 : most_;
    const std::string key = compile_key(runner_.declaration(), c);
    if (keys_.size() < most && is_declared(runner_, c)) keys_.insert(key);
    return keys_.contains(key);
  }

 private:
  const Runner& runner_;
  bool has_odd_scale_;
  size_t most_ = 9;  // with that of the failing case
  std::set<std::string> keys_;
};

inline bool holds_everywhere(const Diagnosis& found) {
  return found.cause && !found.lines[0].is("where-it-fails"_id) && !found.lines[0].is("in-wrong-rows"_id);
}

inline void append(Diagnosis& found, Diagnosis more) {
  if (!found.cause) found.cause = std::move(more.cause);
  std::ranges::move(more.lines, std::back_inserter(found.lines));
}

// The members of a family are told as one.
template <class Evidence>
Statements statements_of(const std::vector<const Hypothesis<Evidence>*>& fitting) {
  Statements lines;
  for (const Hypothesis<Evidence>* hypothesis : fitting) {
    const bool has_kin = hypothesis->family &&
                         std::ranges::count(fitting, hypothesis->family, &Hypothesis<Evidence>::family) > 1;
    const Statement& line = has_kin ? hypothesis->family : hypothesis->what;
    if (std::ranges::count(lines, line) == 0) lines.push_back(line);
  }
  return lines;
}

template <class Evidence>
Statements statements_of(const std::vector<Hypothesis<Evidence>>& fitting) {
  std::vector<const Hypothesis<Evidence>*> each(fitting.size());
  std::ranges::transform(fitting, each.begin(), [](const auto& hypothesis) { return &hypothesis; });
  return statements_of(each);
}

// Those that fit every relative are the better explanation. The others hold only where the kernel fails, so
// no declaration would cover them, and a marginal failure would fit them by chance.
template <class Evidence>
Diagnosis causes_among(const std::vector<Hypothesis<Evidence>>& hypotheses,
                       const Relatives<Evidence>& relatives) {
  std::vector<const Hypothesis<Evidence>*> always, sometimes;
  for (const Hypothesis<Evidence>& hypothesis : hypotheses) {
    if (test_on(hypothesis, relatives.failing) != Outcome::kPass) continue;
    (test_on(hypothesis, relatives.passing) != Outcome::kFail ? always : sometimes).push_back(&hypothesis);
  }
  if (!any_gross(relatives.failing)) sometimes.clear();
  Statements rivals = statements_of(always.empty() ? sometimes : always);
  // Many fits mean that the results cannot tell them apart, as when they are all zero.
  constexpr size_t kMostRivals = 3;
  if (rivals.empty() || rivals.size() > kMostRivals) return {};
  for (Statement& rival : rivals) rival.remedy = always.empty() ? "" : rival.remedy;
  Diagnosis found = rivals[0];
  if (rivals.size() > 1)
    found.lines[0] = with_remedy({"either"_id, with_remedy(rivals[0], "")}, rivals[0].remedy);
  if (always.empty()) found.lines[0] = {"where-it-fails"_id, found.lines[0]};
  for (size_t n = 1; n < rivals.size(); ++n)
    found.lines.push_back(with_remedy({"or"_id, with_remedy(rivals[n], "")}, rivals[n].remedy));
  return found;
}

// Mistakes that give the same results.
inline Diagnosis one_of(std::span<const Statement> rivals) {
  Diagnosis found = rivals.empty() ? Statement() : rivals.front();
  if (rivals.size() > 1) found.lines = {{"either"_id, found.cause}};
  for (size_t n = 1; n < rivals.size(); ++n) found.lines.emplace_back("or"_id, rivals[n]);
  return found;
}

// Of a long list with the plainest first, in which many are the same at small sizes.
template <class Evidence>
Diagnosis plainest_among(const std::vector<Hypothesis<Evidence>>& hypotheses,
                         const Relatives<Evidence>& relatives) {
  constexpr size_t kMostFits = 6;
  std::vector<Hypothesis<Evidence>> always, sometimes;
  for (auto each = hypotheses.begin();
       each != hypotheses.end() && always.size() + sometimes.size() < kMostFits; ++each) {
    if (test_on(*each, relatives.failing) == Outcome::kPass)
      (test_on(*each, relatives.passing) != Outcome::kFail ? always : sometimes).push_back(*each);
  }
  const std::vector<Hypothesis<Evidence>>& fitting = always.empty() ? sometimes : always;
  if (fitting.empty()) return {};
  const Statements all = statements_of(fitting);
  Diagnosis found = one_of(std::span(all).first(std::min<size_t>(all.size(), 3)));
  if (all.size() == 1) found = fitting.front().what;
  if (always.empty()) found.lines[0] = {"where-it-fails"_id, found.lines[0]};
  return found;
}

// A case with the largest sizes that any of them has.
template <class Evidence>
Case at_largest_sizes(const std::vector<Evidence>& failing) {
  Case c = failing.front().subject;
  for (const Evidence& piece : failing) {
    for (Index Case::*size : {&Case::q_len, &Case::kv_len, &Case::head_dim, &Case::v_head_dim})
      c.*size = std::max(c.*size, piece.subject.*size);
  }
  return c;
}

// The same, with the most sequences and heads too.
template <class Evidence>
Case with_most_heads(const std::vector<Evidence>& failing) {
  Case c = at_largest_sizes(failing);
  for (const Evidence& piece : failing) {
    for (Index Case::*size : {&Case::batch, &Case::heads, &Case::kv_heads, &Case::max_position})
      c.*size = std::max(c.*size, piece.subject.*size);
  }
  return c;
}

// The rule for the part of one output that is wrong.
inline Statement wrong_region(size_t output, std::span<const Marks> pieces) {
  const Statement region = region_of(pieces);
  return region ? Statement("wrong-region"_id, kOutputNames[output], region) : region;
}

// The same by comparisons, where no axis has a rule.
inline Statement wrong_elements(size_t output, std::span<const Marks> pieces) {
  const Statement region = region_by_comparisons(pieces);
  return region ? Statement("wrong-region"_id, kOutputNames[output], region) : region;
}

inline Diagnosis located(const Location& location, Diagnosis found = {}) {
  found.lines.insert(found.lines.begin(), location.where);
  return found;
}

}  // namespace attncheck
