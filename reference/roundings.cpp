#include "reference/roundings.hpp"

namespace attncheck {
namespace {

bool is_fp8(std::optional<DType> type) { return type == DType::kE4m3 || type == DType::kE5m2; }

// Every code fits the input type, so only a scale that is no power of two makes a real value round.
double dequantising_error(const AttentionProblem& p, std::optional<DType> stored,
                          const Tensor<float>& scales) {
  const auto is_power_of_two = [](float scale) { return std::bit_cast<uint32_t>(scale) << 9 == 0; };
  if (!stored || std::ranges::all_of(scales.values(), is_power_of_two)) return 0;
  // The real value is held in float32, and the scale takes a step or two of its own.
  return unit_roundoff(p.dtype) + 3 * kStep;
}

// If each key has a scale for V, kernels multiply P by it before they round P, perhaps over the largest
// scale.
double underflow_gain(const Tensor<float>& v_scale) {
  if (v_scale.rows() <= 1) return 1;
  const auto [least, largest] = std::ranges::minmax(v_scale.values());
  return std::max(1.0, double{largest}) / least;
}

}  // namespace

Precision applicable_part(const AttentionProblem& p, Precision declared) {
  const auto only_if = [&](bool applies, std::initializer_list<bool Precision::*> flags) {
    for (const auto flag : flags) declared.*flag = declared.*flag && applies;
  };
  using P = Precision;
  only_if(p.dtype == DType::kFp32, {&P::tf32});
  only_if(p.has_gradients(), {&P::dp, &P::partials, &P::delta, &P::do_scaled});
  only_if(!p.kv_dtype, {&P::int8_qk, &P::k_centred});
  only_if(is_fp8(p.kv_dtype), {&P::p_fp8, &P::p_fp8_unscaled, &P::q_fp8, &P::fp8_sums});
  only_if(!p.q_dtype, {&P::q_fp8});
  only_if(declared.p_fp8 || declared.p_fp8_unscaled, {&P::fp8_row_sum});
  only_if(!p.v_scale.empty(), {&P::v_scaled});
  return declared;
}

Roundings::Roundings(const AttentionProblem& problem, const Precision& declared)
    : type(problem.dtype),
      precision(applicable_part(problem, declared)),
      mesh(static_cast<double>(problem.mesh)),
      scale(std::abs(problem.scale)),
      unit(unit_roundoff(type)),
      underflow(underflow_error(type)),
      input(precision.tf32 ? kTf32Error : 0),
      operand(std::max(unit, input)),
      prescaled((precision.q_scaled ? 1 : 0) + (precision.k_scaled ? 1 : 0)),
      renormalised(renormalisations(problem)),
      d_out_scaled(precision.do_scaled ? 1 : 0),
      by_rank(problem.mesh == 1      ? 0
              : problem.group() == 1 ? 1
                                     : 2),
      quantised(problem.q_dtype || problem.kv_dtype) {
  Precision forward = precision;
  forward.dp = forward.partials = forward.delta = forward.do_scaled = false;
  coarse = quantised || forward != Precision{};

  dequantised = dequantising_error(problem, problem.q_dtype, problem.q_scale) +
                dequantising_error(problem, problem.kv_dtype, problem.k_scale);
  if (precision.fp8_sums && (is_fp8(problem.q_dtype) || precision.q_fp8)) dot_step = kFp8SumStep;
  if (precision.exp) exp_error = kCheapExpError;

  const double gain = underflow_gain(problem.v_scale);
  const Format& fp16 = format_of(DType::kFp16);
  weight_unit = std::max(operand, precision.fp16_pv ? fp16.unit_roundoff : 0);
  weight_underflow = gain * std::max(underflow, precision.fp16_pv ? fp16.underflow_error : 0);
  if (precision.p_fp8 || precision.p_fp8_unscaled) {
    const Format& fp8 = format_of(problem.kv_dtype.value_or(DType::kE4m3));
    fp8_unit = fp8.unit_roundoff;
    fp8_underflow = gain * fp8.underflow_error / (precision.p_fp8_unscaled ? 1 : kLeastFp8Gain);
  }

  value_error = dequantising_error(problem, problem.kv_dtype, problem.v_scale);
  if (problem.kv_dtype) value_underflow = underflow;
  if (precision.v_scaled) {
    value_error += unit;
    value_underflow += underflow * std::ranges::max(problem.v_scale.values());
  }
  if (precision.fp16_pv && type != DType::kFp16) {
    value_error += type == DType::kFp32 ? fp16.unit_roundoff : 0;
    value_underflow += fp16.underflow_error;
  }
}

}  // namespace attncheck
