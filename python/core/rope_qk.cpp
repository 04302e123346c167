// Judges a user's own rotation of Q and K.
#include <nanobind/ndarray.h>

#include <thread>

#include "fuzz/case/operation.hpp"
#include "fuzz/judge/elementwise.hpp"
#include "fuzz/probe/locate.hpp"
#include "python/core/module.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// The package has given each tensor four axes, and float32 for every floating-point type.
Verdict judge_given_rope_qk(const nb::dict& options) {
  RopeQkProblem p;
  Results results;
  for (const Operand& operand : rope_qk_operation().operands()) {
    if (!options.contains(operand.name)) continue;
    const auto array =
        item<nb::ndarray<nb::ro, nb::ndim<4>, nb::c_contig, nb::device::cpu>>(options, operand.name);
    OperandValues values{.data = array.data()};
    std::copy_n(array.shape_ptr(), values.shape.size(), values.shape.begin());
    if (values.empty())
      throw BadInput(std::string(operand.name) + " has no elements, so there is nothing to judge");
    if (!operand.output) {
      operand.set(&p, values);
      continue;
    }
    Tensor<float>& result = *each_output(results)[*operand.output] = Tensor<float>(values.shape);
    std::copy_n(static_cast<const float*>(values.data), array.size(), result.values().begin());
  }
  p.dtype = static_cast<DType>(item<int>(options, "dtype"));
  p.table_dtype = static_cast<DType>(item<int>(options, "table_dtype"));
  p.rounding = static_cast<Rounding>(item<int>(options, "rounding"));
  p.pairing = static_cast<Pairing>(item<int>(options, "pairing"));
  p.rotary_dim = item<Index>(options, "rotary_dim");
  p.theta = item<std::optional<double>>(options, "theta");

  const nb::gil_scoped_release unlocked;
  const ThreadAllowance allowance(static_cast<int>(std::max(1U, std::thread::hardware_concurrency())));
  const PerOutput<Expected> expected = expect(p, results);
  Verdict verdict = judge_elementwise(p.dtype, expected, results);
  if (verdict.failed())
    verdict.explanation = {locate(results, expected, kElementwiseOutputs, Unwritten::kNever).where};
  return verdict;
}

}  // namespace

void bind_rope_qk(nb::module_& module) {
  nb::dict forms;
  forms["q"] = +ATTNCHECK_ROPE_Q_ALONE;
  forms["positions"] = +ATTNCHECK_ROPE_POSITIONS;
  forms["cos"] = +ATTNCHECK_ROPE_TABLES;
  forms["theta"] = +ATTNCHECK_ROPE_THETA;
  forms["in_place"] = +ATTNCHECK_ROPE_IN_PLACE;
  forms["rotary_dim"] = +ATTNCHECK_ROPE_PARTIAL;
  module.attr("rope_forms") = forms;
  module.def("judge_rope_qk", judge_given_rope_qk);
}

}  // namespace attncheck
