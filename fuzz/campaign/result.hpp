// All that a run found out. Every report is made from this.
#pragma once

#include <map>
#include <utility>

#include "fuzz/campaign/coverage.hpp"
#include "fuzz/findings/finding.hpp"

namespace attncheck {

enum class Mode : uint8_t { kGate, kFuzz, kReplay };

// Passing cases by their largest error over bound, in equal steps from 0 to 1.
using ErrorHistogram = std::array<Index, 20>;

// A `supports` that drops more than this is hardly a filter any more, and drawing past it takes too long.
constexpr Index kMostFilteredForEachJudged = 32;

// Whether the case was left out before any call, by the kernel's declaration or its `supports`.
bool is_filtered(const Verdict& verdict);

// The key under which `reasons` counts this one, which keeps their number small.
std::string listed_reason(const std::map<std::string, Index>& reasons, const std::string& reason);

// FNV-1a.
uint64_t hash_of(std::string_view text);

struct Tally {
  Index passed = 0, failed = 0, inconclusive = 0, unsupported = 0;
  Index filtered =
      0;              // of the unsupported: by the kernel's declaration or `supports`, and so before any call
  Index skipped = 0;  // by steering: never run, and so not in total()
  Index sampled = 0;  // judged cases of which only some rows were judged
  double sampled_shares = 0;                                   // the sum of those cases' shares
  std::array<double, kOutputNames.size()> error_over_bound{};  // the largest of a passing case
  std::array<ErrorHistogram, kOutputNames.size()> error_histograms{};
  // Over the same cases: the sum of the shares of elements whose bound is too wide to tell them from zeros.
  std::array<double, kOutputNames.size()> unjudged_shares{};

  std::map<std::string, std::map<std::string, Index>>
      paths;                                // judged cases by the kernel's path, then by kind
  std::map<std::string, Index> not_judged;  // by reason

  uint64_t digest = 0;  // of every case and its outcome; a sum, so that shards add up to the whole

  Index judged() const { return passed + failed; }
  Index total() const { return judged() + inconclusive + unsupported; }
  double judged_share() const {
    return total() == 0 ? 0 : static_cast<double>(judged()) / static_cast<double>(total());
  }
  // The cases that the kernel claims, and that were not judged all the same.
  Index lost() const { return inconclusive + unsupported - filtered; }
  bool most_are_lost() const { return lost() > judged(); }
  bool nearly_all_are_filtered() const { return filtered > kMostFilteredForEachJudged * judged(); }
  double sampled_share() const { return sampled == 0 ? 1 : sampled_shares / static_cast<double>(sampled); }
  Index passed_with(size_t output) const;
  double unjudged_share(size_t output) const;
  void add(const Case& c, const Verdict& verdict);
  void add(const Tally& other);
};

// Which of a seed's cases a run was to judge.
struct Selection {
  Index shard = 0, shards = 1;  // from 0; no shards if an older report does not say
  std::optional<Index> cases;
  std::vector<std::string> where;  // as written
};

// A declared type, feature or size class that no judged case had.
struct Gap {
  Index tried = 0;             // the cases that had it
  std::string reason{};        // why most of those were not judged
  bool beyond_chance = false;  // they were so many that a longer run would hardly judge one
};

// The judged cases of a type, feature or size class.
Index cases_with(const Coverage& coverage, const std::string& name);

// What runs must agree on to be merged, each by its name: "declaration", "kernel file".
using Fingerprints = std::map<std::string, std::string>;

// One of the runs that a merged result is made of.
struct MergedRun {
  std::string folder, device;
  uint64_t seed = 0, digest = 0;
  Selection selection;
  Index judged = 0;
  double seconds = 0;
  std::string stopped_early;
  Fingerprints fingerprints{};
};

struct RunResult {
  std::string attncheck = ATTNCHECK_VERSION;  // that made the run
  Mode mode = Mode::kGate;
  std::string kernel;  // as the user named it
  std::string device;
  std::vector<std::pair<std::string, std::string>> versions;  // from the kernel's process: "PyTorch", "2.11"
  Fingerprints fingerprints;
  uint64_t seed = 0;
  Selection selection;
  std::vector<std::string> replay_options;  // those of the run that a replay needs too: "--timeout", "2s"
  double seconds = 0;
  Index planned =
      0;  // the cases that it was to judge; 0 if only time set a limit, or an older report does not say
  Tally tally;
  std::vector<Finding> findings;
  std::vector<KnownEntry> known;

  Coverage coverage;
  std::vector<std::string> untested;  // what the declared precisions stop testing, in words
  std::map<std::string, Gap> gaps;    // by the names in coverage.missed()
  std::map<std::string, std::string>
      unjudged_files;                    // the user's cases that were not judged in full, and why
  std::vector<std::string> passed_over;  // files in the user's folders that are not case files
  std::string stopped_early;             // why, if the run did not reach its end
  bool interrupted = false;              // by a signal, by too many hangs, or by a failure of the harness

  std::vector<MergedRun> merged;
  std::vector<std::string> missing;  // what keeps merged runs from being a whole, in words
};

enum ExitCode : int {
  kExitPassed = 0,
  kExitFinding = 1,
  kExitUsage = 2,
  kExitTooLittle = 3,
  kExitAborted = 4
};

ExitCode exit_code(const RunResult& result);

}  // namespace attncheck
