// The times that bench and tune measured, and their means.
#pragma once

#include "fuzz/campaign/result.hpp"
#include "tools/bench/suites.hpp"

namespace attncheck {

constexpr std::array<const char*, 2> kTimedPassNames{"forward", "backward"};

// Of one pass, over the rounds, in seconds.
struct Timing {
  double median = 0;
  double spread = 0;  // from the first quartile to the third

  static Timing of(std::vector<double> rounds);
};

// Whether `now` is slower than noise explains: by more than both spreads, and by more than 5%.
bool is_slowdown(const Timing& before, const Timing& now);

struct BenchEntry {
  Case subject;  // as the contestant was given it
  Verdict verdict;
  std::vector<Timing> passes;  // forward, then backward; none unless the verdict is a pass
};

// Of an entry that failed. Its case is not shrunk.
Finding finding_of(const BenchEntry& entry);

struct BenchRow {
  BenchCase problem;
  std::vector<BenchEntry> entries;  // one for each contestant
};

// The contestants are kernels, or one kernel's launch configurations. The first sets the pace.
struct BenchResult {
  std::vector<std::string> names, devices;
  std::vector<BenchRow> rows;
};

// In rate_unit(c), with the backward pass counted as 2.5 forward ones.
double rate_of(const Case& c, size_t pass, const Timing& timing);
// "TFLOP/s" or "GB/s".
const char* rate_unit(const Case& c);

// One contestant on one pass of a pattern's cases.
struct PatternMean {
  std::string pattern;
  size_t pass = 0, contestant = 0;

  Index timed = 0;
  double rate = 0;  // the geometric mean
  std::string unit;

  // The first contestant's time over this one's, on the cases that both were timed on.
  Index compared = 0;
  double speedup = 0;  // the geometric mean
  double worst = 0, best = 0;
  Case worst_case;
};

// The pattern that holds every case that counts operations, where they have several.
constexpr const char* kAllPatterns = "all";

// By pattern as they first appear and kAllPatterns last, then by pass, then by contestant.
std::vector<PatternMean> pattern_means(const BenchResult& result);

}  // namespace attncheck
