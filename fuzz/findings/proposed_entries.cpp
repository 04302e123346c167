#include "fuzz/findings/proposed_entries.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/case/unusual.hpp"
#include "fuzz/findings/finding.hpp"
#include "fuzz/isolate/head_count.hpp"
#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

// The condition that a field is in use, or as large as it is here; "" if the field tells nothing.
std::string condition_on(const Field& field, const Case& c) {
  const FieldValue value = field.get(c);
  if (field.name == "op") return "op=" + to_text(value);
  if (!field.matters(c) || field.name == "seed" || field.name == "calls") return {};
  if (is_shape_field(field)
          ? value == FieldValue(Index{1}) ||
                ((field.name == "v_head_dim" || field.name == "kv_heads") && field.is_default(c))
          : field.is_default(c))
    return {};
  if (field.name == "align") return is_misaligned(c) ? "align=.." + to_text(value) : "";
  if (field.name == "config") return "config=" + to_text(value);  // its number is a name, not a size
  if (field.name == "scale" && c.scale <= 0.0) return c.scale == 0.0 ? "scale=0" : "scale=..0";
  if (field.name == "scale" && c.scale < kTinyScale) return fmt::format("scale=0..{}", kTinyScale);
  if (field.kind == Field::Kind::kInteger) return fmt::format("{}={}..", field.name, to_text(value));
  if (field.kind == Field::Kind::kNumber) return fmt::format("{}=..", field.name);
  if (field.fills_a_tensor()) {
    // Shrinking has found that the simpler choices pass.
    const auto simplest = std::ranges::find(field.choices, to_text(value));
    return fmt::format("{}={}", field.name, fmt::join(simplest, field.choices.end(), ","));
  }
  return fmt::format("{}={}", field.name, to_text(value));
}

KnownEntry with_conditions(KnownEntry entry, std::vector<std::string> where) {
  entry.where = std::move(where);
  entry.conditions.clear();
  for (const std::string& text : entry.where) entry.conditions.push_back(parse_condition(text));
  return entry;
}

bool is_view_field(const Field& field) { return field.name.ends_with("_view"); }

// Whether one fault is often set off by either field.
bool stands_in_for(const Field& other, const Field& field) {
  const auto both = [&](const auto& has) { return has(field) && has(other); };
  return both(is_view_field) || both([](const Field& one) { return one.name.starts_with("window_"); }) ||
         both([](const Field& one) { return one.name.ends_with("head_dim"); });
}

// The form of a condition that holds for `seen`: "" if another condition says enough, and none if there is
// no such form.
std::optional<std::string> form_for(const Case& seen, const std::string& text, const Case& shrunk) {
  const Condition condition = parse_condition(text);
  const Field& field = *condition.field;
  if (condition.holds(seen)) return text;
  if (is_misaligned(shrunk) && is_misaligned(seen)) {
    if (is_view_field(field)) return "";
    if (field.name == "align") return condition_on(field, seen);
  }
  if (std::holds_alternative<const Field*>(condition.operand)) return std::nullopt;
  for (const Field& other : case_fields()) {
    if (!stands_in_for(other, field) || other.choices != field.choices) continue;
    std::string moved = std::string(other.name) + text.substr(text.find(field.name) + field.name.size());
    if (parse_condition(moved).holds(seen)) return moved;
  }
  if (field.is_default(seen)) return std::nullopt;
  // Shrinking has found that ordinary scales pass.
  if (field.name == "scale") return seen.scale <= 0.0 ? std::optional("scale=..0") : std::nullopt;
  // Shrinking would have taken a later choice to this one, and has found that the earlier ones pass.
  const auto place = [&](const Case& c) { return std::ranges::find(field.choices, to_text(field.get(c))); };
  if (place(seen) > place(shrunk)) return text + "," + to_text(field.get(seen));
  return std::nullopt;
}

bool implies(const Condition& narrow, const Condition& wide) {
  const auto is_inside = [&](const Condition::Span& span) {
    return std::ranges::any_of(wide.spans, [&](const Condition::Span& outer) {
      return outer.first <= span.first && span.last <= outer.last;
    });
  };
  return narrow.field == wide.field && narrow.measure == wide.measure && narrow.operand == wide.operand &&
         std::ranges::all_of(narrow.spans, is_inside);
}

bool demands(const KnownEntry& entry, const Condition& condition) {
  return std::ranges::any_of(entry.conditions, [&](const Condition& own) { return implies(own, condition); });
}

bool includes(const KnownEntry& wide, const KnownEntry& narrow) {
  return wide.kind == narrow.kind &&
         std::ranges::all_of(wide.conditions, [&](const Condition& own) { return demands(narrow, own); });
}

// A condition of `a`, with the values added that `b` lists for its field; "" if it lists none.
std::string with_values_of(const KnownEntry& b, const std::string& text, const Condition& condition) {
  if (demands(b, condition)) return text;
  for (size_t index = 0; index < b.where.size(); ++index) {
    const Condition& theirs = b.conditions[index];
    if (implies(condition, theirs)) return b.where[index];
    if (text.starts_with("head_dim=") && b.where[index].starts_with("head_dim=") &&
        text.find("..") == std::string::npos)
      return text + "," + b.where[index].substr(b.where[index].find('=') + 1);
    if (theirs.field != condition.field || theirs.field->kind != Field::Kind::kChoice) continue;
    std::vector<std::string_view> choices = condition.field->choices;
    std::erase_if(choices, [&](std::string_view choice) {
      return !condition.allows(std::string(choice)) && !theirs.allows(std::string(choice));
    });
    return fmt::format("{}={}", condition.field->name, fmt::join(choices, ","));
  }
  return {};
}

// Two least sizes that cross would give an entry for cases that are small in both.
bool differ_only_in_choices(const KnownEntry& a, const KnownEntry& b) {
  return a.kind == b.kind &&
         std::ranges::equal(a.conditions, b.conditions, [](const Condition& one, const Condition& other) {
           return one.field == other.field &&
                  (one.field->kind == Field::Kind::kChoice || one.field->name == "align" ||
                   (implies(one, other) && implies(other, one)));
         });
}

// One that is marginal or comes only sometimes may pass by luck, which would end the entry.
std::optional<Example> example_of(const Finding& finding) {
  const Verdict& verdict = finding.verdict;
  Symptoms symptoms = Symptoms::of(verdict);
  if (!verdict.has_wrong_results() || symptoms.empty() || !finding.confirmed || is_marginal(verdict) ||
      finding.file.subject.calls > 2 || !finding.file.after.empty() || finding.file.call)
    return std::nullopt;
  for (double& error : symptoms.errors) error = std::ceil(error * 1000) / 1000;
  return Example{{finding.file.subject}, symptoms};
}

// Nothing excused is anything excused.
Symptoms either(Symptoms one, const Symptoms& other) {
  if (one.empty() || other.empty()) return {};
  one.add(other);
  return one;
}

}  // namespace

void FailureSpread::add(const Case& c, const Verdict& failure) {
  add({1, {c.dtype}, {c.head_dim}, Symptoms::of(failure)});
}

void FailureSpread::add(const FailureSpread& more) {
  count += more.count;
  dtypes.insert(more.dtypes.begin(), more.dtypes.end());
  head_dims.insert(more.head_dims.begin(), more.head_dims.end());
  symptoms.add(more.symptoms);
}

KnownEntry narrowed(KnownEntry entry, const Finding& finding) {
  // Among so many failures, a type or one of a few head dims is not missing by chance.
  constexpr Index kManyFailures = 24;
  constexpr size_t kFewHeadDims = 6;
  FailureSpread spread = finding.spread;
  spread.add(finding.file.subject, finding.verdict);
  entry.excused = spread.symptoms.rounded_up();
  entry.example = example_of(finding);
  if (spread.count <= kManyFailures) return entry;

  std::vector<std::string> where = entry.where;
  const auto confine = [&](std::string_view name, const std::vector<FieldValue>& seen) {
    std::vector<std::string> values;
    for (const FieldValue& value : seen) {
      const auto allows = [&](const Condition& own) {
        return !own.lists_values_of(name) || own.allows(value);
      };
      if (std::ranges::all_of(entry.conditions, allows)) values.push_back(to_text(value));
    }
    if (values.empty()) return;
    std::erase_if(where,
                  [&](const std::string& text) { return parse_condition(text).lists_values_of(name); });
    where.push_back(fmt::format("{}={}", name, fmt::join(values, ",")));
  };
  const Field& dtype = field_named("dtype");
  std::vector<FieldValue> types;
  types.reserve(spread.dtypes.size());
  for (const DType type : spread.dtypes) types.emplace_back(std::string(format_of(type).name));
  if (types.size() < dtype.choices.size()) confine("dtype", types);
  if (spread.head_dims.size() <= kFewHeadDims)
    confine("head_dim", {spread.head_dims.begin(), spread.head_dims.end()});
  return with_conditions(entry, where);
}

KnownEntry entry_for(const Case& c, const std::vector<std::string>& size_rules, const Verdict& verdict) {
  std::vector<std::string> where;
  for (const Field& field : case_fields()) {
    const bool is_factor = field.name == "batch" || field.name == "heads";
    if (!is_factor || !has_head_count_rule(size_rules)) where.push_back(condition_on(field, c));
  }
  // Shrinking has tried to do without these.
  where.insert(where.end(), {"kv_heads<heads", "v_head_dim!=head_dim"});
  where.insert(where.end(), size_rules.begin(), size_rules.end());
  std::erase_if(where,
                [&](const std::string& text) { return text.empty() || !parse_condition(text).holds(c); });

  KnownEntry entry;
  entry.kind = verdict.has_wrong_results() ? Failure::kWrongValues : verdict.failure;
  entry.reason = "why it is accepted";
  return with_conditions(entry, where);
}

std::optional<KnownEntry> entry_covering(const Case& seen, const Finding& shrunk) {
  const KnownEntry entry = entry_for(shrunk.file.subject, shrunk.size_rules, shrunk.verdict);
  std::vector<std::string> where;
  for (const std::string& text : entry.where) {
    const std::optional<std::string> form = form_for(seen, text, shrunk.file.subject);
    // Beyond its features and sizes, what a marginal failure needs is luck.
    if (!form && !shrunk.marginal) return std::nullopt;
    if (form && !form->empty() && std::ranges::count(where, *form) == 0) where.push_back(*form);
  }
  return with_conditions(entry, where);
}

KnownEntry joined(const KnownEntry& a, const KnownEntry& b) {
  if (a.kind != b.kind) return a;
  std::vector<std::string> where;
  for (size_t index = 0; index < a.where.size(); ++index) {
    if (std::string text = with_values_of(b, a.where[index], a.conditions[index]); !text.empty())
      where.push_back(std::move(text));
  }
  KnownEntry both = with_conditions(a, where);
  both.excused = either(a.excused, b.excused);
  return both;
}

void widen(std::vector<KnownEntry>& entries, KnownEntry more) {
  const auto wider =
      std::ranges::find_if(entries, [&](const KnownEntry& entry) { return includes(entry, more); });
  if (wider != entries.end()) {
    wider->excused = either(wider->excused, more.excused);
    return;
  }
  std::erase_if(entries, [&](const KnownEntry& entry) {
    if (includes(more, entry)) more.excused = either(more.excused, entry.excused);
    return includes(more, entry);
  });
  const auto twin = std::ranges::find_if(
      entries, [&](const KnownEntry& entry) { return differ_only_in_choices(entry, more); });
  if (twin == entries.end()) {
    entries.push_back(std::move(more));
  } else {
    widen(entries, joined(*twin, more));
  }
}

}  // namespace attncheck
