// Known findings: failures that a team has recorded, which are reported but do not fail a run.
#pragma once

#include "fuzz/case/where.hpp"
#include "fuzz/findings/symptoms.hpp"

namespace attncheck {

// A case that shows the bug, and how. Another bug would give other errors on it.
struct Example {
  CaseFile file;
  Symptoms symptoms;
};

struct KnownEntry {
  std::vector<std::string> where;  // as written
  std::vector<Condition> conditions;
  Failure kind = Failure::kWrongValues;
  std::string reason;
  Index judged = 0, failures = 0;  // in this run
  Symptoms excused{};
  std::optional<Example> example{};
  Symptoms seen{};      // of its failures in this run
  bool lapsed = false;  // its example no longer fails as recorded, so it covers nothing

  bool selects(const Case& c) const;
  bool covers(const Case& c, const Verdict& verdict) const;
  bool is_stale() const { return judged > 0 && failures == 0 && !lapsed; }
};

// Throws BadInput, with the file, the entry and the cause.
std::vector<KnownEntry> load_known_file(const std::filesystem::path& path);

// One entry of such a file, or of a report. Members of other names are passed over. Throws BadInput.
KnownEntry known_entry_from(const Json& json);

// Replays the entries' examples, and marks those that have lapsed.
void check_examples(std::vector<KnownEntry>& entries, const std::function<Verdict(const CaseFile&)>& replay);

// Counts the case under the entries that select it. Returns whether one of them covers its failure.
bool count_known(std::vector<KnownEntry>& entries, const Case& c, const Verdict& verdict);

// As a known-findings file holds it.
Json to_json(const KnownEntry& entry);

}  // namespace attncheck
