// Other merges that a kernel might compute, and the kinds of row that a merge goes wrong on.
#include <numbers>

#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

// From a row's two LSEs as they are given, and what turns them into natural logarithms.
using OtherMerge = std::function<Merged(const MergeProblem&, double a, double b, double to_natural)>;

Merged merged_in(double to_natural, double a, double b) {
  Merged merged = merge_sides(a * to_natural, b * to_natural);
  merged.lse /= to_natural;
  return merged;
}

Hypothesis<MergeEvidence> merges_instead(Statement what, const OtherMerge& merge) {
  return {std::move(what), [merge](const MergeEvidence& piece) {
            const MergeProblem& p = piece.problem;
            PerOutput<Expected> expected = expect(p, piece.results);
            for_each_row(p.out_a.shape(), [&](Index b, Index h, Index t) {
              const double lse_a = p.lse_a(b, h, t, 0), lse_b = p.lse_b(b, h, t, 0);
              if (std::isinf(lse_a) || std::isinf(lse_b)) return;
              const Merged merged = merge(p, lse_a, lse_b, p.lse_in_base_2 ? std::numbers::ln2 : 1);
              expected.lse.exact(b, h, t, 0) = merged.lse;
              for (Index c = 0; c < p.out_a.columns(); ++c) {
                const double exact =
                    merged.weights[0] * p.out_a(b, h, t, c) + merged.weights[1] * p.out_b(b, h, t, c);
                expected.out.exact(b, h, t, c) = exact;
                expected.out.bound(b, h, t, c) =
                    2 * (expected.out.bound(b, h, t, c) + rounding_error(p.dtype, std::abs(exact)));
              }
            });
            return judge_elementwise(p.dtype, expected, piece.results).outcome;
          }};
}

Hypothesis<MergeEvidence> solves_other_merge(Statement what,
                                             const std::function<void(MergeProblem&)>& change) {
  return {std::move(what), [change](const MergeEvidence& piece) {
            MergeProblem other = piece.problem;
            change(other);
            return judge_elementwise(other, piece.results).outcome;
          }};
}

std::vector<Hypothesis<MergeEvidence>> other_merges(bool base_2) {
  using Sides = const MergeProblem&;
  const char* const other_base = base_2 ? "e" : "2";
  const double other_unit = base_2 ? 1 : std::numbers::ln2;
  const auto weighing = [](StatementId what,
                           const std::function<std::array<double, 2>(std::array<double, 2>)>& change) {
    return merges_instead(what, [=](Sides, double a, double b, double unit) {
      const Merged right = merged_in(unit, a, b);
      return Merged{change(right.weights), right.lse};
    });
  };
  const auto returning = [](Statement what,
                            const std::function<double(Sides, double a, double b, double lse)>& lse) {
    return merges_instead(std::move(what), [=](Sides p, double a, double b, double unit) {
      const Merged right = merged_in(unit, a, b);
      return Merged{right.weights, lse(p, a, b, right.lse)};
    });
  };
  using Weights = std::array<double, 2>;
  return {
      solves_other_merge(with_remedy({"lse-base"_id, other_base}, base_2 ? "lse_base=\"e\"" : "lse_base=2"),
                         [=](MergeProblem& p) { p.lse_in_base_2 = !base_2; }),
      merges_instead({"merge-weights-base"_id, other_base},
                     [=](Sides, double a, double b, double unit) {
                       return Merged{merged_in(other_unit, a, b).weights, merged_in(unit, a, b).lse};
                     }),
      returning({"merge-logarithm-base"_id, other_base},
                [=](Sides, double a, double b, double lse) {
                  return std::max(a, b) +
                         (lse - std::max(a, b)) * (base_2 ? std::numbers::ln2 : std::numbers::log2e);
                }),
      returning({"merge-result-base"_id, other_base},
                [=](Sides, double, double, double lse) {
                  return lse * (base_2 ? std::numbers::ln2 : std::numbers::log2e);
                }),
      returning("merge-lse-is-maximum"_id, [](Sides, double a, double b, double) { return std::max(a, b); }),
      returning("merge-lse-lacks-maximum"_id,
                [](Sides, double a, double b, double lse) { return lse - std::max(a, b); }),
      returning({"merge-lse-of-one-side"_id, "lse_a"}, [](Sides, double a, double, double) { return a; }),
      returning({"merge-lse-of-one-side"_id, "lse_b"}, [](Sides, double, double b, double) { return b; }),
      returning({"rounded"_id, "lse"}, [](Sides p, double, double,
                                          double lse) { return round_to(p.dtype, static_cast<float>(lse)); }),
      weighing("merge-weights-swapped"_id,
               [](Weights weights) {
                 return Weights{weights[1], weights[0]};
               }),
      weighing("merge-weights-equal"_id,
               [](Weights) {
                 return Weights{0.5, 0.5};
               }),
      weighing(
          "merge-not-normalised"_id,
          [](Weights weights) {
            return Weights{weights[0] / std::ranges::max(weights), weights[1] / std::ranges::max(weights)};
          }),
      solves_other_merge("merge-inputs-rounded"_id,
                         [](MergeProblem& p) {
                           round_in_place(p.dtype, p.lse_a.values());
                           round_in_place(p.dtype, p.lse_b.values());
                         }),
  };
}

std::vector<Hypothesis<MergeEvidence>> misindexed_sides(const Case& largest) {
  using Sides = std::vector<Tensor<float> MergeProblem::*>;
  std::vector<Hypothesis<MergeEvidence>> list;
  for (const auto& [name, sides] : std::initializer_list<std::pair<const char*, Sides>>{
           {"given-lses", {&MergeProblem::lse_a, &MergeProblem::lse_b}},
           {"lse_a", {&MergeProblem::lse_a}},
           {"lse_b", {&MergeProblem::lse_b}},
           {"out_a", {&MergeProblem::out_a}},
           {"out_b", {&MergeProblem::out_b}},
           {"given-outs", {&MergeProblem::out_a, &MergeProblem::out_b}}}) {
    const Index channels =
        sides.front() == &MergeProblem::out_a || sides.front() == &MergeProblem::out_b ? largest.head_dim : 1;
    for (const Misindexing& each :
         misindexings({largest, kLikeOut, {1, largest.heads, largest.q_len, channels}})) {
      const auto test = [each, members = sides](const MergeEvidence& piece) {
        MergeProblem other = piece.problem;
        const std::vector<Index> sources =
            sources_under(each, {piece.subject, kLikeOut, (other.*members.front()).shape()});
        if (mostly_outside(sources)) return Outcome::kFail;
        for (const auto member : members) take_from(sources, (other.*member).values());
        PerOutput<Expected> expected = expect(other, piece.results);
        // What lies outside the tensor is anyone's guess.
        const Index width = (other.*members.front()).columns(), columns = other.out_a.columns();
        for (Index n = 0; n < std::ssize(sources); ++n) {
          if (sources[n] >= 0) continue;
          expected.lse.bound.values()[n / width] = kInfinity;
          std::ranges::fill(expected.out.bound.values().subspan(n / width * columns, columns), kInfinity);
        }
        return judge_elementwise(other.dtype, expected, piece.results).outcome;
      };
      list.push_back({{"differs"_id, name, Statement("indexed-wrongly"_id, each.how)}, test});
    }
  }
  return list;
}

Outcome merges_other_type(MergeEvidence piece) {
  MergeProblem& p = piece.problem;
  if (p.dtype == DType::kFp32) return Outcome::kFail;
  const DType own = std::exchange(p.dtype, p.dtype == DType::kBf16 ? DType::kFp16 : DType::kBf16);
  for (Tensor<float>* tensor : {&p.out_a, &p.out_b, &piece.results.out}) {
    for (float& value : tensor->values()) value = read_as(p.dtype, own, value);
  }
  return judge_elementwise(p, piece.results).outcome;
}

// Whether out errs by no more than a few roundings of numbers as large as the two sides.
bool errs_by_roundings(const MergeEvidence& piece) {
  const MergeProblem& p = piece.problem;
  PerOutput<Expected> expected = expect(p, piece.results);
  for (size_t n = 0; n < p.out_a.values().size(); ++n) {
    const double size = std::abs(p.out_a.values()[n]) + std::abs(p.out_b.values()[n]);
    if (std::isfinite(size)) expected.out.bound.values()[n] += 3 * rounding_error(p.dtype, size);
  }
  return !judge_elementwise(p.dtype, expected, piece.results).failed();
}

struct RowKind {
  Statement what;
  bool (*has)(double lse_a, double lse_b, bool holds_nan);
};

// The narrowest come first.
std::vector<RowKind> row_kinds() {
  constexpr double kExpLimit = 87;  // of float32, in either direction
  return {{"merge-both-empty"_id, [](double a, double b, bool) { return std::isinf(a) && std::isinf(b); }},
          {"merge-nan-leaks"_id, [](double, double, bool holds_nan) { return holds_nan; }},
          {"merge-plus-inf"_id, [](double a, double b, bool) { return std::max(a, b) == kInfinity; }},
          {{"merge-side-empty"_id, "a"}, [](double a, double, bool) { return std::isinf(a); }},
          {{"merge-side-empty"_id, "b"}, [](double, double b, bool) { return std::isinf(b); }},
          {"merge-one-empty"_id, [](double a, double b, bool) { return std::isinf(a) || std::isinf(b); }},
          {"merge-gap-overflows"_id, [](double a, double b, bool) { return std::abs(a - b) > kExpLimit; }},
          {"merge-exp-overflows"_id,
           [](double a, double b, bool) { return std::abs(std::max(a, b)) > kExpLimit / 2; }},
          {"merge-ties"_id, [](double a, double b, bool) { return a == b; }},
          {"merge-small-side"_id, [](double a, double b, bool) { return std::abs(a - b) > 4; }}};
}

// Whether every wrong row is of that kind, while several others are right.
bool sets_wrong_rows_apart(const RowKind& kind, const Relatives<MergeEvidence>& relatives) {
  Index wrong_elsewhere = 0, right_elsewhere = 0;
  for (const auto* pieces : {&relatives.failing, &relatives.passing}) {
    for (const MergeEvidence& piece : *pieces) {
      const MergeProblem& p = piece.problem;
      const PerOutput<Expected> expected = expect(p, piece.results);
      for_each_row(p.out_a.shape(), [&](Index b, Index h, Index t) {
        if (kind.has(p.lse_a(b, h, t, 0), p.lse_b(b, h, t, 0),
                     std::isnan(p.out_a(b, h, t, 0) * p.out_b(b, h, t, 0))))
          return;
        const auto is_right = [&](const Tensor<float>& got, const Expected& wanted, Index c) {
          return within_bound(got(b, h, t, c), wanted.exact(b, h, t, c), wanted.bound(b, h, t, c));
        };
        bool right = is_right(piece.results.lse, expected.lse, 0);
        for (Index c = 0; c < p.out_a.columns(); ++c)
          right = right && is_right(piece.results.out, expected.out, c);
        ++(right ? right_elsewhere : wrong_elsewhere);
      });
    }
  }
  return wrong_elsewhere == 0 && right_elsewhere >= kSeveralRows;
}

}  // namespace

Statement kind_of_wrong_rows(const Relatives<MergeEvidence>& relatives) {
  for (const RowKind& kind : row_kinds()) {
    if (sets_wrong_rows_apart(kind, relatives)) return kind.what;
  }
  return {};
}

Diagnosis merge_causes(Runner& runner, const Relatives<MergeEvidence>& relatives, size_t output) {
  if (Diagnosis found =
          causes_among(other_merges(relatives.failing.front().problem.lse_in_base_2), relatives);
      found.cause)
    return found;
  const Hypothesis<MergeEvidence> rounds =
      solves_other_merge(with_remedy("merge-weights-rounded"_id, "rounding=\"any\""),
                         [](MergeProblem& p) { p.rounding = Rounding::kAny; });
  if (test_on(rounds, relatives.failing) == Outcome::kPass) return rounds.what;
  if (test_on({"merge-other-16-bit-type"_id, merges_other_type}, relatives.failing) == Outcome::kPass)
    return Statement("merge-other-16-bit-type"_id);
  if (Diagnosis found = plainest_among(misindexed_sides(with_most_heads(relatives.failing)), relatives);
      found.cause)
    return found;
  Diagnosis found = kind_of_wrong_rows(relatives);
  const auto is_finite = [&](const MergeEvidence& piece) {
    return !has_nan(*each_output(piece.results)[output]);
  };
  if (!found.cause || std::ranges::all_of(relatives.failing, is_finite)) {
    Diagnosis read =
        unless_cut_short(runner, [&] { return read_merge_back(runner, relatives.failing, output); });
    // An overflow would have left no rule.
    if (found.cause.is("merge-gap-overflows"_id) && read.cause.is("differs"_id)) return read;
    append(found, std::move(read));
  }
  if (!found.cause && std::ranges::all_of(relatives.failing, errs_by_roundings))
    return Statement("merge-step-rounded"_id);
  return found;
}

}  // namespace attncheck
