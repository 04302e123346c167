#include "fuzz/probe/effects.hpp"

namespace attncheck {
namespace {

bool shows_effect(const Statement& line) {
  // These are followed by their rule, if they have one.
  constexpr std::array kRefitted{"misindexed"_id, "key-count"_id};
  if (line.is("in-backward"_id)) return shows_effect(std::get<Statements>(line.parameters.front()).front());
  if (std::ranges::any_of(kRefitted, [&](StatementId id) { return line.is(id); })) return true;
  if (mentions(line, "taken-from"_id)) return !mentions(line, "order-in-tiles"_id);
  if (line.is("depends-on-instead"_id) ||
      line == Statement("differs"_id, "weight", Statement("taken-to-be"_id, 0)))
    return true;
  if (mentions(line, "gets-zeros-for"_id)) return mentions(line, "mask-example"_id);
  return mentions(line, "in-place-of"_id) || line.is("wrong-frequency"_id) ||
         line.is("channel-not-rotated"_id) || line.is("wrong-pair"_id) || line.is("wrong-partner"_id) ||
         line.is("wrong-table-entry"_id) || line.is("effect"_id) || mentions(line, "term-wrong"_id);
}

// A fit that leaves some elements unexplained, or has a free number for each part, is no rule.
bool fits_in_part(const Statement& line) {
  constexpr std::array kLoose{"in-wrong-elements"_id, "in-most-wrong-elements"_id, "term-off-by-block"_id};
  return std::ranges::any_of(kLoose, [&](StatementId id) { return mentions(line, id); });
}

}  // namespace

bool has_part(const Statement& whole, const std::function<bool(const Statement&)>& is_such) {
  return is_such(whole) || std::ranges::any_of(whole.parameters, [&](const Statement::Value& value) {
           const Statements* const parts = std::get_if<Statements>(&value);
           return parts != nullptr &&
                  std::ranges::any_of(*parts, [&](const Statement& part) { return has_part(part, is_such); });
         });
}

bool mentions(const Statement& whole, StatementId id) {
  return has_part(whole, [=](const Statement& part) { return part.is(id); });
}

bool says_zero(const Statement& rule) {
  return has_part(rule, [](const Statement& part) { return part == Statement("taken-to-be"_id, 0); });
}

bool is_effect(const Diagnosis& found) { return !found.lines.empty() && shows_effect(found.lines.front()); }

bool is_rule(const Diagnosis& found) {
  constexpr std::array kVague{"in-wrong-elements"_id,
                              "depends-on"_id,
                              "depends-on-instead"_id,
                              "in-term-or-sum"_id,
                              "values-from-unused-slots"_id,
                              "not-on-large-cases"_id,
                              "effect"_id,
                              "some-pairs-where"_id,
                              "reads-foreign-slots"_id,
                              "page-in-place-of"_id,
                              "in-wrong-rows"_id,
                              "terms-interfere"_id,
                              "wrong-rescale"_id,
                              "wrong-after-rise"_id,
                              "term-off-by-block"_id,
                              "wrong-delta"_id,
                              "backward-wrong-lse"_id,
                              "factor-by-cell"_id,
                              "term-by-cell"_id};
  const auto is_vague = [&](const Statement& line) {
    return std::ranges::any_of(kVague, [&](StatementId id) { return mentions(line, id); });
  };
  return found.cause && !says_zero(found.cause) && !shows_effect(found.cause) &&
         std::ranges::none_of(found.lines, is_vague);
}

Diagnosis with_effects_marked(Diagnosis found) {
  const auto first = std::ranges::find(found.lines, found.cause);
  if (first != found.lines.end() && (shows_effect(*first) || fits_in_part(*first)) &&
      !mentions(*first, "effect"_id))
    *first = {"effect"_id, *first};
  return found;
}

}  // namespace attncheck
