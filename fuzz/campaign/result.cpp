#include "fuzz/campaign/result.hpp"

#include "fuzz/campaign/proposed_entries.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

// A kernel may put sizes into its reasons, which would make them endless.
constexpr size_t kMostReasons = 32;

// FNV-1a.
uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325ULL;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3ULL;
  return hash ^ (hash >> 32);
}

void count_reason(std::map<std::string, Index>& reasons, std::string reason, Index count) {
  // One that differs from an earlier one only in its numbers is counted with that.
  const auto letters = [](std::string text) {
    std::erase_if(text, [](char letter) { return letter >= '0' && letter <= '9'; });
    return text;
  };
  if (!reasons.contains(reason)) {
    const auto same =
        std::ranges::find(reasons, letters(reason), [&](const auto& entry) { return letters(entry.first); });
    if (same != reasons.end()) reason = same->first;
  }
  reasons[reasons.contains(reason) || reasons.size() < kMostReasons ? reason : "other reasons"] += count;
}

// RoPE with a fixed rounding is judged bit for bit.
bool has_bound(const Case& c, size_t output) {
  if (c.op == Op::kRope) return output == 0 && c.rounding == Rounding::kAny;
  return output == 0 || (output == 1 ? c.return_lse : c.backward);
}

}  // namespace

std::vector<KnownEntry> Finding::known_entries() const {
  std::vector entries{entry_for(file.subject, size_rules, verdict)};
  widen(entries, entry_covering(original, *this).value_or(entry_for(original, {}, verdict)));
  for (const KnownEntry& entry : further_entries) widen(entries, entry);
  return entries;
}

void Finding::count(const Case& seen, const Finding& shrunk) {
  ++failures;
  if (const std::optional<KnownEntry> entry = entry_covering(seen, shrunk)) {
    widen(further_entries, *entry);
  } else {
    ++unexamined;
  }
}

void Finding::count(const Finding& other) {
  failures += other.failures;
  unexamined += other.unexamined;
  for (const KnownEntry& entry : other.known_entries()) widen(further_entries, entry);
}

bool is_faint(const Verdict& failure) {
  constexpr double kFaintError = 8;
  const double ratio = std::ranges::max(failure.error_over_bound);
  return failure.failure == Failure::kWrongValues && ratio > 1 && ratio < kFaintError;
}

size_t put_ordinary_first(std::vector<Finding>& findings) {
  const auto is_ordinary = [](const Finding& finding) { return finding.unusual_input.empty(); };
  std::ranges::stable_sort(findings, {}, &Finding::turn);
  return findings.size() - std::ranges::stable_partition(findings, is_ordinary).size();
}

void Tally::add(const Case& c, const Verdict& verdict) {
  digest += hash_of(describe(c) + std::to_string(static_cast<int>(verdict.outcome)));

  if (!verdict.judged()) {
    ++(verdict.outcome == Outcome::kInconclusive ? inconclusive : unsupported);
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
    if (!has_bound(c, output)) continue;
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
                              &Tally::skipped, &Tally::sampled}) {
    this->*count += other.*count;
  }
  sampled_shares += other.sampled_shares;
  digest += other.digest;
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    error_over_bound[output] = std::max(error_over_bound[output], other.error_over_bound[output]);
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
  if (result.tally.passed == 0 || !result.missing.empty() ||
      (result.mode == Mode::kGate && !result.coverage.features.unjudged.empty()))
    return kExitTooLittle;
  return kExitPassed;
}

}  // namespace attncheck
