#include "fuzz/probe/elementwise.hpp"

#include <ranges>

#include "fuzz/case/priming.hpp"
#include "fuzz/inputs/elementwise.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/edit_search.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/relatives.hpp"

namespace attncheck {
namespace {

using Ways = std::vector<Enlargement>;  // to one end; the first that still fails is taken

Ways adding_to(Index Case::*size, std::initializer_list<Index> amounts) {
  Ways ways;
  for (const Index amount : amounts) ways.emplace_back([=](Case& c) { c.*size += amount; });
  return ways;
}

Ways more_pairs(std::initializer_list<Index> amounts) {
  Ways ways;
  for (const Index amount : amounts) {
    ways.emplace_back([=](Case& c) {
      c.head_dim += amount;
      if (c.rotary_dim) *c.rotary_dim += amount;
    });
  }
  // Where the head dims are listed.
  ways.emplace_back(
      [](Case& c) { c.rotary_dim = c.rotary_dim ? std::optional(*c.rotary_dim + 16) : std::nullopt; });
  return ways;
}

std::vector<Ways> elementwise_enlargements() {
  return {
      more_pairs({6, 8, 16, 64}),
      adding_to(&Case::q_len, {6, 16, 64}),
      // First, because positions that count up may fail only while they wrap.
      {[](Case& c) { c.positions = c.positions == Positions::kNone ? c.positions : Positions::kRandom; }},
      adding_to(&Case::max_position, {37}),
      {[](Case& c) {
        c.heads += 2 * (c.heads / c.kv_heads);
        c.kv_heads += 2;
      }},
      adding_to(&Case::batch, {2}),
      {[](Case& c) { c.values = Values::kNormal; }},
      more_pairs({18, 32}),
      {[](Case& c) { c.theta = c.theta == 10'000 ? 500'000 : 10'000; },
       [](Case& c) { c.theta *= c.theta < 1'000'000 ? 4 : 1; }},
      {[](Case& c) { c.lse_values = c.lse_values == LseValues::kEqual ? LseValues::kNormal : c.lse_values; }},
      {[](Case& c) { c.heads += c.heads > c.kv_heads ? 2 * c.kv_heads : 0; }}};
}

// Cases that a true cause must not condemn if they pass.
std::vector<Enlargement> elementwise_contrasts() {
  return {[](Case& c) { c.empty_sides = EmptySides::kNone; },
          [](Case& c) { c.empty_sides = EmptySides::kEither; },
          [](Case& c) { c.lse_values = LseValues::kNormal; }, [](Case& c) { c.rotary_dim.reset(); },
          [](Case& c) { c.max_position = std::min(c.max_position, c.q_len); }};
}

template <class Problem>
std::optional<size_t> first_wrong(const Observed<Problem>& piece) {
  const PerOutput<Expected> expected = expect(piece.problem, piece.results);
  for (const size_t output : kElementwiseOutputs) {
    if (judge_output(piece.problem.dtype, output, *each_output(expected)[output], piece.results) ==
        Outcome::kFail)
      return output;
  }
  return std::nullopt;
}

template <class Problem>
Relatives<Observed<Problem>> relatives_of(Runner& runner, Observed<Problem> failure, size_t output) {
  constexpr Index kLargestTable = 1 << 20;
  Compiles compiles(runner, failure.subject);
  Relatives<Observed<Problem>> relatives;
  relatives.failing.push_back(std::move(failure));
  const auto add = [&](const Case& from, const Enlargement& change, bool is_contrast) {
    Case c = from;
    change(c);
    c = canonical(c);
    if (c == from || !small_enough(c) || c.table_elements() > kLargestTable || !is_declared(runner, c) ||
        !compiles.allow(c))
      return false;
    return unless_cut_short(runner, [&] {
      Observed<Problem> piece{c, problem_for<Problem>(runner.declaration(), c), {}};
      piece.results = runner.call(c, piece.problem).results;
      const std::optional<size_t> wrong = first_wrong(piece);
      const bool is_alike = wrong && is_gradient(*wrong) == is_gradient(output) && !is_contrast;
      (is_alike ? relatives.failing
       : wrong  ? relatives.doubtful
                : relatives.passing)
          .push_back(std::move(piece));
      return is_alike;
    });
  };
  const Case shrunk = relatives.failing.front().subject;
  for (const Ways& ways : elementwise_enlargements())
    std::ranges::any_of(ways, [&](const Enlargement& change) {
      return add(relatives.failing.back().subject, change, false);
    });
  const auto grown = std::ssize(relatives.failing);
  for (const Enlargement& change : elementwise_contrasts())
    add(relatives.failing.back().subject, change, true);
  for (const Enlargement& change : stretches()) add(shrunk, change, false);
  const Gatherer<Observed<Problem>> gatherer{
      [&](const Case& c) {
        return unless_cut_short(runner, [&]() -> std::optional<Observed<Problem>> {
          Observed<Problem> piece{c, problem_for<Problem>(runner.declaration(), c), {}};
          piece.results = runner.call(c, piece.problem).results;
          return piece;
        });
      },
      [&](const Observed<Problem>& piece) {
        const std::optional<size_t> wrong = first_wrong(piece);
        return !wrong                                       ? Outcome::kPass
               : is_gradient(*wrong) == is_gradient(output) ? Outcome::kFail
                                                            : Outcome::kInconclusive;
      },
      [&](const Case& c) { return c.table_elements() <= kLargestTable && compiles.is_ready(c); },
      std::bind_front(nearest_declared, std::cref(runner))};
  relatives.add(gatherer.scattered(relatives.failing));
  // The largest stays the last.
  std::rotate(relatives.failing.begin() + 1, relatives.failing.begin() + grown, relatives.failing.end());
  return relatives;
}

// Whether the wrong tokens are just those whose positions lie in one range.
Statement wrong_positions(std::span<const RopeQkEvidence> failing, std::span<const Marks> marks,
                          size_t output) {
  std::set<Index> wrong, right;
  for (size_t piece = 0; piece < failing.size(); ++piece) {
    const Tensor<Mark>& own = marks[piece].marks;
    for_each_row(own.shape(), [&](Index b, Index h, Index t) {
      const Mark worst = std::ranges::max(std::span(own.row(b, h, t), static_cast<size_t>(own.columns())));
      if (worst != Mark::kUntold)
        (worst == Mark::kWrong ? wrong : right).insert(failing[piece].problem.position(b, t));
    });
  }
  if (wrong.empty() || std::ssize(right) < kSeveralRows ||
      right.lower_bound(*wrong.begin()) != right.upper_bound(*wrong.rbegin()))
    return {};
  const bool is_open = *wrong.rbegin() > *right.rbegin();
  const Statement which = is_open ? Statement("from-on"_id, Statement("value"_id, *wrong.begin()))
                                  : Statement("below"_id, Statement("value"_id, *wrong.rbegin() + 1));
  return is_open || *wrong.begin() < *right.begin()
             ? Statement("wrong-region"_id, kOutputNames[output],
                         Statement("those-which"_id, "position", which))
             : Statement();
}

Unwritten unwritten_for(const Declaration& declaration, const Case& c) {
  if (c.in_place) return Unwritten::kNever;
  if (declaration.zeroed_outputs) return Unwritten::kZero;
  // On the CPU, PyTorch's NaN in BF16 has the bits of the poison.
  return declaration.in_python && !declaration.on_gpu && c.dtype == DType::kBf16 ? Unwritten::kPoisonOrNan
                                                                                 : Unwritten::kPoison;
}

// NaN from outside a tensor fits nothing, so the search is made again with zeros there.
template <class Problem, class Causes>
Diagnosis with_zeros_outside(Runner& runner, Relatives<Observed<Problem>> relatives, size_t output,
                             const Causes& causes) {
  const auto spoilt = std::ranges::find_if(
      relatives.failing, [&](const auto& piece) { return has_nan(*each_output(piece.results)[output]); });
  const std::vector<std::string> names =
      spoilt == relatives.failing.end()
          ? std::vector<std::string>()
          : sources_of_nan(runner, spoilt->subject.op, &spoilt->problem, [&] {
              const Results results = runner.call(spoilt->subject, spoilt->problem).results;
              return *each_output(results)[output];
            });
  if (names.empty()) return {};
  const Cleared cleared(runner, names);
  for (Observed<Problem>& piece : relatives.failing)
    piece.results = runner.call(piece.subject, piece.problem).results;
  std::erase_if(relatives.failing, [](const auto& piece) { return !first_wrong(piece); });
  // Where the kernel reads nothing but those zeros, any index that leads outside would fit.
  const auto has_wrong_number = [&](const Observed<Problem>& piece) {
    const std::vector marks = marks_in<Problem>({&piece, 1}, output);
    const std::span got = each_output(piece.results)[output]->values();
    return std::ranges::any_of(std::views::iota(size_t{0}, got.size()), [&](size_t n) {
      return marks.front().marks.values()[n] == Mark::kWrong && got[n] != 0;
    });
  };
  Diagnosis found = std::ranges::any_of(relatives.failing, has_wrong_number)
                        ? causes(relatives, output)
                        : without_cause(wrong_region(output, marks_in<Problem>(relatives.failing, output)));
  append(found, nan_from_outside(names));
  return found;
}

Diagnosis or_edited(Diagnosis found, const std::function<Diagnosis()>& search) {
  Diagnosis edit = is_rule(found) ? Diagnosis() : search();
  // What sets the wrong rows apart still tells where a partial edit applies.
  if (edit.cause && !holds_everywhere(edit) && found.cause && !is_effect(found))
    edit.lines.insert(edit.lines.begin(), found.lines.front());
  return std::move(edit.cause ? edit : found);
}

template <class Problem, class Causes, class Stale>
Diagnosis explained(Runner& runner, Observed<Problem> failure, const Causes& causes, const Stale& stale) {
  const Case c = failure.subject;
  const Declaration& declaration = runner.declaration();
  const size_t output = first_wrong(failure).value();
  const Location location = locate(failure.results, expect(failure.problem, failure.results),
                                   kElementwiseOutputs, unwritten_for(declaration, c));
  if (!small_enough(c) || c.calls > 1 || (location.unwritten && c.primed)) return located(location);
  if (c.primed)
    return located(location,
                   stale(failure, problem_for<Problem>(declaration, priming_case(c, declaration)), output));

  const Relatives relatives = relatives_of(runner, std::move(failure), output);
  const std::vector marks = marks_in<Problem>(relatives.failing, output);
  Statement region = wrong_region(output, marks);
  if (!region) region = wrong_elements(output, marks);
  if constexpr (std::is_same_v<Problem, RopeQkProblem>) {
    if (!region) region = wrong_positions(relatives.failing, marks, output);
  } else {
    if (!region && location.unwritten) region = kind_of_wrong_rows(relatives);
  }
  if (location.unwritten) return located(location, without_cause(region));
  const Statement stray = unless_cut_short(runner, [&] {
    return find_stray_read(runner, c.op, &relatives.failing.front().problem, kOutputNames[output], [&] {
      return std::ranges::none_of(relatives.failing, [&](const Observed<Problem>& piece) {
        return judge_elementwise(piece.problem, runner.call(piece.subject, piece.problem).results).failed();
      });
    });
  });
  Diagnosis found =
      stray ? Diagnosis(stray)
            : unless_cut_short(runner, [&] { return with_zeros_outside(runner, relatives, output, causes); });
  if (found.lines.empty()) found = causes(relatives, output);
  if (found.lines.empty()) {
    found = without_cause(region);
    found.lines.emplace_back("unknown-cause"_id);
  }
  return located(location, found);
}

}  // namespace

template <>
RopeQkProblem problem_for(const Declaration& /*declaration*/, const Case& c) {
  return build_rope_qk(c);
}

template <>
MergeProblem problem_for(const Declaration& declaration, const Case& c) {
  MergeProblem problem = build_merge(c);
  problem.may_return_plus_inf = declaration.merge.empty_lse == ATTNCHECK_EMPTY_LSE_PLUS_INF;
  return problem;
}

Outcome judge_output(DType type, size_t output, Expected expected, const Results& results) {
  PerOutput<Expected> wanted;
  Results alone;
  *each_output(wanted)[output] = std::move(expected);
  *each_output(alone)[output] = *each_output(results)[output];
  return judge_elementwise(type, wanted, alone).outcome;
}

Diagnosis explain_elementwise(Runner& runner, RopeQkEvidence failure) {
  return explained(
      runner, std::move(failure),
      [&](const Relatives<RopeQkEvidence>& relatives, size_t output) {
        return or_edited(rope_qk_causes(runner, relatives, output),
                         [&] { return edit_of_rotation(relatives, output); });
      },
      stale_rotation);
}

Diagnosis explain_elementwise(Runner& runner, MergeEvidence failure) {
  return explained(
      runner, std::move(failure),
      [&](const Relatives<MergeEvidence>& relatives, size_t output) {
        return or_edited(merge_causes(runner, relatives, output), [&] { return edit_of_merge(relatives); });
      },
      [](const auto&, const auto&, size_t) { return Statement(); });
}

}  // namespace attncheck
