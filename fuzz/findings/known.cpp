#include "fuzz/findings/known.hpp"

#include <fmt/format.h>

#include "fuzz/case/json_text.hpp"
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

Example read_example(const Json& json) {
  try {
    constexpr const char* kShape = R"({"case": {...}, "errors": {"out": 0.48}})";
    require_keys(json, {"case", "errors"}, kShape);
    if (json.size() != 2) throw BadInput(fmt::format("it must be an object like {}", kShape));
    return {case_file_from(json["case"]), symptoms_in(json)};
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("example: {}", error.what()));
  }
}

}  // namespace

KnownEntry known_entry_from(const Json& json) {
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
    entry.conditions.push_back(
        parse_condition(entry.where.emplace_back(condition.get<std::string>()), "where"));
  }
  entry.excused = symptoms_in(json);
  if (json.contains("example")) entry.example = read_example(json["example"]);
  return entry;
}

bool KnownEntry::selects(const Case& c) const {
  return std::ranges::all_of(conditions, [&](const Condition& condition) { return condition.holds(c); });
}

bool KnownEntry::covers(const Case& c, const Verdict& verdict) const {
  return verdict.failed() && !lapsed &&
         (verdict.failure == kind || (kind == Failure::kWrongValues && verdict.has_wrong_results())) &&
         excused.include(verdict) && selects(c);
}

std::vector<KnownEntry> load_known_file(const std::filesystem::path& path) {
  std::vector<KnownEntry> entries;
  std::string place;
  try {
    const Json json = parse_json(read_text_file(path, kLargestKnownFile));
    if (json.contains("where"))
      throw BadInput(R"(this is one entry: put it into {"version": 1, "known": [...]})");
    require_version(json, "known findings", 1);
    require_keys(json, {"version", "known"}, R"({"version": 1, "known": [...]})");
    if (!json.contains("known") || !json["known"].is_array())
      throw BadInput("known must be a list of entries");
    for (const Json& entry : json["known"]) {
      place = fmt::format("known[{}]: ", entries.size());
      require_keys(entry, {"where", "kind", "errors", "message", "example", "reason"},
                   R"({"where": ["head_dim=33.."], "kind": "crash", "reason": "..."})");
      entries.push_back(known_entry_from(entry));
    }
  } catch (const BadInput& error) {
    throw BadInput(fmt::format("{}: {}{}", path.string(), place, error.what()));
  }
  return entries;
}

void check_examples(std::vector<KnownEntry>& entries, const std::function<Verdict(const CaseFile&)>& replay) {
  for (KnownEntry& entry : entries) {
    if (!entry.example) continue;
    const Verdict first = replay(entry.example->file);
    if (!first.judged() || Symptoms::of(first).match(entry.example->symptoms)) continue;
    // Results that change from call to call, as from a stray read, tell no bug from another.
    const Verdict second = replay(entry.example->file);
    entry.lapsed = second.judged() && Symptoms::of(second).match(Symptoms::of(first));
  }
}

bool count_known(std::vector<KnownEntry>& entries, const Case& c, const Verdict& verdict) {
  bool covered = false;
  for (KnownEntry& entry : entries) {
    if (!verdict.judged() || !entry.selects(c)) continue;
    ++entry.judged;
    if (!entry.covers(c, verdict)) continue;
    ++entry.failures;
    entry.seen.add(Symptoms::of(verdict));
    covered = true;
  }
  return covered;
}

Json to_json(const KnownEntry& entry) {
  Json json{{"where", entry.where}, {"kind", name_of(entry.kind)}};
  json.update(to_json(entry.excused));
  if (entry.example) {
    json["example"]["case"] = to_json(entry.example->file);
    json["example"].update(to_json(entry.example->symptoms));
  }
  json["reason"] = entry.reason;
  return json;
}

}  // namespace attncheck
