// What a kernel's declared roundings, and a quantised V, add to a row's sums over its keys. docs/precision.md
// derives it.
#pragma once

#include "reference/equations.hpp"
#include "reference/roundings.hpp"

namespace attncheck {

struct DeclaredSums {
  double of_values = 0;    // relative to P @ |V|: from V itself, and from sums in FP16 or of FP8 products
  double floor = 0;        // what their underflow adds to O
  double row_sum = 0;      // the error of the logarithm of the row sum
  double last_factor = 0;  // likewise, of a factor on O that comes from the rounded LSE

  // Under `out-partials`, a second bound for them, if few blocks of keys hold nearly all of the weight:
  // the logarithm of a factor on P @ |V|, and an absolute error.
  double few_partials = kInfinity, light_terms = 0;
};

// For row r, whose weights err by up to `weight_error`.
DeclaredSums declared_sums(const Block& block, const Roundings& roundings, const Forward& forward,
                           const Grid& weight_error, Index r);

// Whether V, or a sum of it, can overflow a type that the kernel holds it in.
bool values_overflow(const Block& block, const Roundings& roundings, Index r);

}  // namespace attncheck
