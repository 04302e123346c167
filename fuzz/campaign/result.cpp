#include "fuzz/campaign/result.hpp"

#include <numeric>

#include "fuzz/case/operation.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/protocol/errors.hpp"

namespace attncheck {
namespace {

// A kernel may put sizes into its reasons, which would make them endless.
constexpr size_t kMostReasons = 32;

void count_reason(std::map<std::string, Index>& reasons, const std::string& reason, Index count) {
  reasons[listed_reason(reasons, reason)] += count;
}

// Only a whole gate is sure to draw all that is declared.
bool has_telling_gap(const RunResult& result) {
  if (result.mode == Mode::kGate && result.selection.shards <= 1) return !result.coverage.missed().empty();
  return std::ranges::any_of(result.gaps, [](const auto& entry) { return entry.second.beyond_chance; });
}

bool judged_too_little(const RunResult& result) {
  const Tally& tally = result.tally;
  return tally.passed == 0 || tally.most_are_lost() || tally.nearly_all_are_filtered() ||
         (result.mode != Mode::kFuzz && tally.judged() < result.planned) || !result.stopped_early.empty() ||
         !result.unjudged_files.empty() || !result.missing.empty() || has_telling_gap(result);
}

}  // namespace

bool is_filtered(const Verdict& verdict) {
  return verdict.outcome == Outcome::kUnsupported && (verdict.pass.empty() || verdict.pass == kSupports) &&
         !verdict.detail.starts_with(kNoMemory);
}

std::string listed_reason(const std::map<std::string, Index>& reasons, const std::string& reason) {
  if (reasons.contains(reason)) return reason;
  // One that differs from an earlier one only in its numbers is counted with that.
  const auto letters = [](std::string text) {
    std::erase_if(text, [](char letter) { return letter >= '0' && letter <= '9'; });
    return text;
  };
  const auto same =
      std::ranges::find(reasons, letters(reason), [&](const auto& entry) { return letters(entry.first); });
  if (same != reasons.end()) return same->first;
  if (reasons.size() < kMostReasons) return reason;
  return reason.starts_with(kNoMemory) ? kNoMemory : "other reasons";
}

uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3ULL;
  return hash ^ (hash >> 32);
}

Index cases_with(const Coverage& coverage, const std::string& name) {
  for (const CoverageTable* table : {&coverage.features, &coverage.sizes}) {
    if (const auto found = table->judged.find(name); found != table->judged.end()) return found->second;
  }
  return 0;
}

Index Tally::passed_with(size_t output) const {
  return std::accumulate(error_histograms[output].begin(), error_histograms[output].end(), Index{0});
}

double Tally::unjudged_share(size_t output) const {
  return std::min(1.0,
                  unjudged_shares[output] / static_cast<double>(std::max<Index>(1, passed_with(output))));
}

void Tally::add(const Case& c, const Verdict& verdict) {
  digest += hash_of(describe(c) + std::to_string(static_cast<int>(verdict.outcome)));

  if (!verdict.judged()) {
    ++(verdict.outcome == Outcome::kInconclusive ? inconclusive : unsupported);
    filtered += is_filtered(verdict) ? 1 : 0;
    count_reason(not_judged, verdict.detail, 1);
    return;
  }

  ++(verdict.failed() ? failed : passed);

  if (verdict.judged_share < 1) {
    ++sampled;
    sampled_shares += verdict.judged_share;
  }
  for (size_t output = 0; output < kOutputNames.size() && !verdict.failed(); ++output) {
    error_over_bound[output] = std::max(error_over_bound[output], verdict.error_over_bound[output]);
    if (!operation_of(c.op).is_bounded(c, output)) continue;
    unjudged_shares[output] += verdict.unjudged_share[output];
    ErrorHistogram& histogram = error_histograms[output];
    const auto bins = static_cast<double>(histogram.size());
    ++histogram[static_cast<size_t>(std::min(bins - 1, verdict.error_over_bound[output] * bins))];
  }
  if (!verdict.forward_path.empty()) {
    auto& counts = paths[verdict.forward_path];
    ++counts[c.op == Op::kRope ? "rope" : "forward"];
    if (c.mesh > 1) ++counts["forward_on_mesh"];
  }
  if (!verdict.backward_path.empty()) ++paths[verdict.backward_path]["backward"];
}

void Tally::add(const Tally& other) {
  for (Index Tally::*count : {&Tally::passed, &Tally::failed, &Tally::inconclusive, &Tally::unsupported,
                              &Tally::filtered, &Tally::skipped, &Tally::sampled}) {
    this->*count += other.*count;
  }
  sampled_shares += other.sampled_shares;
  digest += other.digest;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    error_over_bound[output] = std::max(error_over_bound[output], other.error_over_bound[output]);
    unjudged_shares[output] += other.unjudged_shares[output];
    for (size_t bin = 0; bin < error_histograms[output].size(); ++bin)
      error_histograms[output][bin] += other.error_histograms[output][bin];
  }
  for (const auto& [path, counts] : other.paths) {
    for (const auto& [kind, count] : counts) paths[path][kind] += count;
  }
  for (const auto& [reason, count] : other.not_judged) count_reason(not_judged, reason, count);
}

ExitCode exit_code(const RunResult& result) {
  if (!result.findings.empty()) return kExitFinding;
  if (result.interrupted) return kExitAborted;
  return judged_too_little(result) ? kExitTooLittle : kExitPassed;
}

}  // namespace attncheck
