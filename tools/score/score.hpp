// Measures the harness itself: which faults it catches, and how soon, beside the pass rules of other suites.
#pragma once

#include "fuzz/findings/investigator.hpp"
#include "tools/worker/peer_rules.hpp"

namespace attncheck {

struct ScorePlan {
  WorkerOptions worker;  // its kernel is the correct one that the faults are compared with
  int jobs = 1;
  uint64_t first_seed = 1;
  Index seeds = 1;
  Index cases = 2000;         // for each fault and seed
  Index peer_cases = 200;     // of our shapes, for each fault
  Index variant_cases = 50;   // for each correct variant
  Index widest_cases = 3000;  // for each fault of logic, under the widest declaration
  bool explain = true;
  std::function<bool()> interrupted = [] { return false; };
};

struct FaultScore {
  std::string name;
  std::vector<Index> cases_to_catch;  // for each seed on which it was caught
  double seconds = 0;                 // to the first of those catches
  std::optional<Finding> finding;     // of that catch
  // The peer rules that catch it, where they pass the correct kernel.
  uint32_t peers_on_our_shapes = 0, peers_on_grid = 0;
  // If it is a fault of logic: the number of a case that catches it under the widest declaration, or 0 for a
  // miss.
  std::optional<Index> cases_at_widest;
};

bool is_about_rounding(std::string_view fault);

struct VariantScore {
  Index cases = 0, false_alarms = 0;
  Index peer_cases = 0;
  std::array<Index, kPeerRuleNames.size()> peer_false_alarms{};
};

// All three throw Unavailable if a kernel does not load, and Cancelled if interrupted.
class Scorer {
 public:
  explicit Scorer(ScorePlan plan);

  FaultScore score_fault(const std::string& name, const KernelAddress& kernel) const;
  void score_variant(const KernelAddress& kernel, VariantScore& total) const;

 private:
  using Source = std::function<std::optional<Case>(uint64_t index)>;
  // Gets each verdict in order, and returns whether to go on.
  using Sink = std::function<bool(const Checked&)>;

  WorkerOptions options_for(const KernelAddress& kernel) const;
  void run(const WorkerOptions& worker, const Source& source, bool peer_rules, const Sink& sink) const;
  Index cases_to_catch_at_widest(const KernelAddress& kernel) const;
  void run_for_peers(const KernelAddress& kernel, const std::vector<Case>& cases, const Sink& sink) const;
  uint32_t peers_that_catch(const KernelAddress& kernel, size_t suite) const;

  ScorePlan plan_;
  // Our shapes, then the grid; and what the rules say of the correct kernel on each case.
  std::array<std::vector<Case>, 2> peer_suites_;
  std::array<std::vector<uint32_t>, 2> baselines_;
};

// A fixed grid of the kind that other suites run: usual sizes, one option at a time, normal inputs.
std::vector<Case> peer_grid();

}  // namespace attncheck
