#include "fuzz/findings/finding.hpp"

#include "fuzz/case/unusual.hpp"

namespace attncheck {
namespace {

// Before they are confined to what the failures showed.
std::vector<KnownEntry> entries_by_trigger(const Finding& finding) {
  std::vector entries{entry_for(finding.file.subject, finding.size_rules, finding.verdict)};
  widen(entries,
        entry_covering(finding.original, finding).value_or(entry_for(finding.original, {}, finding.verdict)));
  for (const KnownEntry& entry : finding.further_entries) widen(entries, entry);
  return entries;
}

}  // namespace

bool Finding::passes_tests(const Case& c) const {
  return std::ranges::all_of(tests, [&](const auto& test) { return test(c); });
}

void Finding::note_unusual_input() {
  const Statements kinds = unusual_inputs(file.subject);
  if (!kinds.empty())
    unusual_input = {fully_shrunk ? "takes-unusual-input"_id : "has-unusual-input"_id, kinds};
}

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

bool is_marginal(const Verdict& failure) {
  constexpr double kMarginalError = 8;
  const double ratio = std::ranges::max(failure.error_over_bound);
  return failure.failure == Failure::kWrongValues && ratio > 1 && ratio < kMarginalError;
}

bool is_crash(const Verdict& failure) {
  return failure.failure == Failure::kCrash ||
         (failure.failure == Failure::kMemory && failure.detail.starts_with(kGpuFaultPrefix));
}

Severity severity_of(const Finding& finding) {
  if (finding.unusual_input) return Severity::kUnusualInput;
  const Failure failure = finding.verdict.failure;
  if (failure == Failure::kError) return Severity::kError;
  if (is_crash(finding.verdict) || failure == Failure::kHang) return Severity::kCrash;
  return finding.verdict.cause.is("looser-model"_id) ? Severity::kCoarse : Severity::kSilent;
}

size_t put_worst_first(std::vector<Finding>& findings) {
  std::ranges::stable_sort(
      findings, {}, [](const Finding& finding) { return std::pair(severity_of(finding), finding.turn); });
  return static_cast<size_t>(std::ranges::count(findings, Severity::kSilent, severity_of));
}

}  // namespace attncheck
