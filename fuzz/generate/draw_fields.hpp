// The distributions of the case fields. They know the declaration, and nothing of any fault.
#pragma once

#include <rapidcheck/Random.h>

#include "fuzz/case/dice.hpp"
#include "fuzz/case/scope.hpp"

namespace attncheck {

inline Dice dice_of(rc::Random random) {
  return Dice([random]() mutable { return random.next(); });
}

// A length at or around the places where kernels change their behaviour.
Index draw_length(Dice& dice);

// A multiple of some tile within the range, or a length next to one.
Index around_tile_multiple(Dice& dice, Index first, Index last);

// The nearest that the kernel takes on the case's mesh.
void move_to_declared_lengths(Dice& dice, const OpDeclaration& declared, Case& c);

// For each operation: the type and the sizes; in place of those, a shape that is large on several axes at
// once; and everything else, to suit the shape.
void draw_attention_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_large_attention_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_attention_options(Dice& dice, const Declaration& declaration, Case& c);
void draw_rope_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_large_rope_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_rope_options(Dice& dice, const Declaration& declaration, Case& c);
void draw_rope_qk_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_rope_qk_options(Dice& dice, const Declaration& declaration, Case& c);
void draw_merge_shape(Dice& dice, const Declaration& declaration, Case& c);
void draw_merge_options(Dice& dice, const Declaration& declaration, Case& c);

// What the options of every operation start and end with: the views, the seed and the launch; an earlier
// call.
void draw_call(Dice& dice, const OpDeclaration& d, Index weight_of_dense, Case& c);
void draw_priming(Dice& dice, const Declaration& declaration, Index chance, Case& c);
Values draw_elementwise_values(Dice& dice);

// One of the families in which a fault still shows among many keys.
void draw_values_for_long_rows(Dice& dice, Case& c);

// A whole attention case as a model calls it: the `turn`-th of a schedule.
Case draw_model_call(Dice& dice, const Declaration& declaration, uint64_t turn);

// A whole attention case that is plain, with one long sum.
void draw_long_sum(Dice& dice, const OpDeclaration& declared, Case& c);

// The case as a server would hold it, if the kernel declares any of that. `may_grow` allows a larger batch.
Case draw_serving(const Scope& scope, Case c, int attempt, bool may_grow);

// The case, or the same with what fields that are drawn one by one seldom give. Its seed decides.
Case varied_at_times(const Scope& scope, Case c);

// Gives the fields under --where values that meet it; one that already does is kept, half the time. Other
// conditions, the kernel's among them, are forced more often with each attempt. The result may still have to
// be rejected. No condition may need tensors.
Case draw_selected(Dice& dice, const Scope& scope, Case c, int attempt);

}  // namespace attncheck
