#include "fuzz/generate/generator.hpp"

#include <rapidcheck.h>

#include "fuzz/case/operation.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/case/properties.hpp"
#include "fuzz/generate/budget.hpp"
#include "fuzz/generate/draw_fields.hpp"
#include "fuzz/generate/model_config.hpp"
#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

constexpr int kAttempts = 2000;
// At a special kind of case, in place of which a usual one will do.
constexpr int kAttemptsAtKind = 16;

// Some tensors become slices of a larger one, as K and V are of a cache. That adds no work, so it comes last.
Case with_slices(Dice& dice, const Scope& scope, Case c) {
  if (!dice.percent(5)) return c;
  for (View Case::*view : kViewMembers) {
    Case sliced = c;
    sliced.*view = View::kSliced;
    if (c.*view == View::kDense && dice.percent(60) && scope.admits(canonical(sliced))) c = canonical(sliced);
  }
  return c;
}

struct OpDraws {
  void (*shape)(Dice&, const Declaration&, Case&);
  void (*large_shape)(Dice&, const Declaration&, Case&);
  void (*options)(Dice&, const Declaration&, Case&);
};

OpDraws draws_of(Op op) {
  switch (op) {
    case Op::kRope: return {draw_rope_shape, draw_large_rope_shape, draw_rope_options};
    case Op::kRopeQk: return {draw_rope_qk_shape, draw_large_rope_shape, draw_rope_qk_options};
    case Op::kMerge: return {draw_merge_shape, draw_large_rope_shape, draw_merge_options};
    case Op::kAttention: break;
  }
  return {draw_attention_shape, draw_large_attention_shape, draw_attention_options};
}

Op draw_op(Dice& dice, const Declaration& declaration) {
  std::vector<Op> others;
  std::ranges::copy_if(kOps, std::back_inserter(others),
                       [&](Op op) { return op != Op::kAttention && declaration.of(op).offered; });
  if (others.empty() || (declaration.attention.offered && !dice.percent(12 * std::ssize(others))))
    return Op::kAttention;
  return others.size() == 1 ? others[0] : others[dice.between(0, std::ssize(others) - 1)];
}

// Where a length is fixed, a shape that is drawn for its length would be just another case.
bool lengths_are_free(const Scope& scope) {
  return scope.condition_on("kv_len") == nullptr && scope.condition_on("q_len") == nullptr;
}

std::optional<Case> draw_usual_case(Dice& dice, const Scope& scope, int attempt) {
  const Declaration& declaration = scope.declaration;
  Case c;
  c.op = draw_op(dice, declaration);
  if (c.op == Op::kAttention && dice.percent(5) && lengths_are_free(scope)) {
    draw_long_sum(dice, declaration.attention, c);
  } else {
    draws_of(c.op).shape(dice, declaration, c);
    c = draw_selected(dice, scope, c, attempt);
    draws_of(c.op).options(dice, declaration, c);
  }
  c = canonical(draw_serving(scope, draw_selected(dice, scope, c, attempt), attempt, true));
  if (!scope.admits(c)) return std::nullopt;
  return with_slices(dice, scope, fit_to_budget(dice, scope, c));
}

// Enough for some dozens in a gate. With `cross`, the calls of models bring long batches too.
Index large_percent(const Declaration& declaration) {
  const bool has_others =
      declaration.on_gpu || (!declaration.in_python && declaration.attention.has(ATTNCHECK_CROSS));
  return has_others && run_length(declaration) == 1 ? 1 : 2;
}

std::optional<Case> draw_large_case(Dice& dice, const Scope& scope, int attempt) {
  Case c;
  c.op = draw_op(dice, scope.declaration);
  draws_of(c.op).large_shape(dice, scope.declaration, c);
  c = draw_selected(dice, scope, c, attempt);
  draws_of(c.op).options(dice, scope.declaration, c);
  c = canonical(draw_serving(scope, draw_selected(dice, scope, c, attempt), attempt, false));
  if (!scope.admits(c)) return std::nullopt;
  return with_slices(dice, scope, fit_large_to_budget(scope, c));
}

// The first of draw(dice, scope, attempt) that the scope admits. A case is drawn too large and then cut down,
// so what must be read off its tensors is asked only at the end.
template <class Draw>
std::optional<Case> first_admitted(Dice& dice, const Scope& scope, int attempts, const Draw& draw) {
  Scope on_fields = scope;
  std::erase_if(on_fields.where, [](const Condition& condition) { return needs_tensors(*condition.field); });
  for (const Op op : kOps) on_fields.declaration.of(op).where = scope.declaration.of(op).where.on_fields();
  for (int attempt = 0; attempt < attempts; ++attempt) {
    if (std::optional<Case> c = draw(dice, on_fields, attempt); c && scope.admits(*c)) return c;
  }
  return std::nullopt;
}

std::optional<Case> draw_case(const Scope& scope, const rc::Random& random) {
  if (scope.model) {
    Dice dice = dice_of(random);
    return first_admitted(dice, scope, kAttempts, draw_configured_case);
  }
  // With dice of its own, the share of large cases has no bearing on the others.
  Dice aside = dice_of(rc::Random(random).split());
  if (aside.percent(large_percent(scope.declaration))) {
    if (std::optional<Case> large = first_admitted(aside, scope, kAttemptsAtKind, draw_large_case))
      return large;
  }
  Dice dice = dice_of(random);
  return first_admitted(dice, scope, kAttempts, draw_usual_case);
}

// The turn of case `index` among the calls of models, if it is one.
std::optional<uint64_t> model_turn(const Declaration& declaration, uint64_t index) {
  constexpr uint64_t kPeriod = 12, kPeriodOfRuns = 8;
  if (!declaration.attention.offered) return std::nullopt;
  // A run's first case decides what is compiled, so those have a schedule of their own.
  if (const uint64_t length = run_length(declaration); length > 1 && index % length == 0) {
    const uint64_t run = index / length;
    return run % kPeriodOfRuns == kPeriodOfRuns - 1 ? std::optional(run / kPeriodOfRuns) : std::nullopt;
  }
  return index % kPeriod == kPeriod - 1 ? std::optional(index / kPeriod) : std::nullopt;
}

std::optional<Case> draw_model_case(const Scope& whole, const rc::Random& random, uint64_t turn) {
  Dice own = dice_of(random);
  return first_admitted(own, whole, kAttemptsAtKind, [&](Dice& dice, const Scope& scope, int attempt) {
    // What a kernel's conditions rule out is left for other turns: a decode kernel gets more decodes.
    constexpr uint64_t kStride = 251;
    const Case drawn =
        draw_model_call(dice, scope.declaration, turn + kStride * static_cast<uint64_t>(attempt / 2));
    const Case c = canonical(draw_serving(scope, draw_selected(dice, scope, drawn, attempt), attempt, false));
    // Conditions on the sizes may have made it another case altogether, which nothing has cut down.
    const bool affordable =
        milliseconds(c, scope.declaration) <= 1.25 * milliseconds(drawn, scope.declaration);
    return affordable && scope.admits(c) ? std::optional(sampled_to_budget(scope, c)) : std::nullopt;
  });
}

// Case `index` of a run, before any regard to what is compiled.
std::optional<Case> draw_numbered(const Scope& scope, uint64_t seed, uint64_t index, uint64_t attempt) {
  // Another seed starts elsewhere in the schedule.
  constexpr uint64_t kTurnsApart = 250, kStarts = 9973;
  std::optional<uint64_t> turn = attempt <= 4 ? model_turn(scope.declaration, index) : std::nullopt;
  if (turn) *turn += seed % kStarts * kTurnsApart;
  try {
    return cases_in(scope, turn)(rc::Random({seed, index, attempt, 0})).value();
  } catch (const rc::GenerationFailure&) {
    return std::nullopt;
  }
}

// The scope of the cases that need no other compile than `first` does.
Scope compiled_like(const Case& first, Scope scope) {
  std::vector<std::string> names = scope.declaration.of(first.op).compiles_on;
  names.insert(names.end(), {"op", "backward"});
  for (const std::string& name : names) {
    const Field& field = field_named(name);
    if (!field.matters(first)) continue;
    Condition same{&field, {{field.get(first), field.get(first)}}};
    if (field.fills_a_tensor() && !field.is_default(first)) {
      same.spans.clear();
      for (const std::string_view choice : std::span(field.choices).subspan(1))
        same.spans.push_back({std::string(choice), std::string(choice)});
    }
    scope.where.insert(scope.where.begin(), same);
  }
  return scope;
}

// --where also says which programs the user is willing to have compiled.
Case primed_within(const Scope& scope, const Case& c) {
  if (!c.primed || !scope.declaration.compiles()) return c;
  const Case earlier = priming_case(c, scope.declaration);
  const std::vector<std::string>& compiled_in = scope.declaration.of(c.op).compiles_on;
  const bool strays = std::ranges::any_of(scope.where, [&](const Condition& condition) {
    return std::ranges::count(compiled_in, condition.field->name) > 0 && !condition.holds(earlier);
  });
  Case plainer = c;
  plainer.primed_by = Priming::kValues;
  return strays && scope.admits(plainer) ? plainer : c;
}

Case draw_sibling(const Case& first, const Scope& scope, uint64_t seed, uint64_t index) {
  const Declaration& declaration = scope.declaration;
  const auto needs_compile = [&](const Case& c) {
    return compile_key(declaration, c) != compile_key(declaration, first);
  };
  const Scope narrowed = compiled_like(first, scope);
  // With its sizes fixed, a case may be unable to afford a mask or a bias.
  const double affordable = std::max(8 * kElementBudget, 2 * elements(first));
  constexpr uint64_t kSiblingAttempts = 16;
  for (uint64_t attempt = 1; attempt <= kSiblingAttempts; ++attempt) {
    std::optional<Case> c = draw_numbered(narrowed, seed, index, attempt);
    if (!c) break;
    if (c->primed && needs_compile(priming_case(*c, declaration))) c->primed_by = Priming::kValues;
    // A plan that the first case's priming call has left would fail them all, and none alone.
    if (first.primed_by == Priming::kViews)
      std::tie(c->primed, c->primed_by) = std::pair(true, Priming::kViews);
    const bool fits =
        elements(*c) <= affordable ||
        (model_turn(declaration, index) && milliseconds(*c, declaration) <= 4 * model_budget(declaration));
    if (!needs_compile(*c) && fits && scope.admits(*c)) return *c;
  }
  Case reseeded = first;
  reseeded.seed += static_cast<Index>(index % run_length(declaration));
  return scope.admits(reseeded) ? reseeded : first;
}

}  // namespace

rc::Gen<Case> cases_in(const Scope& scope, std::optional<uint64_t> model_turn) {
  return [scope, model_turn](const rc::Random& random, int /*size*/) {
    std::optional<Case> drawn =
        model_turn && !scope.model ? draw_model_case(scope, random, *model_turn) : std::nullopt;
    if (!drawn) drawn = draw_case(scope, random);
    if (!drawn) throw rc::GenerationFailure("no case is both declared and selected");
    const Case whole = varied_at_times(scope, *drawn);
    return rc::shrinkable::shrinkRecur(
        whole, [scope](const Case& c) { return rc::seq::fromContainer(smaller_neighbours(c, scope)); });
  };
}

std::optional<Case> generate_case(const Scope& scope, uint64_t seed, uint64_t index) {
  const uint64_t first_index = index - index % run_length(scope.declaration);
  const std::optional<Case> first = draw_numbered(scope, seed, first_index, 0);
  if (!first) return std::nullopt;
  const Case leader = primed_within(scope, *first);
  return index == first_index ? leader : draw_sibling(leader, scope, seed, index);
}

}  // namespace attncheck
