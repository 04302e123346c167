// The roundings that a kernel may declare, as users read of them.
#pragma once

#include <array>
#include <string>

#include "reference/attention.hpp"

namespace attncheck {

struct DeclarableRounding {
  const char* name;
  bool Precision::*flag;
  const char* meaning;
  const char* untested;  // what a kernel that declares it can get wrong unnoticed
};

// In the order of the plug-in header's bits.
inline constexpr std::array<DeclarableRounding, 9> kDeclarableRoundings{
    {{"q-scaled", &Precision::q_scaled, "Q is scaled in its own type",
      "small errors of the scale or the scores"},
     {"k-scaled", &Precision::k_scaled, "K is scaled in its own type",
      "small errors of the scale or the scores"},
     {"scores", &Precision::scores, "scores are rounded to the input type",
      "small errors of the scale or the scores, and rows with large scores"},
     {"dp", &Precision::dp, "dP is rounded to the input type",
      "small errors of dQ and dK, and both wherever dP can overflow"},
     {"partials", &Precision::partials, "partial sums of the gradients are rounded to the input type",
      "errors of dQ, dK and dV up to one rounding for every 32 tokens"},
     {"tf32", &Precision::tf32, "float32 is multiplied in TF32", "float32 results beyond about two digits"},
     {"delta", &Precision::delta, "Delta = rowsum(dO * O) is computed in the input type",
      "small errors of dQ and dK"},
     {"out-partials", &Precision::out_partials, "partial sums of O are rounded to the input type",
      "errors of O, and through it of dQ and dK, up to one rounding for every 32 keys"},
     {"do-scaled", &Precision::do_scaled, "dO is scaled in its own type", "small errors of the gradients"}}};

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
