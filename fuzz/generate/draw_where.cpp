#include "fuzz/generate/draw_fields.hpp"

namespace attncheck {
namespace {

const Condition::Span& draw_span(Dice& dice, const Condition& condition) {
  return condition.spans[dice.between(0, std::ssize(condition.spans) - 1)];
}

FieldValue draw_value(Dice& dice, const Condition& condition) {
  const auto& [first, last] = draw_span(dice, condition);
  if (first == last) return first;
  if (const auto* low = std::get_if<double>(&first)) {
    // An open end is vast: stay near the other one, or near 0.
    const double high = std::min(std::get<double>(last), std::max(*low, 0.0) + 64);
    const double from = std::max(*low, high - 128);
    return from + (high - from) * dice.uniform();
  }
  const Index low = std::get<Index>(first);
  const Index high = std::min(std::get<Index>(last), 2 * low + 8192);
  return dice.weighted<Index>(
      {{1, low}, {1, high}, {4, dice.between(low, high)}, {4, dice.log_between(low, high)}});
}

// Sizes that were equal stay so, and the heads stay in whole groups.
void assign_in_step(const Scope& scope, const Field& field, const FieldValue& value, Case& c) {
  const Case before = c;
  field.assign(c, value);
  if (field.name == "q_len" && before.kv_len == before.q_len) c.kv_len = c.q_len;
  if (field.name == "kv_len" && before.kv_len == before.q_len && scope.condition_on("q_len") == nullptr)
    c.q_len = c.kv_len;
  if (field.name == "head_dim" && before.v_head_dim == before.head_dim) c.v_head_dim = c.head_dim;
  if (field.name == "heads" && (before.kv_heads == before.heads || c.heads % c.kv_heads != 0))
    c.kv_heads = c.heads;
  if (field.name == "kv_heads" && scope.condition_on("heads") == nullptr)
    c.heads = c.kv_heads * ceil_div(before.heads, before.kv_heads);
}

// Sets the condition's field, or moves one of the sizes that it relates.
void force(Dice& dice, const Scope& scope, const Condition& condition, Case& c) {
  const Field& field = *condition.field;
  if (condition.measure == Condition::Measure::kValue)
    return assign_in_step(scope, field, draw_value(dice, condition), c);
  const FieldValue value = field.get(c);
  const std::optional<Index> other = condition.operand_in(c);
  if (!other || !std::holds_alternative<Index>(value)) return;
  const Index size = std::get<Index>(value);
  if (condition.measure == Condition::Measure::kRemainder) {
    if (const Index raised = condition.raised(size, c); raised <= field.most)
      assign_in_step(scope, field, raised, c);
    return;
  }
  if (condition.measure == Condition::Measure::kProduct) {
    const Index factor = ceil_div(std::get<Index>(draw_value(dice, condition)), std::max<Index>(1, *other));
    if (factor >= field.least && factor <= field.most) assign_in_step(scope, field, factor, c);
    return;
  }
  const Condition::Span& span = draw_span(dice, condition);
  const Index gap = dice.log_between(1, std::max<Index>(1, std::min(size, *other)));
  const Index difference = std::clamp(std::get<Index>(span.last) > 0 ? gap : -gap,
                                      std::get<Index>(span.first), std::get<Index>(span.last));
  const auto [moved, target] = dice.percent(50)
                                   ? std::pair(&field, *other + difference)
                                   : std::pair(std::get<const Field*>(condition.operand), size - difference);
  if (target >= moved->least && target <= moved->most) moved->assign(c, target);
}

}  // namespace

Case draw_selected(Dice& dice, const Scope& scope, Case c, int attempt) {
  // Seldom at first, since values that meet a condition by themselves lie at more telling places.
  const Index insistence = 10 + attempt / 4;
  for (const Condition& condition : scope.declaration.of(c.op).where.conditions()) {
    if (DeclaredConditions::holds(condition, c)) continue;
    if (condition.field->kind == Field::Kind::kFlag || dice.percent(insistence))
      force(dice, scope, condition, c);
  }
  for (const Field& field : case_fields()) {
    const Condition* condition = scope.condition_on(field.name);
    if (condition == nullptr || (condition->allows(field.get(c)) && dice.percent(50))) continue;
    force(dice, scope, *condition, c);
  }
  for (const Condition& condition : scope.where) {
    if (!condition.holds(c) && dice.percent(insistence)) force(dice, scope, condition, c);
  }
  return c;
}

}  // namespace attncheck
