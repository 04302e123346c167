// One fault of a kernel, with the smallest case that shows it.
#pragma once

#include <map>

#include "fuzz/findings/proposed_entries.hpp"
#include "fuzz/isolate/trials.hpp"

namespace attncheck {

struct Finding {
  CaseFile file;    // shrunk
  Verdict verdict;  // of that case
  Statements diagnosis;
  Case original;
  std::string source;    // where the original came from: a file, or "case 17"
  Index failures = 1;    // how many of the run's cases it accounts for
  Index unexamined = 0;  // of those: what they need is not known, so no known entry is made for them
  size_t turn = 0;       // when it took its place among a run's findings

  bool marginal = false;  // it was never seen far outside its bound, so what it needs is partly luck
  bool fully_shrunk = true;
  bool confirmed = true;      // otherwise it did not come again, and says little about other failures
  std::string script{};       // the path of one that shows it without attncheck
  Statement unusual_input{};  // if it takes input that a model would hardly give
  std::optional<CaseFile> generated{};  // if it is on saved tensors: a case that shows it without them
  std::vector<Picture> pictures{}, original_pictures{};

  std::vector<std::string> size_rules{};       // of its diagnosis, as conditions: "kv_len%64!=0"
  SizeTests tests{};                           // those, and rules that no condition can say
  std::map<std::string, Index> least_sizes{};  // at which it was seen to fail; by default, the case's own
  std::vector<KnownEntry> further_entries{};   // for its other failures
  FailureSpread spread{};
  std::vector<KnownEntry> reported_entries{};  // if it was read from a report, which holds no spread

  bool passes_tests(const Case& c) const;
  bool needs_earlier_call() const { return file.subject.primed || !file.after.empty(); }
  void note_unusual_input();

  // For a known-findings file: together they cover all its examined failures.
  std::vector<KnownEntry> known_entries() const;
  // Counts a failure, as unexamined if it lacks something that the shrunk case needs.
  void count(const Case& seen, const Verdict& failure, const Finding& shrunk);
  // Counts all of another finding's failures.
  void count(const Finding& other);
};

bool is_marginal(const Verdict& failure);

// A fault on a GPU ends its context, as a segfault ends a process.
bool is_crash(const Verdict& failure);

// Worst first. Nothing tells a user of wrong results or damaged memory, while an error is a clean refusal.
enum class Severity : uint8_t { kSilent, kCoarse, kCrash, kError, kUnusualInput };

Severity severity_of(const Finding& finding);

// Keeps them in turn otherwise, and returns how many are of the worst kind: those keep their places.
size_t put_worst_first(std::vector<Finding>& findings);

}  // namespace attncheck
