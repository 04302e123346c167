// Changes all that a wrong row of the results should not depend on, and then ever less of it.
#include <numeric>

#include "fuzz/case/feature.hpp"
#include "fuzz/judge/compare.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/regions.hpp"
#include "fuzz/runner/appending.hpp"

namespace attncheck {
namespace {

class InfluenceSearch {
 public:
  InfluenceSearch(Runner& runner, const AttentionEvidence& failure)
      : runner_(runner),
        failure_(failure),
        p_(failure.problem),
        output_(first_wrong_output(failure)),
        visible_(visibility(p_)),
        at_(compare(got(failure.results), *each_output(failure.expected)[output_], p_.dtype).at) {}

  Statement in(const char* name, Tensor<float> AttentionProblem::*input, const Dims& dims) const {
    std::vector<Shape> rows;
    for_each_row((p_.*input).shape(), [&](Index b, Index h, Index n) {
      if (!bears_on_row({b, h, n, 0}, dims[2] == Dim::kKeys)) rows.push_back({b, h, n, 0});
    });
    if (rows.empty() || !follows(input, rows)) return {};
    // It may take several at once, so the fewest first ones are sought. The last of those is needed.
    size_t too_few = 0, enough = rows.size();
    while (enough - too_few > 1) {
      const size_t count = std::midpoint(too_few, enough);
      (follows(input, std::span(rows).first(count)) ? enough : too_few) = count;
    }
    const auto named = [&](const Dims& axes, Shape shape, const Shape& row) {
      shape[3] = 1;
      return Extents(failure_.subject, axes, shape).named(row);
    };
    const bool lacks_own = has_query_rows(output_) && dims[2] == Dim::kQueries &&
                           !follows(input, std::vector<Shape>(1, {at_[0], at_[1], at_[2], 0}));
    return {lacks_own ? "depends-on-instead"_id : "depends-on"_id, kOutputNames[output_],
            named(kOutputs[output_].dims, got(failure_.results).shape(), at_), name,
            named(dims, (p_.*input).shape(), rows[too_few])};
  }

  bool moves_under(const AttentionProblem& other) const {
    const auto& [b, h, n, c] = at_;
    const float before = got(failure_.results)(b, h, n, c),
                now = got(runner_.attention(failure_.subject, other).results)(b, h, n, c);
    return !are_alike(before, now) &&
           !(std::abs(before - now) <= 2 * each_output(failure_.expected)[output_]->bound(b, h, n, c));
  }

 private:
  const Tensor<float>& got(const Results& results) const { return *each_output(results)[output_]; }

  bool bears_on_row(const Shape& row, bool is_key) const {
    const bool of_query = has_query_rows(output_);
    if (row[0] != at_[0] ||
        (is_key ? row[1] : row[1] / p_.group()) != (of_query ? at_[1] / p_.group() : at_[1]))
      return false;
    if (of_query)
      return is_key ? visible_(at_[0], at_[1], at_[2], row[2]) != 0 : row[1] == at_[1] && row[2] == at_[2];
    // The other keys of a row are in its LSE.
    return is_key || visible_(row[0], row[1], row[2], at_[2]) != 0;
  }

  // Whether the element moves by more than any rounding when those rows are zeros.
  bool follows(Tensor<float> AttentionProblem::*input, std::span<const Shape> rows) const {
    AttentionProblem other = p_;
    for (const auto& [b, h, n, zero] : rows)
      std::fill_n((other.*input).row(b, h, n), (other.*input).columns(), 0.0F);
    return moves_under(other);
  }

  Runner& runner_;
  const AttentionEvidence& failure_;
  const AttentionProblem& p_;
  size_t output_;
  Tensor<uint8_t> visible_;
  Shape at_;
};

}  // namespace

Statement unread_input(Runner& runner, const AttentionEvidence& failure) {
  const size_t output = first_wrong_output(failure);
  if (!can_take_probes(failure) || is_gradient(output)) return {};
  const Tensor<float>& before = *each_output(failure.results)[output];
  const auto is_number = [](float value) { return std::isfinite(value) && value != 0; };
  for (const Operand& operand : attention_operation().operands()) {
    if (operand.output || operand.follows_layout || operand.pass == Pass::kBackward ||
        operand.get(&failure.problem).empty() || !std::ranges::any_of(before.values(), is_number))
      continue;
    const auto leaves_results = [&](float factor) {
      AttentionProblem other = failure.problem;
      with_same_codes(other,
                      [&] { change_values(operand, other, [=](float value) { return value * factor; }); });
      const Results right = [&] {
        Results results = failure.results;
        std::ranges::copy(each_output(failure.expected)[output]->exact.values(),
                          each_output(results)[output]->values().begin());
        return results;
      }();
      if (!wrong_outputs({failure.subject, other, failure.conventions, expect(other, failure.conventions),
                          right})[output])
        return false;
      const Results now = runner.attention(failure.subject, other).results;
      return std::ranges::equal(before.values(), each_output(now)[output]->values(), are_alike);
    };
    if (leaves_results(0.3F) && leaves_results(1.7F)) return {"input-unread"_id, operand.name};
  }
  return {};
}

bool is_influence_of(const char* input, const Statement& found) {
  return (found.is("depends-on"_id) || found.is("depends-on-instead"_id)) &&
         found.parameters[2] == Statement::Value(input);
}

Statement stray_influence(Runner& runner, const AttentionEvidence& failure) {
  if (!can_take_probes(failure) || is_side_gradient(first_wrong_output(failure))) return {};
  const InfluenceSearch search(runner, failure);
  // A result that changes by itself follows anything.
  if (search.moves_under(failure.problem)) return {};
  Statement found = search.in("q", &AttentionProblem::q, kLikeQ);
  if (!found) found = search.in("do", &AttentionProblem::d_out, kLikeOut);
  if (found) return found;
  found = search.in("k", &AttentionProblem::k, kLikeK);
  if (!found) return search.in("v", &AttentionProblem::v, kLikeV);
  // A key that leaked into a sum would do so among equal scores too.
  return comes_of_wrong_maximum(runner, failure) ? Statement("max-before-mask"_id) : found;
}

}  // namespace attncheck
