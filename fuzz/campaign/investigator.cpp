#include "fuzz/campaign/investigator.hpp"

#include <fmt/format.h>

#include "fuzz/cases/neighbours.hpp"
#include "fuzz/diagnosis/conditions.hpp"
#include "fuzz/diagnosis/pictures.hpp"

namespace attncheck {
namespace {

// Effort is counted in trials, not seconds, so that a gate shrinks alike on every run. A trial that waits
// for a hang, or for a GPU context to start, counts for more.
constexpr Index kEffort = 3000;
constexpr Index kHangEffort = 75, kGpuStartEffort = 50;

// Long enough for any small case. The last trial gets the full time-out.
constexpr Seconds kShrinkingTimeout{0.5};

// How many calls a failure gets in which to come again.
constexpr Index kRepeatedCalls = 32;

}  // namespace

bool same_kind(const Verdict& a, const Verdict& b) {
  return a.failed() && b.failed() &&
         (a.failure == b.failure || (a.has_wrong_results() && b.has_wrong_results()));
}

Finding unexamined(const Checked& failure) {
  Finding finding{failure.job.file, failure.verdict, failure.verdict.explanation, failure.job.file.subject,
                  failure.job.name};
  finding.diagnosis.push_back(failure.verdict.detail);
  return finding;
}

Verdict Investigator::trial(const CaseFile& file, const Verdict& like) {
  if (fresh_trials_) worker_.stop();
  const bool hunting_a_hang = like.failure == Failure::kHang;
  Verdict verdict = check_file(worker_, file, {.threads = threads_},
                               hunting_a_hang ? std::min(timeout_, kShrinkingTimeout) : timeout_);
  const bool restarts =
      scope_.declaration.on_gpu && (fresh_trials_ || !file.after.empty() || !worker_.is_running());
  const bool hung = verdict.failed() && verdict.failure == Failure::kHang;
  effort_ -= hung ? (hunting_a_hang ? kHangEffort : kEffort / 3) : restarts ? kGpuStartEffort : 1;
  return verdict;
}

bool Investigator::fails(const CaseFile& file, const Verdict& like) {
  if (effort_ <= 0) return false;
  const Verdict verdict = trial(file, like);
  return same_kind(verdict, like) && std::ranges::none_of(known_, [&](const KnownEntry& entry) {
           return entry.covers(file.subject, verdict);
         });
}

// On a failure, `like` becomes the fresh verdict.
bool Investigator::fails_when_fresh(const CaseFile& file, Verdict& like) {
  worker_.stop();
  const Verdict verdict = check_file(worker_, file, {.threads = threads_});
  if (verdict.failed()) like = verdict;
  return verdict.failed();
}

std::optional<CaseFile> Investigator::reproduce(const Checked& failure, Verdict& like) {
  CaseFile file{failure.job.file.subject, failure.job.file.after};
  if (fails_when_fresh(file, like)) return file;

  CaseFile repeated = file;
  repeated.subject.calls = std::max(file.subject.calls, kRepeatedCalls);
  if (fails_when_fresh(repeated, like)) return repeated;

  file.after.insert(file.after.begin(), failure.earlier.begin(), failure.earlier.end());
  if (!failure.earlier.empty() && fails_when_fresh(file, like)) return file;
  return std::nullopt;
}

CaseFile Investigator::smallest(CaseFile file, const Verdict& like) {
  // Earlier calls go in ever shorter runs.
  for (auto run = std::ssize(file.after); run > 0; run /= 2) {
    for (Index first = 0; first + run <= std::ssize(file.after) && std::ssize(file.after) > 1;) {
      CaseFile shorter = file;
      shorter.after.erase(shorter.after.begin() + first, shorter.after.begin() + first + run);
      if (!shorter.after.empty() && fails(shorter, like)) {
        file = shorter;
      } else {
        first += run;
      }
    }
  }

  const auto shrink_part = [&](Case& part) {
    std::map<std::string, bool> tried;
    // A failure that comes only sometimes keeps all its chances.
    const Index least_calls = part.calls >= kRepeatedCalls ? part.calls : 1;
    part = shrink(Case(part), scope_, [&](const Case& candidate) {
      if (candidate.calls < least_calls) return false;
      const auto [known, is_new] = tried.try_emplace(describe(candidate));
      part = candidate;
      if (is_new) known->second = fails(file, like);
      return known->second;
    });
  };
  shrink_part(file.subject);
  for (Case& earlier : file.after) shrink_part(earlier);
  if (!file.after.empty()) shrink_part(file.subject);
  return file;
}

Finding Investigator::reduce(const Checked& failure) {
  Finding finding = unexamined(failure);
  finding.diagnosis.clear();
  fresh_trials_ = false;
  const std::optional<CaseFile> reproduced = reproduce(failure, finding.verdict);
  if (!reproduced) {
    finding.file.subject.calls = std::max(finding.original.calls, kRepeatedCalls);
    finding.diagnosis.push_back(fmt::format("It failed once, and not again in {} more calls.",
                                            finding.original.calls + finding.file.subject.calls));
    return finding;
  }

  const Verdict confirmed = finding.verdict;
  // If a shrunk case passes in a fresh worker, earlier trials had left something behind.
  for (const bool fresh : {false, true}) {
    fresh_trials_ = fresh;
    effort_ = kEffort;
    finding.file = smallest(*reproduced, confirmed);
    if (finding.file == *reproduced || fails_when_fresh(finding.file, finding.verdict)) return finding;
  }
  finding.file = *reproduced;
  return finding;
}

std::string Investigator::observed_rate(const CaseFile& file, const Verdict& like) {
  CaseFile once = file;
  once.subject.calls = 1;
  fresh_trials_ = false;
  worker_.stop();
  Index failures = 0;
  Index calls = 0;
  for (; calls < kRepeatedCalls && effort_ > 0; ++calls) failures += fails(once, like) ? 1 : 0;
  return fmt::format("It does not fail on every call: {} of {} single calls failed.", failures, calls);
}

void Investigator::explain(Finding& finding) {
  effort_ = kEffort / 3;
  const CaseFile& file = finding.file;
  fresh_trials_ = fresh_trials_ || file.subject.primed;
  std::vector<std::string> lines = finding.verdict.explanation;
  if (finding.verdict.has_wrong_results()) {
    worker_.stop();
    const Verdict probed = check_file(
        worker_, file, {.explain = true, .draw = true, .threads = threads_, .unshrunk = finding.original});
    if (same_kind(probed, finding.verdict)) lines = probed.explanation;
    finding.pictures = probed.pictures;
  }
  for (const Case& earlier : file.after)
    lines.push_back("It fails only after an earlier call in the same process: " + describe(earlier));
  if (file.subject.calls >= kRepeatedCalls && finding.diagnosis.empty())
    lines.push_back(observed_rate(file, finding.verdict));
  if (file.subject.calls < kRepeatedCalls) {
    const auto probe = [&](const Case& c) -> std::optional<bool> {
      if (effort_ <= 0) return std::nullopt;
      const Verdict verdict = trial({c, file.after}, finding.verdict);
      if (verdict.outcome != Outcome::kPass && !same_kind(verdict, finding.verdict)) return std::nullopt;
      return verdict.failed();
    };
    std::ranges::move(find_conditions(file.subject, scope_.declaration, probe), std::back_inserter(lines));
  }
  lines.insert(lines.end(), finding.diagnosis.begin(), finding.diagnosis.end());
  lines.push_back(finding.verdict.detail);
  finding.diagnosis = lines;
  // Tiles and shards show better in the larger case.
  if (!finding.pictures.empty() && finding.original != file.subject && worth_drawing(finding.original))
    finding.original_pictures =
        worker_.check({finding.original, {.draw = true, .threads = threads_}}).pictures;
}

}  // namespace attncheck
