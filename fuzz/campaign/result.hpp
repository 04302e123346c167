// All that a run found out. Every report is made from this.
#pragma once

#include <map>
#include <utility>

#include "fuzz/campaign/coverage.hpp"
#include "fuzz/campaign/known.hpp"
#include "fuzz/judge/verdict.hpp"

namespace attncheck {

enum class Mode : uint8_t { kGate, kFuzz, kReplay };

struct Finding {
  CaseFile file;    // shrunk
  Verdict verdict;  // of that case
  std::vector<std::string> diagnosis;
  Case original;
  std::string source;    // where the original came from: a file, or "case 17"
  Index failures = 1;    // how many of the run's cases it accounts for
  Index unexamined = 0;  // of those: what they need is not known, so no known entry is made for them
  size_t turn = 0;       // when it took its place among a run's findings

  bool faint = false;  // it was never seen far outside its bound, so what it needs is partly luck
  bool fully_shrunk = true;
  bool confirmed = true;        // otherwise it did not come again, and says little about other failures
  std::string script{};         // the path of one that shows it without attncheck
  std::string unusual_input{};  // a sentence, if it takes input that a model would hardly give
  std::vector<Picture> pictures{}, original_pictures{};

  std::vector<std::string> size_rules{};      // of its diagnosis, as conditions: "kv_len%64!=0"
  std::vector<KnownEntry> further_entries{};  // for its other failures

  // For a known-findings file: together they cover all its examined failures.
  std::vector<KnownEntry> known_entries() const;
  // Counts a failure, as unexamined if it lacks something that the shrunk case needs.
  void count(const Case& seen, const Finding& shrunk);
  // Counts all of another finding's failures.
  void count(const Finding& other);
};

bool is_faint(const Verdict& failure);

// Keeps them in turn otherwise, and returns how many are on ordinary input.
size_t put_ordinary_first(std::vector<Finding>& findings);

// Passing cases by their largest error over bound, in equal steps from 0 to 1.
using ErrorHistogram = std::array<Index, 20>;

struct Tally {
  Index passed = 0, failed = 0, inconclusive = 0, unsupported = 0;
  Index skipped = 0;          // by steering: never run, and so not in total()
  Index sampled = 0;          // judged cases of which only some rows were judged
  double sampled_shares = 0;  // the sum of those cases' shares
  std::array<double, kOutputNames.size()> error_over_bound{};  // the largest of a passing case
  std::array<ErrorHistogram, kOutputNames.size()> error_histograms{};

  std::map<std::string, std::map<std::string, Index>>
      paths;                                // judged cases by the kernel's path, then by kind
  std::map<std::string, Index> not_judged;  // by reason

  uint64_t digest = 0;  // of every case and its outcome; a sum, so that shards add up to the whole

  Index judged() const { return passed + failed; }
  Index total() const { return judged() + inconclusive + unsupported; }
  double sampled_share() const { return sampled == 0 ? 1 : sampled_shares / static_cast<double>(sampled); }
  void add(const Case& c, const Verdict& verdict);
  void add(const Tally& other);
};

// Which of a seed's cases a run was to judge.
struct Selection {
  Index shard = 0, shards = 1;  // from 0; no shards if an older report does not say
  std::optional<Index> cases;
  std::vector<std::string> where;  // as written
};

// One of the runs that a merged result is made of.
struct MergedRun {
  std::string folder, device;
  uint64_t seed = 0, digest = 0;
  Selection selection;
  Index judged = 0;
  double seconds = 0;
  std::string stopped_early;
};

struct RunResult {
  Mode mode = Mode::kGate;
  std::string kernel;  // as the user named it
  std::string device;
  std::vector<std::pair<std::string, std::string>> versions;  // from the kernel's process: "PyTorch", "2.11"
  uint64_t seed = 0;
  Selection selection;
  std::vector<std::string> replay_options;  // those of the run that a replay needs too: "--timeout", "2s"
  double seconds = 0;
  Tally tally;
  std::vector<Finding> findings;
  std::vector<KnownEntry> known;

  Coverage coverage;
  std::string stopped_early;  // why, if the run did not reach its end
  bool interrupted = false;   // by a signal, by too many hangs, or by a failure of the harness

  std::vector<MergedRun> merged;
  std::vector<std::string> missing;  // the shards that a merged result lacks, in words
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
