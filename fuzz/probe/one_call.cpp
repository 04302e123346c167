// Each hypothesis costs a run of the reference, so it meets the worst row first, and then a sample of rows.
#include "fuzz/probe/one_call.hpp"

#include <set>

#include "fuzz/case/feature.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/signs.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

struct WrongRow {
  double severity;
  Index b, h, i;
};

// The worst first.
std::vector<WrongRow> ranked_wrong_rows(const AttentionEvidence& failure, size_t output) {
  const Tensor<float>& got = *each_output(failure.results)[output];
  const Expected& expected = *each_output(failure.expected)[output];
  const std::span sampled = judged_rows(failure.problem, output);
  std::vector<WrongRow> rows;
  for_each_row(expected.exact.shape(), [&](Index b, Index h, Index r) {
    WrongRow row{0, b, h, sampled.empty() ? r : sampled[r]};
    for (Index c = 0; c < got.columns(); ++c) {
      const double value = got(b, h, row.i, c), exact = expected.exact(b, h, r, c),
                   bound = expected.bound(b, h, r, c);
      if (within_bound(value, exact, bound)) continue;
      row.severity =
          std::max(row.severity, std::isfinite(value) ? std::abs(value - exact) / bound : kInfinity);
    }
    if (row.severity > 0) rows.push_back(row);
  });
  std::ranges::stable_sort(rows, std::greater{}, &WrongRow::severity);
  return rows;
}

// Whether the results are those of the changed problem, by the bound that they failed.
Hypothesis<AttentionEvidence> solves_closely(const Mistake& mistake) {
  const auto test = [roughly = solves_instead(mistake).test,
                     change = mistake.change](const AttentionEvidence& piece) {
    // On long rows that may be inconclusive.
    if (roughly(piece) == Outcome::kFail) return Outcome::kFail;
    AttentionProblem other = piece.problem;
    change(other);
    other.d_out = {};
    const Results forward{piece.results.out, piece.results.lse};
    const PerOutput<Expected> expected = expect_probable(other, piece.conventions, forward);
    // Anything fits where there is no bound.
    const auto bounded = [](const Expected& out) {
      return std::ranges::count_if(out.bound.values(), has_bound);
    };
    return bounded(expected.out) < bounded(piece.expected.out) ? Outcome::kInconclusive
                                                               : judge_fit(other, expected, forward);
  };
  return {mistake.what, test, mistake.family};
}

struct ScaleFit {
  double factor = 1;
  double explained = 0;  // its share of the squared errors, each measured in its bound
};

// Gauss-Newton steps, on O and LSE.
ScaleFit fitted_scale(const AttentionEvidence& piece) {
  constexpr double kStep = 0x1p-10;
  AttentionProblem other = piece.problem;
  other.d_out = other.d_lse = {};
  const auto expected_at = [&](double factor) {
    other.scale = static_cast<float>(piece.problem.scale * factor);
    return expect(other, piece.conventions);
  };
  ScaleFit found;
  double first_errors = 0;
  for (int round = 0; round < 12; ++round) {
    const PerOutput<Expected> here = expected_at(found.factor),
                              further = expected_at(found.factor * (1 + kStep));
    LeastSquares fit, errors;
    for (const size_t output : {kOutIndex, kLseIndex}) {
      const std::span got = each_output(piece.results)[output]->values();
      const std::span exact = each_output(here)[output]->exact.values();
      const std::span moved = each_output(further)[output]->exact.values();
      const std::span bound = each_output(piece.expected)[output]->bound.values();
      for (size_t n = 0; n < got.size(); ++n) {
        fit.add(got[n] - exact[n], (moved[n] - exact[n]) / kStep, bound[n]);
        errors.add(got[n] - exact[n], got[n] - exact[n], bound[n]);
      }
    }
    if (round == 0) first_errors = errors.length;
    found.explained = first_errors > 0 ? 1 - errors.length / first_errors : 0;
    found.factor *= std::clamp(1 + fit.multiple(), 0.5, 2.0);
    if (std::abs(fit.multiple()) < 0x1p-22) break;
  }
  return found;
}

double fitted_result_factor(const AttentionEvidence& piece, size_t output) {
  const Expected& expected = *each_output(piece.expected)[output];
  const std::span got = each_output(piece.results)[output]->values();
  LeastSquares fit;
  for (size_t n = 0; n < got.size(); ++n)
    fit.add(got[n], expected.exact.values()[n], expected.bound.values()[n]);
  return fit.multiple();
}

class OneCall {
 public:
  OneCall(const GivenCall& call, const AttentionEvidence& failure)
      : call_(call), c_(call.subject), failure_(failure), output_(first_wrong_output(failure)) {}

  Diagnosis causes() {
    // Whatever moves the results a little fits an error that is barely outside its bound.
    constexpr double kLeastError = 1.5;
    if (output_ == kOutputs.size() || !choose_pieces()) return {};
    // Only a factor is still told then, from all the elements together.
    if (error_over_bound(failure_) < kLeastError) return among(fitted());
    Diagnosis found = among(named_hypotheses());
    if (!found.cause && is_whole_) found = misplaced_results(pieces_, output_);
    if (!found.cause && affordable_runs() > 0)
      found = hazard_behind({.failing = {pieces_.back()}, .passing = {}, .doubtful = {}}, output_);
    if (!found.cause) found = among(fitted());
    if (!found.cause && output_ == kOutIndex) found = among(lost_keys());
    if (!found.cause && is_whole_ && is_gradient(output_)) found = wrong_row_statistic(pieces_);
    return found;
  }

 private:
  // Limits on the products of one run of the reference.
  static constexpr Index kSmallWork = Index{1} << 20, kSampleWork = Index{1} << 26;

  // Each run reads all the keys, however few the rows are. A few runs would tell nothing.
  size_t affordable_runs() const {
    constexpr size_t kAllKeyElements = size_t{1} << 26, kFewestRuns = 24;
    const AttentionProblem& p = pieces_.front().problem;
    const size_t runs = kAllKeyElements / (p.k.values().size() + p.v.values().size());
    return runs < kFewestRuns ? 0 : runs;
  }

  void add_piece(const Picks& picks) {
    JudgedCall part = part_of(call_, picks);
    if (!is_gradient(output_)) {
      part.problem.d_out = part.problem.d_lse = {};
      part.results = {part.results.out, part.results.lse};
    }
    part.expected = expect_probable(part.problem, failure_.conventions, part.results);
    Case subject = picked_case(c_, picks);
    subject.heads = part.problem.q.heads();
    pieces_.push_back(as_evidence(subject, failure_.conventions, std::move(part)));
  }

  // Returns false if the failure cannot be shown at a small cost.
  bool choose_pieces() {
    const Index row_work = c_.heads / c_.kv_heads * c_.kv_len * (c_.head_dim + c_.v_head_dim);
    is_whole_ = c_.batch * c_.kv_heads * c_.q_len * row_work <= kSmallWork;
    if (is_whole_) add_piece({});
    if (is_whole_ || is_side_gradient(output_)) return is_whole_;

    const std::vector<WrongRow> wrong = ranked_wrong_rows(failure_, output_);
    const WrongRow& worst = wrong.front();
    if (!has_query_rows(output_)) {
      if (c_.q_len * row_work > kSampleWork) return false;
      add_piece({{Dim::kBatch, {worst.b}}, {Dim::kKvHeads, {worst.h}}});
      return true;
    }
    // A kernel may use the first batch row or head for all.
    const bool is_short = c_.kv_heads * c_.kv_len * (c_.head_dim + c_.v_head_dim) <= kSmallWork / 4;
    Picks picks{{Dim::kBatch, {worst.b}},
                {Dim::kKvHeads, {worst.h / (c_.heads / c_.kv_heads)}},
                {Dim::kQueries, {worst.i}}};
    if (is_short) picks[Dim::kKvHeads] = all_indices(c_.kv_heads);
    if (is_short && worst.b > 0 && !failure_.problem.per_sequence) picks[Dim::kBatch] = {0, worst.b};
    add_piece(picks);
    const Index count = std::clamp<Index>(
        kSampleWork / (std::ssize(picks[Dim::kBatch]) * std::ssize(picks[Dim::kKvHeads]) * row_work), 4, 64);
    // Right rows refute a hypothesis as well as wrong ones do.
    std::set<Index> rows;
    for (const WrongRow& row : wrong) {
      if (row.b == worst.b && std::ssize(rows) < count / 2) rows.insert(row.i);
    }
    for (Index n = 0; n < count / 2; ++n) rows.insert(n * (c_.q_len - 1) / (count / 2 - 1));
    picks[Dim::kQueries].assign(rows.begin(), rows.end());
    if (rows.size() > 1) add_piece(picks);
    return true;
  }

  // Most hypotheses are held against the worst-case bound, which anything near the right results fits.
  bool fails_in_the_worst_case() const {
    const AttentionEvidence& piece = pieces_.front();
    return judge_attention(piece.problem, expect(piece.problem, piece.conventions, piece.results.lse),
                           piece.results)
        .failed();
  }

  Mistakes mistakes() const {
    // The likeliest come first, in case there is no time for all.
    Mistakes list = mask_mistakes(c_), usual = usual_mistakes(c_);
    const AttentionProblem& p = pieces_.front().problem;
    std::erase_if(usual, [&](const Mistake& mistake) {
      const Statement& what = mistake.what;
      // These go by the number of queries, or by the first batch row and head, which a part may lack.
      const bool needs_rows = what.is("other-alignment"_id) || what.is("window-other-alignment"_id) ||
                              what.is("aligned-to-longest"_id) || c_.mesh > 1;
      return (needs_rows && !p.q_positions.empty()) ||
             (what.is("first-repeated"_id) && p.k.heads() < c_.kv_heads);
    });
    if (!p.q_positions.empty() && !p.per_sequence && c_.uses_positions()) {
      const bool top_left = c_.causal_align == CausalAlign::kTopLeft;
      list.push_back({{"other-alignment"_id, top_left ? "bottom-right" : "top-left"},
                      [offset = top_left ? c_.kv_len - c_.q_len : 0](AttentionProblem& other) {
                        other.q_offset = offset;
                      }});
    }
    std::ranges::move(usual, std::back_inserter(list));
    list.resize(std::min(list.size(), affordable_runs()));
    return list;
  }

  AttentionHypotheses named_hypotheses() const {
    AttentionHypotheses list;
    const auto append = [&](AttentionHypotheses more) { std::ranges::move(more, std::back_inserter(list)); };
    if (!is_gradient(output_)) std::ranges::transform(mistakes(), std::back_inserter(list), solves_closely);
    if (affordable_runs() == 0 || !fails_in_the_worst_case()) return list;
    append(result_hypotheses(c_, failure_.conventions, output_));
    // That takes the queries for heads, so it needs them all.
    if (!is_whole_)
      std::erase_if(list, [](const auto& hypothesis) { return hypothesis.what.is("across-heads"_id); });
    if (!is_gradient(output_)) return list;
    append(gradient_hypotheses(c_));
    if (is_whole_ || has_query_rows(output_))
      std::ranges::transform(mistakes(), std::back_inserter(list), differentiates_instead);
    return list;
  }

  AttentionHypotheses fitted() const {
    // A free factor fits any few numbers.
    constexpr size_t kFewestNumbers = 16;
    const AttentionEvidence& piece = pieces_.back();
    const std::span got = each_output(piece.results)[output_]->values();
    if (std::max(got.size(), piece.results.out.values().size()) < kFewestNumbers ||
        !std::ranges::all_of(got, [](float value) { return std::isfinite(value); }))
      return {};
    AttentionHypotheses list;
    const double factor = fitted_result_factor(piece, output_);
    // Within a few roundings of 1 it is only the mean of some bias.
    if (got.size() >= kFewestNumbers && std::abs(factor) > 0x1p-20 &&
        std::abs(factor - 1) > 2 * unit_roundoff(c_.dtype)) {
      const Statement times{"result-times"_id, kOutputNames[output_], factor};
      const auto scale_values = [=](AttentionProblem& p) {
        for (float& value : p.v.values()) value *= static_cast<float>(factor);
      };
      const auto scale_result = [=](const AttentionEvidence&, size_t, double& exact, double& bound) {
        exact *= factor;
        bound *= 2 * std::abs(factor);
      };
      const bool is_telling = std::abs(factor - 1) > 0x1p-5;
      if (output_ == kOutIndex && !is_telling) list.push_back(solves_closely({times, scale_values}));
      if (is_telling) list.push_back(returns_instead(times, output_, scale_result));
    }
    // A coarse rounding fits some factor too, but that explains little of its errors.
    const auto [on_scores, explained] = fitted_scale(piece);
    if (explained < 0.5) return list;
    list.push_back(solves_closely(
        {{std::abs(on_scores - 1) < 0.005 ? "inexact-constant"_id : "wrong-scale"_id, on_scores},
         [by = on_scores](AttentionProblem& p) { p.scale = static_cast<float>(p.scale * by); }}));
    return list;
  }

  AttentionHypotheses lost_keys() const {
    // Among so many runs of keys, one fits any few numbers.
    constexpr size_t kFewestNumbers = 32;
    const AttentionEvidence& piece = pieces_.back();
    const std::vector<WrongRow> wrong = ranked_wrong_rows(piece, kOutIndex);
    if (wrong.empty() || piece.results.out.values().size() < kFewestNumbers) return {};
    const Mistake mistake = likeliest_lost_keys(piece, wrong.front().b, wrong.front().h, wrong.front().i);
    return mistake.applies ? AttentionHypotheses{solves_closely(mistake)} : AttentionHypotheses{};
  }

  Diagnosis among(const AttentionHypotheses& hypotheses) const {
    // Many fits mean that the results cannot tell them apart.
    constexpr size_t kMostRivals = 3;
    std::vector<const Hypothesis<AttentionEvidence>*> fitting;
    for (const auto& hypothesis : hypotheses) {
      const bool is_refuted = pieces_.size() > 1 && hypothesis.test(pieces_.front()) == Outcome::kFail;
      if (!is_refuted && hypothesis.test(pieces_.back()) == Outcome::kPass) fitting.push_back(&hypothesis);
    }
    Statements rivals;
    for (const auto* hypothesis : fitting) {
      const bool has_kin =
          hypothesis->family &&
          std::ranges::count(fitting, hypothesis->family, &Hypothesis<AttentionEvidence>::family) > 1;
      const Statement& line = has_kin ? hypothesis->family : hypothesis->what;
      // The paddings of a head dim are often one number.
      const bool is_repeated =
          line.is("scale-from-padded"_id) && !rivals.empty() && rivals.back().id.starts_with("scale-from-p");
      if (!is_repeated && std::ranges::count(rivals, line) == 0) rivals.push_back(line);
    }
    if (rivals.empty() || rivals.size() > kMostRivals) return {};
    Diagnosis found = rivals.front();
    for (size_t n = 1; n < rivals.size(); ++n)
      found.lines.push_back(with_remedy({"or"_id, with_remedy(rivals[n], "")}, rivals[n].remedy));
    return found;
  }

  const GivenCall& call_;
  const Case& c_;
  const AttentionEvidence& failure_;
  const size_t output_;
  bool is_whole_ = false;
  std::vector<AttentionEvidence> pieces_;  // the smallest first
};

}  // namespace

AttentionEvidence as_evidence(const Case& subject, const Conventions& conventions, JudgedCall judged) {
  return {subject, std::move(judged.problem), conventions, std::move(judged.expected),
          std::move(judged.results)};
}

Diagnosis causes_in_call(const GivenCall& call, const AttentionEvidence& failure) {
  try {
    return OneCall(call, failure).causes();
  } catch (const BadInput&) {
    return {};  // some other computation has no finite result
  }
}

}  // namespace attncheck
