#include "fuzz/campaign/result.hpp"

#include <numeric>

#include "fuzz/run/errors.hpp"
#include "fuzz/run/memory.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

// A kernel may put sizes into its reasons, which would make them endless.
constexpr size_t kMostReasons = 32;

void count_reason(std::map<std::string, Index>& reasons, const std::string& reason, Index count) {
  reasons[listed_reason(reasons, reason)] += count;
}

// Only a whole gate is sure to draw all that is declared.
bool has_telling_gap(const RunResult& result) {
  if (result.mode == Mode::kGate && result.selection.shards <= 1)
    return !result.coverage.missed().empty();
  return std::ranges::any_of(result.gaps, [](const auto& entry) { return entry.second.beyond_chance; });
}

bool judged_too_little(const RunResult& result) {
  const Tally& tally = result.tally;
  return tally.passed == 0 || tally.most_are_lost() || tally.nearly_all_are_filtered() ||
         (result.mode != Mode::kFuzz && tally.judged() < result.planned) || !result.stopped_early.empty() ||
         !result.unjudged_files.empty() || !result.missing.empty() || has_telling_gap(result);
}

// RoPE with a fixed rounding is judged bit for bit.
bool has_bound(const Case& c, size_t output) {
  if (c.op == Op::kRope) return output == 0 && c.rounding == Rounding::kAny;
  return output == 0 || (output == 1 ? c.return_lse : c.backward);
}

// Before they are confined to what the failures showed.
std::vector<KnownEntry> entries_by_trigger(const Finding& finding) {
  std::vector entries{entry_for(finding.file.subject, finding.size_rules, finding.verdict)};
  widen(entries, entry_covering(finding.original, finding).value_or(entry_for(finding.original, {}, finding.verdict)));
  for (const KnownEntry& entry : finding.further_entries) widen(entries, entry);
  return entries;
}

}  // namespace

std::vector<KnownEntry> Finding::known_entries() const {
  if (!reported_entries.empty()) return reported_entries;
  std::vector<KnownEntry> entries;
  for (const KnownEntry& entry : entries_by_trigger(*this)) entries.push_back(narrowed(entry, *this));
  return entries;
}

void Finding::count(const Case& seen, const Verdict& failure, const Finding& shrunk) {
  ++failures;
  if (const std::optional<KnownEntry> entry = entry_covering(seen, shrunk)) {
    widen(further_entries, *entry);
    spread.add(seen, failure);
  } else {
    ++unexamined;
  }
}

void Finding::count(const Finding& other) {
  failures += other.failures;
  unexamined += other.unexamined;
  if (!other.reported_entries.empty()) {
    reported_entries = known_entries();
    for (const KnownEntry& entry : other.reported_entries) widen(reported_entries, entry);
    return;
  }
  for (const KnownEntry& entry : entries_by_trigger(other)) widen(further_entries, entry);
  spread.add(other.spread);
  spread.add(other.file.subject, other.verdict);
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
    if (!has_bound(c, output)) continue;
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
