// Verdicts on a user's own tensors, and RoPE's comparison.
#include <nanobind/ndarray.h>

#include "fuzz/case/operation.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/pictures.hpp"
#include "python/core/given_calls.hpp"
#include "reference/bad_input.hpp"
#include "reports/wording/wording.hpp"

namespace attncheck {
namespace {

// The package has given each its operand's type, with float32 for every floating-point one.
OperandValues values_in(const nb::dict& options, const char* name) {
  if (!options.contains(name)) return {};
  const auto array = item<nb::ndarray<nb::ro, nb::ndim<4>, nb::c_contig, nb::device::cpu>>(options, name);
  OperandValues values{.data = array.data()};
  std::copy_n(array.shape_ptr(), values.shape.size(), values.shape.begin());
  if (values.empty()) throw BadInput(std::string(name) + " has no elements, so there is nothing to judge");
  return values;
}

Results take_operands(const nb::dict& options, Op op, AnyMutableProblem problem) {
  Results results;
  for (const Operand& operand : operation_of(op).operands()) {
    const OperandValues values = values_in(options, operand.name);
    if (values.empty()) continue;
    if (operand.set) operand.set(problem, values);
    if (!operand.output) continue;
    Tensor<float>& result = *each_output(results)[*operand.output] = Tensor<float>(values.shape);
    std::copy_n(static_cast<const float*>(values.data), element_count(values.shape), result.values().begin());
  }
  return results;
}

template <class Enum>
Enum choice(const nb::dict& options, const char* name) {
  return static_cast<Enum>(item<int>(options, name));
}

// A diagnosis takes the sizes from a case.
Case case_like(DType dtype, const Tensor<float>& q, const Tensor<float>& v) {
  Case c;
  c.dtype = dtype;
  c.batch = q.batch();
  c.heads = q.heads();
  c.q_len = q.rows();
  c.head_dim = q.columns();
  c.kv_heads = v.heads();
  c.kv_len = v.rows();
  c.v_head_dim = v.columns();
  return c;
}

Verdict judge_given_rope(const nb::dict& options) {
  RopeEvidence given{{},
                     {choice<DType>(options, "dtype"),
                      choice<DType>(options, "table_dtype"),
                      {},
                      {},
                      {},
                      choice<Rounding>(options, "rounding"),
                      choice<Pairing>(options, "pairing")},
                     {}};
  given.out = take_operands(options, Op::kRope, &given.problem).out;
  validate(given.problem);
  given.subject = case_like(given.problem.dtype, given.problem.x, given.problem.x);
  given.subject.op = Op::kRope;
  Verdict verdict = judge_rope(given.problem, given.out);
  if (!verdict.failed()) return verdict;
  verdict.explanation = {locate(given).where};
  verdict.pictures = draw_errors(given);
  return verdict;
}

nb::dict by_output(const std::array<double, kOutputNames.size()>& numbers) {
  nb::dict named;
  for (size_t output = 0; output < numbers.size(); ++output) named[kOutputNames[output]] = numbers[output];
  return named;
}

}  // namespace

void bind_judging(nb::module_& module) {
  nb::class_<Verdict>(module, "Verdict")
      .def_prop_ro("outcome",
                   [](const Verdict& verdict) {
                     return verdict.failed() ? "fail" : verdict.judged() ? "pass" : "inconclusive";
                   })
      .def_ro("detail", &Verdict::detail)
      .def_prop_ro("explanation", [](const Verdict& verdict) { return sentences_of(verdict.explanation); })
      .def_prop_ro("without_remedies",
                   [](const Verdict& verdict) {
                     Statements lines = verdict.explanation;
                     for (Statement& line : lines) line.remedy.clear();
                     return sentences_of(lines);
                   })
      .def_prop_ro("cause",
                   [](const Verdict& verdict) { return sentence_of(with_remedy(verdict.cause, "")); })
      .def_ro("judged_share", &Verdict::judged_share)
      .def_prop_ro("error_over_bound",
                   [](const Verdict& verdict) { return by_output(verdict.error_over_bound); })
      .def_prop_ro("relative_error", [](const Verdict& verdict) { return by_output(verdict.relative_error); })
      .def_prop_ro("unjudged", [](const Verdict& verdict) { return by_output(verdict.unjudged_share); });
  module.def("untested_under", [](uint32_t precision) {
    OpDeclaration declared;
    declared.precision = precision;
    return untested_under(declared.model().precision);
  });
  bind_given_calls(module);
  module.def("judge_rope", judge_given_rope);
}

}  // namespace attncheck
