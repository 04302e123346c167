#include "fuzz/campaign/known.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "fuzz/cases/json_text.hpp"
#include "fuzz/cases/neighbours.hpp"
#include "fuzz/diagnosis/head_count.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr size_t kLargestKnownFile = 1 << 20;

void require_keys(const Json& json, const std::vector<std::string_view>& keys, const char* shape) {
  if (!json.is_object()) throw BadInput(fmt::format("it must be an object like {}", shape));
  for (const auto& item : json.items()) {
    if (std::ranges::find(keys, item.key()) == keys.end())
      throw BadInput(unknown_name("field", item.key(), keys));
  }
}

std::string required_text(const Json& json, const char* key) {
  if (!json.contains(key) || !json[key].is_string() || json[key].get<std::string>().empty())
    throw BadInput(fmt::format("{} must be given, as text", key));
  return json[key].get<std::string>();
}

KnownEntry read_entry(const Json& json) {
  require_keys(json, {"where", "kind", "reason"},
               R"({"where": ["head_dim=33.."], "kind": "crash", "reason": "..."})");
  KnownEntry entry;
  const std::string kind = required_text(json, "kind");
  const auto* const found = std::ranges::find(kFailureNames, kind);
  if (found == kFailureNames.end())
    throw BadInput(unknown_name("kind", kind, {kFailureNames.begin(), kFailureNames.end()}));
  entry.kind = static_cast<Failure>(found - kFailureNames.begin());
  entry.reason = required_text(json, "reason");
  // Iterating over a lone string gives that string.
  const Json conditions = json.value("where", Json());
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!conditions.is_string() &&
      !(conditions.is_array() && std::all_of(conditions.begin(), conditions.end(), is_text))) {
    throw BadInput(R"(where must be a list of conditions, such as ["head_dim=33..", "causal=true"])");
  }
  for (const Json& condition : conditions) {
    entry.conditions.push_back(parse_condition(entry.where.emplace_back(condition.get<std::string>())));
  }
  return entry;
}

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
  if (field.name == "align") return c.align < 16 ? "align=.." + to_text(value) : "";
  if (field.name == "config") return "config=" + to_text(value);  // its number is a name, not a size
  if (field.name == "scale" && c.scale <= 0.0) return c.scale == 0.0 ? "scale=0" : "scale=..0";
  if (field.kind == Field::Kind::kInteger) return fmt::format("{}={}..", field.name, to_text(value));
  if (field.kind == Field::Kind::kNumber) return fmt::format("{}=..", field.name);
  if (field.fills_a_tensor()) {
    // Shrinking has found that the simpler choices pass.
    const auto simplest = std::ranges::find(field.choices, to_text(value));
    return fmt::format("{}={}", field.name, fmt::join(simplest, field.choices.end(), ","));
  }
  return fmt::format("{}={}", field.name, to_text(value));
}

// The same, widened to the case before it was shrunk, as long as that has the option at all. Without the
// condition, an entry would also excuse every case that lacks the option.
std::string condition_on(const Field& field, const Case& shrunk, const Case& original) {
  std::string text = condition_on(field, shrunk);
  if (text.empty() || field.is_default(original) || parse_condition(text).holds(original)) return text;
  if (field.name == "align") return condition_on(field, original);
  if (field.name == "scale") return "scale=..";
  return field.kind == Field::Kind::kChoice ? text + "," + to_text(field.get(original)) : text;
}

}  // namespace

bool KnownEntry::selects(const Case& c) const {
  return std::ranges::all_of(conditions, [&](const Condition& condition) { return condition.holds(c); });
}

bool KnownEntry::covers(const Case& c, const Verdict& verdict) const {
  return verdict.failed() &&
         (verdict.failure == kind || (kind == Failure::kWrongValues && verdict.has_wrong_results())) &&
         selects(c);
}

std::vector<KnownEntry> load_known_file(const std::filesystem::path& path) {
  std::vector<KnownEntry> entries;
  std::string place;
  try {
    const Json json = parse_json(read_text_file(path, kLargestKnownFile));
    if (json.contains("version") && json["version"] != 1)
      throw BadInput(fmt::format("version is {}, but this attncheck reads known findings of version 1",
                                 json_text(json["version"]).substr(0, 40)));
    require_keys(json, {"version", "known"}, R"({"version": 1, "known": [...]})");
    if (!json.contains("known") || !json["known"].is_array())
      throw BadInput("known must be a list of entries");
    for (const Json& entry : json["known"]) {
      place = fmt::format("known[{}]: ", entries.size());
      entries.push_back(read_entry(entry));
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}{}", path.string(), place, error.what()));
  }
  return entries;
}

bool count_known(std::vector<KnownEntry>& entries, const Case& c, const Verdict& verdict) {
  bool covered = false;
  for (KnownEntry& entry : entries) {
    if (!verdict.judged() || !entry.selects(c)) continue;
    ++entry.judged;
    if (!entry.covers(c, verdict)) continue;
    ++entry.failures;
    covered = true;
  }
  return covered;
}

KnownEntry entry_for(const Case& shrunk, const std::vector<std::string>& size_rules, const Case& original,
                     const Verdict& verdict) {
  KnownEntry entry;
  entry.kind = verdict.has_wrong_results() ? Failure::kWrongValues : verdict.failure;
  entry.reason = "why it is accepted";
  const auto add = [&](const std::string& text) {
    if (text.empty()) return;
    const Condition condition = parse_condition(text);
    if (!condition.holds(shrunk) || !condition.holds(original)) return;
    entry.where.push_back(text);
    entry.conditions.push_back(condition);
  };
  for (const Field& field : case_fields()) {
    const bool is_factor = field.name == "batch" || field.name == "heads";
    if (!is_factor || !has_head_count_rule(size_rules)) add(condition_on(field, shrunk, original));
  }
  // Shrinking has tried to do without these.
  add("kv_heads<heads");
  add("v_head_dim!=head_dim");
  std::ranges::for_each(size_rules, add);
  return entry;
}

KnownEntry joined(KnownEntry a, const KnownEntry& b) {
  std::erase_if(a.where, [&](const std::string& text) { return std::ranges::count(b.where, text) == 0; });
  a.conditions.clear();
  for (const std::string& text : a.where) a.conditions.push_back(parse_condition(text));
  return a;
}

void widen(std::vector<KnownEntry>& entries, const KnownEntry& more) {
  constexpr size_t kMostEntries = 6;
  const auto shared = [&](const KnownEntry& entry) {
    return std::ranges::count_if(
        entry.where, [&](const std::string& text) { return std::ranges::count(more.where, text) > 0; });
  };
  if (std::ranges::any_of(entries,
                          [&](const KnownEntry& entry) { return shared(entry) == std::ssize(entry.where); }))
    return;
  std::erase_if(entries, [&](const KnownEntry& entry) { return shared(entry) == std::ssize(more.where); });
  if (entries.size() < kMostEntries) {
    entries.push_back(more);
  } else {
    const KnownEntry wider = joined(*std::ranges::max_element(entries, {}, shared), more);
    widen(entries, wider);
  }
}

Json to_json(const KnownEntry& entry) {
  return {{"where", entry.where}, {"kind", name_of(entry.kind)}, {"reason", entry.reason}};
}

}  // namespace attncheck
