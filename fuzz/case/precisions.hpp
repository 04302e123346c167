// The roundings that a kernel may declare, as users read of them.
#pragma once

#include <array>
#include <string>

#include "reference/attention.hpp"

namespace attncheck {

struct DeclarableRounding {
  const char* name;
  bool Precision::*flag;
  // It blurs ordinary inputs, so this many cases in 100 get a family on which it is exact instead.
  Index exact_percent;
  const char* meaning;
  const char* untested;  // what a kernel that declares it can get wrong unnoticed
};

// In the order of the plug-in header's bits.
inline constexpr auto kDeclarableRoundings = std::to_array<DeclarableRounding>({
    {"q-scaled", &Precision::q_scaled, 6, "Q is scaled in its own type",
     "errors of the scores up to one rounding of each product"},
    {"k-scaled", &Precision::k_scaled, 6, "K is scaled in its own type",
     "errors of the scores up to one rounding of each product"},
    {"scores", &Precision::scores, 12, "scores are rounded to the input type",
     "errors of a score up to three roundings, and rows with large scores"},
    {"dp", &Precision::dp, 0, "dP is rounded to the input type",
     "small errors of dQ and dK, and both wherever dP can overflow"},
    {"partials", &Precision::partials, 0, "partial sums of the gradients are rounded to the input type",
     "errors of dQ, dK and dV up to one rounding for every 32 tokens"},
    {"tf32", &Precision::tf32, 3, "float32 is multiplied in TF32", "float32 results beyond about two digits"},
    {"delta", &Precision::delta, 0, "Delta = rowsum(dO * O) is computed in the input type",
     "small errors of dQ and dK"},
    {"out-partials", &Precision::out_partials, 10, "partial sums of O are rounded to the input type",
     "errors of O, and through it of dQ and dK, up to one rounding for every 32 keys"},
    {"do-scaled", &Precision::do_scaled, 0, "dO is scaled in its own type", "small errors of the gradients"},
    {"products", &Precision::products, 6, "each product of q.k is rounded to the input type",
     "errors of the scores up to one rounding of each product"},
    {"max", &Precision::max, 8, "the maximum or the LSE of a part of the keys is rounded to the input type",
     "errors of a weight up to one rounding of its score, and rows with large scores"},
    {"row-sum", &Precision::row_sum, 10, "the running row sum is rounded to the input type",
     "a factor on a row of up to one rounding for every 32 keys"},
    {"lse", &Precision::lse, 3, "LSE is rounded to the input type",
     "errors of LSE up to one rounding, and the gradients of rows with large scores"},
    {"exp", &Precision::exp, 0, "the exponential is good to only 2^-10", "errors of a weight up to 0.1%"},
    {"int8-qk", &Precision::int8_qk, 65, "Q and K are quantised to INT8",
     "errors of the scores on ordinary values, which leaves mostly the inputs that INT8 holds exactly"},
    {"k-centred", &Precision::k_centred, 6, "K's mean is subtracted from it in the input type",
     "errors of the scores up to one rounding of each product"},
    {"fp16-pv", &Precision::fp16_pv, 6, "P and V are multiplied and summed in FP16 within a tile",
     "errors of O up to 0.5%, and weights and values outside FP16's range"},
    {"p-fp8", &Precision::p_fp8, 35, "P is scaled up and rounded to V's FP8 type",
     "errors up to one FP8 rounding of each weight but a row's largest"},
    {"p-fp8-unscaled", &Precision::p_fp8_unscaled, 40, "P is rounded to V's FP8 type without being scaled up",
     "errors up to one FP8 rounding of each weight but a row's largest, and in E4M3 weights below 0.1% of "
     "it"},
    {"fp8-row-sum", &Precision::fp8_row_sum, 10, "the row sum is taken from the FP8 weights",
     "small errors of the scale, and errors of LSE up to one FP8 rounding"},
    {"q-fp8", &Precision::q_fp8, 10, "Q is rounded to the cache's FP8 type",
     "errors of the scores as large as that rounding makes them"},
    {"fp8-sums", &Precision::fp8_sums, 10, "sums of FP8 products keep only 14 bits",
     "errors of the scores and of O up to 2^-13 for each term"},
    {"v-scaled", &Precision::v_scaled, 0, "V's scale is applied in the input type",
     "errors of O up to one more rounding"},
});

static_assert(sizeof(Precision) == kDeclarableRoundings.size());

constexpr Precision kWidestPrecision = [] {
  Precision all;
  for (const DeclarableRounding& rounding : kDeclarableRoundings) all.*rounding.flag = true;
  return all;
}();

// "\"dp\" stops testing ...." for each declared rounding; "" if there is none.
inline std::string untested_under(const Precision& declared) {
  std::string text;
  for (const DeclarableRounding& rounding : kDeclarableRoundings) {
    if (!(declared.*rounding.flag)) continue;
    text += std::string(text.empty() ? "\"" : " \"") + rounding.name + "\" stops testing " +
            rounding.untested + ".";
  }
  return text;
}

}  // namespace attncheck
