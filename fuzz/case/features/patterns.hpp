// Which keys each query sees, for a mask or for a bias that stands for one.
#pragma once

#include "fuzz/case/dice.hpp"
#include "fuzz/case/draws.hpp"
#include "fuzz/case/field_builder.hpp"

namespace attncheck {

FieldBuilder pattern_field(std::string_view name, Mask Case::*member);
FieldBuilder axes_field(std::string_view name, Axes Case::*member);

// It sets the pattern's sizes in the case.
Mask draw_pattern(Dice& dice, Case& c);

// 1 where a query sees a key.
Tensor<uint8_t> draw_mask(const Case& c, Mask pattern, Axes axes, Stream stream);

// Whether a tensor over all pairs of a query and a key is cheap.
inline bool has_few_pairs(const Case& c) {
  return c.batch * c.heads * c.q_len <= (Index{1} << 20) / c.kv_len;
}

}  // namespace attncheck
