#include "fuzz/case/where.hpp"

#include <algorithm>
#include <cmath>

#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/properties.hpp"

namespace attncheck {
namespace {

std::optional<Index> size_in(const Case& c, const Field& field) {
  const FieldValue value = field.get(c);
  const auto* const size = std::get_if<Index>(&value);
  return size != nullptr && field.applies_to(c.op) ? std::optional(*size) : std::nullopt;
}

// A seed is a whole number too, and may have 53 bits.
Index saturated_product(Index a, Index b) {
  return b != 0 && a > Condition::kLargestProduct / b ? Condition::kLargestProduct : a * b;
}

// A server's kernel means "q_len<=kv_len" of each sequence.
bool holds_for_each_sequence(const Condition& condition, const Case& c) {
  if (condition.measure != Condition::Measure::kDifference || !c.is_ragged() ||
      (c.is_dense() && !c.is_per_sequence()))
    return true;
  const auto* const other = std::get_if<const Field*>(&condition.operand);
  const auto is_length = [](const Field* field) { return field->name == "q_len" || field->name == "kv_len"; };
  if (other == nullptr || !is_length(*other) || !is_length(condition.field)) return true;
  const Index sign = condition.field->name == "q_len" ? 1 : -1;
  return std::ranges::equal(q_lengths(c), kv_lengths(c), [&](Index queries, Index keys) {
    return queries == 0 || condition.allows(sign * (queries - keys));
  });
}

}  // namespace

bool Condition::allows(const FieldValue& measured) const {
  return std::ranges::any_of(
      spans, [&](const Span& span) { return span.first <= measured && measured <= span.last; });
}

std::optional<Index> Condition::operand_in(const Case& c) const {
  const auto* const other = std::get_if<const Field*>(&operand);
  return other != nullptr ? size_in(c, **other) : std::get<Index>(operand);
}

bool Condition::holds(const Case& c) const {
  if (measure == Measure::kValue) return field->applies_to(c.op) && allows(field->get(c));
  const std::optional<Index> size = size_in(c, *field);
  const std::optional<Index> other = operand_in(c);
  if (!size || !other) return false;
  if (measure == Measure::kProduct) return allows(saturated_product(*size, *other));
  return measure == Measure::kDifference ? allows(*size - *other) : *other > 0 && allows(*size % *other);
}

Index Condition::raised(Index size, const Case& c) const {
  const Index divisor = operand_in(c).value_or(0);
  if (divisor <= 0) return size;
  const Index remainder = size % divisor;
  if (allows(remainder)) return size;
  Index step = divisor;
  for (const Span& span : spans) {
    const Index first = std::get<Index>(span.first);
    if (first < divisor) step = std::min(step, (first - remainder + divisor) % divisor);
  }
  return size + step % divisor;
}

bool DeclaredConditions::holds(const Condition& condition, const Case& c) {
  return (condition.holds(c) && holds_for_each_sequence(condition, c)) ||
         (condition.lists_values_of("scale") && !c.scale &&
          condition.allows(1 / std::sqrt(static_cast<double>(c.head_dim))));
}

const Condition* DeclaredConditions::unmet(const Case& c) const {
  const auto found =
      std::ranges::find_if_not(conditions_, [&](const Condition& condition) { return holds(condition, c); });
  return found == conditions_.end() ? nullptr : &*found;
}

DeclaredConditions DeclaredConditions::on_fields() const {
  DeclaredConditions cheap = *this;
  std::erase_if(cheap.conditions_,
                [](const Condition& condition) { return needs_tensors(*condition.field); });
  return cheap;
}

}  // namespace attncheck
