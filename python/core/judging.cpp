// Judges a user's own tensors.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/ndarray.h>

#include <thread>

#include "fuzz/cases/declaration.hpp"
#include "fuzz/diagnosis/locate.hpp"
#include "fuzz/judge/precisions.hpp"
#include "python/core/module.hpp"
#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

template <class T = float>
Tensor<T> tensor_in(const nb::dict& options, const char* name) {
  if (!options.contains(name)) return {};
  const auto array = item<nb::ndarray<const T, nb::ndim<4>, nb::c_contig, nb::device::cpu>>(options, name);
  Shape shape{};
  std::copy_n(array.shape_ptr(), shape.size(), shape.begin());
  Tensor<T> tensor(shape);
  if (tensor.empty()) throw BadInput(std::string(name) + " has no elements, so there is nothing to judge");
  std::copy_n(array.data(), array.size(), tensor.values().begin());
  return tensor;
}

template <class Enum>
Enum choice(const nb::dict& options, const char* name) {
  return static_cast<Enum>(item<int>(options, name));
}

AttentionProblem attention_problem(const nb::dict& options) {
  AttentionProblem p;
  p.dtype = choice<DType>(options, "dtype");
  p.q = tensor_in(options, "q");
  p.k = tensor_in(options, "k");
  p.v = tensor_in(options, "v");
  p.d_out = tensor_in(options, "do");
  p.scale = item<float>(options, "scale");
  p.softcap = item<std::optional<float>>(options, "softcap");
  p.causal = item<bool>(options, "causal");
  p.prefix = item<Index>(options, "prefix");
  p.window_left = item<std::optional<Index>>(options, "window_left");
  p.window_right = item<std::optional<Index>>(options, "window_right");
  if (choice<CausalAlign>(options, "causal_align") == CausalAlign::kBottomRight)
    p.q_offset = p.k.rows() - p.q.rows();
  p.q_segments = tensor_in<int32_t>(options, "q_segments");
  p.kv_segments = tensor_in<int32_t>(options, "kv_segments");
  p.kv_lens = item<std::vector<int32_t>>(options, "kv_lens");
  p.mask = tensor_in<uint8_t>(options, "mask");
  p.bias = tensor_in(options, "bias");
  p.alibi_slopes = item<std::vector<float>>(options, "alibi_slopes");
  p.mesh = std::max<Index>(1, item<Index>(options, "mesh"));
  validate(p);
  return p;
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
  AttentionEvidence given{{}, attention_problem(options), {}, {}, {}};
  const AttentionProblem& p = given.problem;
  const std::array shapes{p.out_shape(), p.lse_shape(), p.q.shape(), p.k.shape(), p.v.shape()};
  for (size_t output = 0; output < shapes.size(); ++output) {
    const Tensor<float>& result = *each_output(given.results)[output] =
        tensor_in(options, kOutputNames[output]);
    if (result.empty() || result.shape() == shapes[output]) continue;
    throw BadInput(fmt::format("as [B, H, S, D], {} has the shape [{}], but must have [{}]",
                               kOutputNames[output], fmt::join(result.shape(), ", "),
                               fmt::join(shapes[output], ", ")));
  }
  OpDeclaration declared;
  declared.precision = item<uint32_t>(options, "precision");
  declared.empty_rows = item<uint32_t>(options, "empty_rows");
  given.conventions = {declared.model(), item<bool>(options, "lse_base_2")};
  given.subject = case_like(p.dtype, p.q, p.v);

  const nb::gil_scoped_release unlocked;
  const auto threads = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
  const ThreadAllowance allowance(threads);
  given.expected = expect_probable(p, given.conventions, given.results, threads);
  Verdict verdict = judge_attention(p, given.expected, given.results);
  if (verdict.failed()) verdict.explanation = {locate(given, false).text};
  return verdict;
}

Verdict judge_given_rope(const nb::dict& options) {
  RopeEvidence given{{},
                     {choice<DType>(options, "dtype"), choice<DType>(options, "table_dtype"),
                      tensor_in(options, "x"), tensor_in(options, "cos"), tensor_in(options, "sin"),
                      choice<Rounding>(options, "rounding"), choice<Pairing>(options, "pairing")},
                     tensor_in(options, "out")};
  validate(given.problem);
  given.subject = case_like(given.problem.dtype, given.problem.x, given.problem.x);
  given.subject.op = Op::kRope;
  Verdict verdict = judge_rope(given.problem, given.out);
  if (verdict.failed()) verdict.explanation = {locate(given, false).text};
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
      .def_ro("explanation", &Verdict::explanation)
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
