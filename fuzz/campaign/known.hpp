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

// As a known-findings file holds it.
Json to_json(const KnownEntry& entry);

}  // namespace attncheck
