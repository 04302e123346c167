// Last changes to a case that has its final sizes. Each has dice of its own, and so changes no other draw.
#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/fields.hpp"
#include "fuzz/generate/draw_fields.hpp"
#include "fuzz/generate/exact_values.hpp"

namespace attncheck {
namespace {

// Outputs are not all laid out alike: a gradient follows its input, or is a slice of one packed dQKV. A
// kernel in Python is given `out` at most.
Case with_unlike_outputs_at_times(const Scope& scope, const Case& c) {
  if (scope.declaration.in_python || strided_level(c.out_view) == ATTNCHECK_STRIDED_NONE) return c;
  std::vector<bool Case::*> flags;
  for (const Operand& operand : operation_of(c.op).operands()) {
    if (operand.stays_dense != nullptr && element_count(operand.shape_in(c)) > 0)
      flags.push_back(operand.stays_dense);
  }
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.q_len), 1, 0}));
  if (flags.size() < 2 || !dice.percent(60)) return c;
  const Index dense = dice.between(1, (Index{1} << flags.size()) - 2);  // some, but not all
  Case unlike = c;
  for (size_t n = 0; n < flags.size(); ++n) unlike.*flags[n] = (dense >> n & 1) != 0;
  return scope.admits(unlike) ? unlike : c;
}

// The recipe empties the last sequence, which no other follows.
Case with_empty_sequence_inside_at_times(const Scope& scope, const Case& c) {
  if (c.op != Op::kAttention || c.kv_lens != KvLens::kZero || c.batch < 2 || c.batch > 16) return c;
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.batch), 2, 0}));
  Case moved = c;
  moved.listed_kv_lens = kv_lengths(c);
  if (c.q_lens != QLens::kNone) moved.listed_q_lens = q_lengths(c);
  const Index place = dice.between(0, c.batch - 2);
  for (std::vector<Index>* lengths : {&moved.listed_kv_lens, &moved.listed_q_lens}) {
    if (!lengths->empty()) std::swap((*lengths)[place], lengths->back());
  }
  if (!dice.percent(65)) return c;
  // The recipes also leave it without queries, and so without empty rows to write.
  if (!moved.listed_q_lens.empty() && dice.percent(70)) moved.listed_q_lens[place] = dice.between(1, c.q_len);
  moved = canonical(moved);
  return scope.admits(moved) ? moved : c;
}

// A model expands one mask or bias to all its heads or batch rows. That view seldom meets such an axis by
// chance.
Case with_expanded_pairs_at_times(const Scope& scope, const Case& c) {
  constexpr Index kMostPairs = 1 << 17;
  if (c.op != Op::kAttention || c.batch * c.heads == 1 || c.batch * c.heads * c.q_len * c.kv_len > kMostPairs)
    return c;
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.heads), 3, 0}));
  const View view =
      c.heads == 1 || (c.batch > 1 && dice.percent(50)) ? View::kBroadcastBatch : View::kBroadcastHeads;
  Case expanded = c;
  if (dice.percent(15)) std::tie(expanded.mask_axes, expanded.mask_view) = std::pair(Axes::kBoth, view);
  if (dice.percent(20)) std::tie(expanded.bias_axes, expanded.bias_view) = std::pair(Axes::kBoth, view);
  expanded = canonical(expanded);
  return scope.admits(expanded) ? expanded : c;
}

// Some families give Q its first channels alone, and under a wide declaration they make up most cases. A
// kernel treats the last ones apart: they are a tile's remainder, or the rotated part of a latent cache.
Case with_reversed_channels_at_times(const Scope& scope, const Case& c) {
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.head_dim), 4, 0}));
  Case reversed = c;
  reversed.reversed_channels = dice.percent(50);
  reversed = canonical(reversed);
  return scope.admits(reversed) ? reversed : c;
}

// A plan whose key has the strides of every tensor but one shows only after a call that differs in that one.
Case with_one_view_after_none_at_times(const Scope& scope, const Case& c) {
  constexpr Index kMostPairs = 1 << 22;
  if (c.primed || has_a_view(c) || c.batch * c.heads * c.q_len * c.kv_len > kMostPairs) return c;
  Dice dice = dice_of(rc::Random({static_cast<uint64_t>(c.seed), static_cast<uint64_t>(c.q_len), 5, 0}));
  const bool has_few_programs = std::ranges::count(scope.declaration.of(c.op).compiles_on, "q_view") > 0;
  if (!dice.percent(has_few_programs ? 35 : 4)) return c;
  std::vector<Case> choices;
  for (View Case::*view : kViewMembers) {
    Case one = c;
    one.*view = View::kPadded;
    one.align = std::max<Index>(16, scope.declaration.of(c.op).align);
    one.primed = true;
    one.primed_by = Priming::kViews;
    one = canonical(one);
    // A key is often made of the forward call's arguments.
    if (one.*view != View::kDense && scope.admits(one))
      choices.insert(choices.end(), view == &Case::do_view ? 3 : 1, one);
  }
  return choices.empty() ? c : choices[dice.between(0, std::ssize(choices) - 1)];
}

}  // namespace

Case varied_at_times(const Scope& scope, Case c) {
  for (const auto vary :
       {with_exact_values_at_times, with_unlike_outputs_at_times, with_empty_sequence_inside_at_times,
        with_expanded_pairs_at_times, with_reversed_channels_at_times, with_one_view_after_none_at_times})
    c = vary(scope, c);
  return c;
}

}  // namespace attncheck
