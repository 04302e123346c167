#include "fuzz/cases/generator.hpp"

#include <rapidcheck.h>

#include "fuzz/cases/budget.hpp"
#include "fuzz/cases/draw_fields.hpp"
#include "fuzz/cases/neighbours.hpp"
#include "fuzz/cases/priming.hpp"
#include "fuzz/cases/properties.hpp"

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

Op draw_op(Dice& dice, const Declaration& declaration) {
  const bool rope = declaration.rope.offered && (!declaration.attention.offered || dice.percent(12));
  return rope ? Op::kRope : Op::kAttention;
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
    draw_shape(dice, declaration.of(c.op), c);
    c = draw_selected(dice, scope, c, attempt);
    draw_options(dice, declaration, c);
  }
  c = canonical(draw_selected(dice, scope, c, attempt));
  if (!scope.admits(c)) return std::nullopt;
  return with_slices(dice, scope, fit_to_budget(dice, scope, c));
}

// Enough for some dozens in a gate, which on a GPU has more cases unless the kernel compiles.
Index bulky_percent(const Declaration& declaration) {
  return declaration.on_gpu && run_length(declaration) == 1 ? 1 : 2;
}

std::optional<Case> draw_bulky_case(Dice& dice, const Scope& scope, int attempt) {
  Case c;
  c.op = draw_op(dice, scope.declaration);
  draw_bulky_shape(dice, scope.declaration, c);
  c = draw_selected(dice, scope, c, attempt);
  draw_options(dice, scope.declaration, c);
  c = canonical(draw_selected(dice, scope, c, attempt));
  if (!scope.admits(c)) return std::nullopt;
  return with_slices(dice, scope, fit_bulky_to_budget(scope, c));
}

// The first of draw(dice, scope, attempt) that the scope admits. A case is drawn too large and then cut down,
// so what must be read off its tensors is asked only at the end.
template <class Draw>
std::optional<Case> first_admitted(Dice& dice, const Scope& scope, int attempts, const Draw& draw) {
  Scope on_fields = scope;
  std::erase_if(on_fields.where, [](const Condition& condition) { return needs_tensors(*condition.field); });
  for (OpDeclaration* op : {&on_fields.declaration.attention, &on_fields.declaration.rope})
    op->where = op->where.on_fields();
  for (int attempt = 0; attempt < attempts; ++attempt) {
    if (std::optional<Case> c = draw(dice, on_fields, attempt); c && scope.admits(*c)) return c;
  }
  return std::nullopt;
}

std::optional<Case> draw_case(const Scope& scope, const rc::Random& random) {
  // With dice of its own, the share of bulky cases has no bearing on the others.
  Dice aside(rc::Random(random).split());
  if (aside.percent(bulky_percent(scope.declaration))) {
    if (std::optional<Case> bulky = first_admitted(aside, scope, kAttemptsAtKind, draw_bulky_case))
      return bulky;
  }
  Dice dice(random);
  return first_admitted(dice, scope, kAttempts, draw_usual_case);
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
    std::optional<Case> c = draw_case(narrowed, rc::Random(rc::Random::Key{seed, index, attempt, 0}));
    if (!c) break;
    if (c->primed && needs_compile(priming_case(*c, declaration))) c->primed_by = Priming::kValues;
    if (!needs_compile(*c) && elements(*c) <= affordable && scope.admits(*c)) return *c;
  }
  Case reseeded = first;
  reseeded.seed += static_cast<Index>(index % run_length(declaration));
  return scope.admits(reseeded) ? reseeded : first;
}

}  // namespace

rc::Gen<Case> cases_in(const Scope& scope) {
  return [scope](const rc::Random& random, int /*size*/) {
    const std::optional<Case> drawn = draw_case(scope, random);
    if (!drawn) throw rc::GenerationFailure("no case is both declared and selected");
    return rc::shrinkable::shrinkRecur(
        *drawn, [scope](const Case& c) { return rc::seq::fromContainer(smaller_neighbours(c, scope)); });
  };
}

std::optional<Case> generate_case(const Scope& scope, uint64_t seed, uint64_t index) {
  const uint64_t first_index = index - index % run_length(scope.declaration);
  const std::optional<Case> first = draw_case(scope, rc::Random(rc::Random::Key{seed, first_index, 0, 0}));
  return first && index != first_index ? draw_sibling(*first, scope, seed, index) : first;
}

}  // namespace attncheck
