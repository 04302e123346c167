#include "fuzz/probe/result_rules.hpp"

#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

// That the wrong rows are the last of the whole batch, or else of their sequences, in several that have right
// ones too.
Statement last_rows(std::span<const Marks> pieces, bool of_batch) {
  Index telling = 0;
  for (const auto& [extent, marks] : pieces) {
    bool has_wrong = false, has_right = false;
    for (Index n = 0; n < marks.batch() * marks.rows() && is_of_tokens(extent.dims[2]); ++n) {
      const Index b = n / marks.rows(), i = n % marks.rows();
      if (i == 0 && !of_batch) has_wrong = has_right = false;
      const Mark mark = std::ranges::max(
          std::span(marks.row(b, marks.heads() - 1, i), static_cast<size_t>(marks.columns())));
      if (mark == Mark::kUntold) continue;
      if (has_wrong && mark == Mark::kRight) return {};
      telling += mark == Mark::kWrong && !has_wrong && has_right && (of_batch ? b : i) > 0 ? 1 : 0;
      (mark == Mark::kWrong ? has_wrong : has_right) = true;
    }
  }
  return telling >= 3 ? Statement("last-rows-of"_id, of_batch ? "the whole batch" : "a sequence")
                      : Statement();
}

}  // namespace

Statement results_rule(Specimens& specimens, size_t output) {
  if (!bears_many_guesses(specimens.all().failing)) return {};
  std::vector<Quantity> results;
  for (const auto* pieces : {&specimens.all().failing, &specimens.stretched()}) {
    for (const AttentionEvidence& piece : *pieces) {
      if (!piece.problem.sampled_rows.empty() || !wrong_outputs(piece)[output]) continue;
      const AttentionProblem& p = piece.problem;
      Quantity& result = results.emplace_back(result_quantity(
          piece.subject, output, *each_output(piece.results)[output], *each_output(piece.expected)[output]));
      for (const auto& [name, number] :
           std::initializer_list<std::pair<const char*, double>>{{"scale", p.scale},
                                                                 {"group", p.group()},
                                                                 {"batch", p.q.batch()},
                                                                 {"heads", p.q.heads()},
                                                                 {"q_len", p.q.rows()}})
        result.beside({"tensor"_id, name}, [value = number](const Shape&) { return value; });
      for (size_t other = 0; other < kOutputs.size(); ++other) {
        const Tensor<double>& exact = each_output(piece.expected)[other]->exact;
        if (other != output && exact.shape() == result.right.shape())
          result.others.emplace_back(Statement("tensor"_id, kOutputNames[other]), exact);
      }
      result.beside_scales(p);
    }
  }
  const Statement carried = carried_sums(kOutputNames[output], results);
  return carried ? carried : difference_rule(kOutputNames[output], results);
}

Statement written_elsewhere(std::span<const AttentionEvidence> failing, size_t output) {
  std::vector<Quantity> results;
  for (const AttentionEvidence& piece : failing) {
    if (piece.problem.sampled_rows.empty() && wrong_outputs(piece)[output])
      results.push_back(result_quantity(piece.subject, output, *each_output(piece.results)[output],
                                        *each_output(piece.expected)[output]));
  }
  return results.size() < 3 ? Statement() : misplacing_rule(kOutputNames[output], results);
}

Statement wrong_part(Specimens& specimens, size_t output) {
  std::vector<Marks> marks;
  for (const auto* pieces : {&specimens.all().failing, &specimens.stretched()}) {
    for (const AttentionEvidence& piece : *pieces) {
      if (!each_output(piece.results)[output]->empty())
        marks.push_back(marks_of(piece.subject, output, *each_output(piece.results)[output],
                                 *each_output(piece.expected)[output]));
    }
  }
  std::vector<MarkedPairs> pairs;
  for (const AttentionEvidence& piece : specimens.all().failing) {
    const Tensor<float>& got = piece.results.dbias;
    if (output != kDbiasIndex || got.shape() != pair_shape(piece.subject, Axes::kBoth) ||
        !wrong_outputs(piece)[output])
      continue;
    Tensor<Mark>& own = pairs
                            .emplace_back(MarkedPairs{
                                &piece, marks_of(piece.subject, output, got, piece.expected.dbias).marks})
                            .marks;
    std::ranges::replace(own.values(), Mark::kUntold, Mark::kRight);
  }
  if (const PairRule rule = pairs.empty() ? PairRule() : rule_for_pairs(pairs);
      rule.is_exact && !rule.clauses.empty())
    return {"wrong-for-pairs"_id, kOutputNames[output], rule.clauses};
  Statement region = wrong_region(output, marks);
  if (region) return region;
  const Statement last = last_rows(marks, true);
  Statement elements = last ? Statement() : wrong_elements(output, marks);
  if (elements) return elements;
  const Statement part = last ? last : last_rows(marks, false);
  return part ? Statement("wrong-region"_id, kOutputNames[output], part) : part;
}

Statement unreached_part(Specimens& specimens, size_t output) {
  const Statement whole = wrong_part(specimens, output);
  const bool comes_last = has_part(whole, [](const Statement& part) {
    return part.is("from-on"_id) || part.is("after-last-multiple"_id) || part.is("last-rows-of"_id) ||
           (part.is("infix"_id) && part.parameters[1] == Statement::Value(">="));
  });
  // A wrong edge of a window empties rows too.
  return comes_last && !specimens.near().failing.front().subject.has_window()
             ? std::get<Statements>(whole.parameters.back()).front()
             : Statement();
}

Diagnosis left_at_one_number(Specimens& specimens, size_t output) {
  const auto is_left = [=](const std::vector<AttentionEvidence>& failing) {
    const float value = sole_wrong_value(failing, output).value_or(0);
    return value != 0 && std::abs(value) < largest_finite(DType::kE4m3) && bears_many_guesses(failing);
  };
  if (!is_left(specimens.near().failing) || !is_left(specimens.all().failing)) return {};
  Diagnosis found = Statement("left-at"_id, kOutputNames[output],
                              double{sole_wrong_value(specimens.near().failing, output).value_or(0)});
  append(found, wrong_part(specimens, output));
  return found;
}

}  // namespace attncheck
