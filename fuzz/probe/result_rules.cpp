#include "fuzz/probe/result_rules.hpp"

#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/pair_rules.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {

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
  // Rows that are left at one number would pass for sums of each other.
  if (Statement plain = plain_rule(kOutputNames[output], results); mentions(plain, "taken-to-be"_id))
    return plain;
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
  const Statement region = wrong_region(output, marks);
  return region ? region : wrong_elements(output, marks);
}

}  // namespace attncheck
