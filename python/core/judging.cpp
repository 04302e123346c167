// Judges a user's own tensors.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/ndarray.h>

#include <thread>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/probe/locate.hpp"
#include "python/core/module.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"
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

void require_shapes(const nb::dict& options, const Case& sizes, AnyProblem problem) {
  for (const Operand& operand : operation_of(sizes.op).operands()) {
    const OperandValues given = values_in(options, operand.name);
    if (given.empty() || (operand.own_axes != nullptr && !operand.output)) continue;
    const Shape wanted = operand.output ? operand.get(problem).shape : operand.whole_shape(sizes);
    if (given.shape == wanted) continue;
    throw BadInput(fmt::format("{}{} has the shape [{}], but must have [{}]",
                               operand.follows_layout ? "as [B, H, S, D], " : "", operand.name,
                               fmt::join(shown(operand.dims, given.shape), ", "),
                               fmt::join(shown(operand.dims, wanted), ", ")));
  }
}

template <class Enum>
Enum choice(const nb::dict& options, const char* name) {
  return static_cast<Enum>(item<int>(options, name));
}

void take_options(const nb::dict& options, AttentionProblem& p) {
  p.dtype = choice<DType>(options, "dtype");
  p.bias_dtype = choice<DType>(options, "bias_dtype");
  for (const Feature* feature : features()) {
    for (const Option& option : feature->options) option.set(p, item<FieldValue>(options, option.name));
  }
  if (choice<CausalAlign>(options, "causal_align") == CausalAlign::kBottomRight)
    p.q_offset = p.k.rows() - p.q.rows();
  p.mesh = std::max<Index>(1, item<Index>(options, "mesh"));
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

Verdict judge_given_attention(const nb::dict& options) {
  AttentionEvidence given;
  AttentionProblem& p = given.problem;
  given.results = take_operands(options, Op::kAttention, &p);
  take_options(options, p);
  validate(p);
  given.subject = case_like(p.dtype, p.q, p.v);
  require_shapes(options, given.subject, &p);
  OpDeclaration declared;
  declared.precision = item<uint32_t>(options, "precision");
  declared.empty_rows = item<uint32_t>(options, "empty_rows");
  given.conventions = {declared.model(), item<bool>(options, "lse_base_2")};

  const nb::gil_scoped_release unlocked;
  const auto threads = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  const ThreadAllowance allowance(threads);
  given.expected = expect_probable(p, given.conventions, given.results, threads);
  Verdict verdict = judge_attention(p, given.expected, given.results);
  if (verdict.failed()) verdict.explanation = {locate(given).where};
  return verdict;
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
  if (verdict.failed()) verdict.explanation = {locate(given).where};
  return verdict;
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
      .def_prop_ro("unjudged", [](const Verdict& verdict) {
        nb::dict shares;
        for (size_t output = 0; output < kOutputNames.size(); ++output)
          shares[kOutputNames[output]] = verdict.unjudged_share[output];
        return shares;
      });
  module.def("untested_under", [](uint32_t precision) {
    OpDeclaration declared;
    declared.precision = precision;
    return untested_under(declared.model().precision);
  });
  module.def("judge_attention", judge_given_attention);
  module.def("judge_rope", judge_given_rope);
}

}  // namespace attncheck
