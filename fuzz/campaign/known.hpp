// Known findings: failures that a team has recorded, which are reported but do not fail a run.
#pragma once

#include "fuzz/cases/case_file.hpp"
#include "fuzz/cases/where.hpp"
#include "fuzz/judge/verdict.hpp"

namespace attncheck {

struct KnownEntry {
  std::vector<std::string> where;  // as written
  std::vector<Condition> conditions;
  Failure kind = Failure::kWrongValues;
  std::string reason;
  Index judged = 0, failures = 0;  // in this run

  bool selects(const Case& c) const;
  bool covers(const Case& c, const Verdict& verdict) const;
  bool is_stale() const { return judged > 0 && failures == 0; }
};

// Throws BadInput, with the file, the entry and the cause.
std::vector<KnownEntry> load_known_file(const std::filesystem::path& path);

// Counts the case under the entries that select it. Returns whether one of them covers its failure.
bool count_known(std::vector<KnownEntry>& entries, const Case& c, const Verdict& verdict);

// An entry that covers a finding's shrunk and original case. It leaves out what lacks their features, or
// breaks a rule that they obey.
KnownEntry entry_for(const Case& shrunk, const std::vector<std::string>& size_rules, const Case& original,
                     const Verdict& verdict);

// Makes `entries` cover what `more` does too. They stay few, and are of one kind.
void widen(std::vector<KnownEntry>& entries, const KnownEntry& more);

// The entry with the conditions that both have.
KnownEntry joined(KnownEntry a, const KnownEntry& b);

// As a known-findings file holds it.
Json to_json(const KnownEntry& entry);

}  // namespace attncheck
