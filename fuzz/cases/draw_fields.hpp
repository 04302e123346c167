// The distributions of the case fields. They know the declaration, and nothing of any fault.
#pragma once

#include "fuzz/cases/dice.hpp"

namespace attncheck {

// A length at or around the places where kernels change their behaviour.
Index draw_length(Dice& dice);

// The type and the sizes.
void draw_shape(Dice& dice, const OpDeclaration& declared, Case& c);

// Everything else, to suit the shape.
void draw_options(Dice& dice, const Declaration& declaration, Case& c);

// A whole attention case, in place of those two: plain, with one long sum.
void draw_long_sum(Dice& dice, const OpDeclaration& declared, Case& c);

}  // namespace attncheck
