#include "fuzz/findings/investigator.hpp"

#include "fuzz/case/operation.hpp"
#include "fuzz/case/priming.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/remedies.hpp"
#include "fuzz/isolate/conditions.hpp"
#include "fuzz/isolate/history.hpp"
#include "fuzz/isolate/page_numbers.hpp"
#include "fuzz/isolate/strides.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/shrink/guesses.hpp"
#include "fuzz/shrink/neighbours.hpp"

namespace attncheck {
namespace {

// Effort is counted in trials, not seconds, so that a gate shrinks alike on every run. A trial that waits
// for a hang, or for a GPU context to start, counts for more.
constexpr Index kEffort = 3000;
constexpr Index kHangEffort = 75, kGpuStartEffort = 100;

// A framework may take seconds to start or to compile, so there the clock sets a limit too.
constexpr Seconds kPatienceWithPython{45};
constexpr std::chrono::seconds kLeastPatience{10};

// Long enough for any small case. The last trial gets the full time-out.
constexpr Seconds kShrinkingTimeout{0.5};

// How many calls a failure gets in which to come again.
constexpr Index kRepeatedCalls = 32;
// Enough for an 8-bit counter to wrap.
constexpr Index kManyCalls = 300;

// How many compiles are made ahead of need. Each that ends a process holds up all the others on its GPU.
constexpr size_t kCompilesAhead = 8, kCrashesAhead = 3;

// The case cut down until many calls of it are cheap.
Case cut_down(const Case& c, const Scope& scope) {
  constexpr Index kMostPairs = 1 << 14;
  Case small = c;
  while (small.batch * small.heads * small.q_len * small.kv_len > kMostPairs) {
    const auto pairs = [](const Case& n) { return n.batch * n.heads * n.q_len * n.kv_len; };
    const std::vector<Case> neighbours = smaller_neighbours(small, scope);
    const auto next =
        std::ranges::find_if(neighbours, [&](const Case& n) { return pairs(n) < pairs(small); });
    if (next == neighbours.end()) break;
    small = *next;
  }
  return small;
}

}  // namespace

Finding unexamined(const Checked& failure) {
  Finding finding{failure.job.file, failure.verdict, failure.verdict.explanation, failure.job.file.subject,
                  failure.job.name};
  finding.diagnosis.push_back(verbatim(failure.verdict.detail));
  finding.marginal = is_marginal(failure.verdict);
  finding.spread.add(finding.original, failure.verdict);
  return finding;
}

void Investigator::allow(Index effort) {
  effort_ = effort;
  give_up_at_ = deadline_.shrinking;
  if (!scope_.declaration.in_python && !scope_.declaration.compiles()) return;
  const auto patience = std::chrono::duration_cast<Clock::duration>(kPatienceWithPython * effort / kEffort);
  // Each look takes only a share of the time that is left, so that the failures after it get theirs. With
  // many workers, those have other investigators.
  const Clock::duration share =
      deadline_.is_set() && options_.shared == nullptr
          ? std::max<Clock::duration>((deadline_.shrinking - Clock::now()) / 3, kLeastPatience)
          : patience;
  give_up_at_ = std::min(give_up_at_, Clock::now() + std::min(patience, share));
}

bool Investigator::fails_alone(const Case& c) {
  Verdict ignored;
  return fails_when_fresh({with_field(c, field_named("primed"), false)}, ignored);
}

void Investigator::look_ahead(const Case& compiled, std::vector<Case> upcoming) {
  if (!shares_trials_) return;
  compiled_ = compile_key(scope_.declaration, compiled);
  upcoming_ = std::move(upcoming);
  std::erase_if(upcoming_, [&](const Case& c) { return is_large(c) || (avoid_ && avoid_(c)); });
  options_.shared->ask(this, {}, 0);
}

std::optional<Verdict> Investigator::shared_trial(const Case& c, const Verdict& like) {
  const bool crashes = costs_a_process(like.failure);
  const auto is_costly = [&](const Case& one) {
    return crashes || compile_key(scope_.declaration, one) != compiled_;
  };
  if (!shares_trials_ || !is_costly(c) || is_large(c)) return std::nullopt;
  std::vector wanted{c};
  std::copy_if(std::ranges::find(upcoming_, c), upcoming_.end(), std::back_inserter(wanted), is_costly);
  options_.shared->ask(this, wanted, crashes ? kCrashesAhead : kCompilesAhead);
  const auto gives_up = [&] { return is_spent() || worker_.is_cancelled(); };
  std::optional<Verdict> verdict = options_.shared->wait_for(c, gives_up);
  if (!verdict && is_spent()) verdict.emplace().outcome = Outcome::kInconclusive;
  return verdict;
}

Verdict Investigator::trial(const CaseFile& file, const Verdict& like) {
  if (fresh_trials_) worker_.stop();
  const bool hunting_a_hang = like.failure == Failure::kHang;
  const std::optional<Verdict> shared = shared_trial(file.subject, like);
  Verdict verdict =
      shared ? *shared
             : check_file(worker_, file, {.threads = options_.threads},
                          hunting_a_hang ? std::min(options_.timeout, kShrinkingTimeout) : options_.timeout);
  const bool ended = shared ? verdict.failed() && costs_a_process(verdict.failure) : !worker_.is_running();
  const bool restarts = scope_.declaration.on_gpu && (fresh_trials_ || !file.after.empty() || ended);
  const bool hung = verdict.failed() && verdict.failure == Failure::kHang;
  effort_ -= hung ? (hunting_a_hang ? kHangEffort : kEffort / 3) : restarts ? kGpuStartEffort : 1;
  effort_ -= file.subject.calls / kRepeatedCalls;
  return verdict;
}

bool Investigator::fails(const CaseFile& file, const Verdict& like) {
  if (is_spent() || (avoid_ && avoid_(file.subject))) return false;
  // Other values in the same tensors would cost another process, and hardly show a milder failure.
  if (shares_trials_ && !costs_a_process(like.failure) && options_.shared->is_fatal(file.subject))
    return false;
  const Verdict verdict = trial(file, like);
  const auto covers = [&](const KnownEntry& entry) { return entry.covers(file.subject, verdict); };
  if (!same_kind(verdict, like) || std::ranges::any_of(options_.known, covers)) return false;
  last_failure_ = verdict;
  return true;
}

// On a failure, `like` becomes the fresh verdict.
bool Investigator::fails_when_fresh(const CaseFile& file, Verdict& like) {
  worker_.stop();
  const Verdict verdict = check_file(worker_, file, {.threads = options_.threads});
  if (verdict.failed()) like = verdict;
  return verdict.failed();
}

std::optional<Case> Investigator::with_wrong_results(const Case& crashing) {
  if (has_costly_trials(scope_.declaration)) return std::nullopt;
  for (const Case& simpler : smaller_neighbours(crashing, scope_)) {
    const Verdict verdict = check_file(worker_, {simpler}, {.threads = options_.threads});
    if (verdict.failed() && verdict.has_wrong_results()) return simpler;
  }
  return std::nullopt;
}

// A wrong address that crashes leaves nothing to read back, but one that stays in mapped memory does.
Statement Investigator::cause_beside_crash(const Case& crashing) {
  const std::optional<Case> milder = with_wrong_results(crashing);
  if (!milder) return {};
  // Its larger relatives may crash too.
  for (const bool stays_near : {false, true}) {
    const Verdict probed = check_file(
        worker_, {*milder}, {.explain = true, .stays_near = stays_near, .threads = options_.threads});
    if (probed.has_wrong_results() && probed.cause)
      return {"beside-crash"_id, describe(*milder), with_remedy(probed.cause, "")};
  }
  return {};
}

std::optional<CaseFile> Investigator::reproduce(const Checked& failure, Verdict& like) {
  CaseFile file{failure.job.file.subject, failure.job.file.after};
  if (fails_when_fresh(file, like)) {
    // Whether a stray read crashes is the luck of each process, on which shrinking would get nowhere.
    const bool turned_fatal = failure.verdict.has_wrong_results() && like.failure == Failure::kCrash;
    const std::optional<Case> milder = turned_fatal ? with_wrong_results(file.subject) : std::nullopt;
    return milder && fails_when_fresh({*milder}, like) ? CaseFile{*milder} : file;
  }

  CaseFile repeated = file;
  repeated.subject.calls = std::max(file.subject.calls, kRepeatedCalls);
  if (fails_when_fresh(repeated, like)) return repeated;

  file.after.insert(file.after.begin(), failure.earlier.begin(), failure.earlier.end());
  if (!failure.earlier.empty() && fails_when_fresh(file, like)) return file;

  repeated.subject = cut_down(repeated.subject, scope_);
  repeated.subject.calls = kManyCalls;
  if (fails_when_fresh(repeated, like)) return repeated;
  return std::nullopt;
}

// A cache is keyed by what two calls share, so those fields can shrink only in both at once.
void Investigator::shrink_with_earlier_call(CaseFile& file, const Verdict& like) {
  const auto take = [&](const Case& earlier, const Case& subject) {
    const bool kept = scope_.admits(earlier) && fails({subject, {earlier}}, like);
    if (kept) file = {subject, {earlier}};
    return kept;
  };
  Case twin = file.subject;
  twin.seed = file.after[0].seed;
  if (!take(twin, file.subject)) {
    for (const Field* field : differences(file.after[0], file.subject)) {
      Case closer = file.after[0];
      field->assign(closer, field->get(file.subject));
      take(canonical(closer), file.subject);
    }
  }
  shrink(Case(file.subject), scope_, [&](const Case& candidate) {
    return take(changed_alike(file.after[0], file.subject, candidate), candidate);
  });
}

std::optional<Case> Investigator::failing_guess(const Case& c, const Verdict& like) {
  const std::vector<Case> guesses = shrink_guesses(c, scope_, c.backward && like.pass == "backward");
  look_ahead(c, guesses);
  const auto failing = std::ranges::find_if(guesses, [&](const Case& guess) { return fails({guess}, like); });
  return failing == guesses.end() ? std::nullopt : std::optional(*failing);
}

// `part` is one of the file's cases.
void Investigator::shrink_part(CaseFile& file, Case& part, const Verdict& like) {
  std::map<std::string, bool> tried;
  // A failure that comes only sometimes keeps all its chances.
  const Index least_calls = part.calls >= kRepeatedCalls ? part.calls : 1;
  const auto still_fails = [&](const Case& candidate) {
    if (candidate.calls < least_calls) return false;
    const auto [known, is_new] = tried.try_emplace(describe(candidate));
    part = candidate;
    if (is_new) known->second = fails(file, like);
    return known->second;
  };
  part = shrink(Case(part), scope_, still_fails, std::bind_front(&Investigator::look_ahead, this));
}

// Most failures need no earlier call, so only the end of this is confirmed in a fresh process.
bool Investigator::reduce_in_warm_workers(Finding& finding, const FailureTest& is_old) {
  const Verdict like = finding.verdict;
  if (!has_costly_trials(scope_.declaration) || !finding.file.after.empty() ||
      finding.original.calls >= kRepeatedCalls || like.failure == Failure::kHang)
    return false;
  allow(kEffort);
  shares_trials_ = options_.shared != nullptr;
  CaseFile file{with_field(finding.original, field_named("primed"), false)};
  const std::optional<Case> guess = failing_guess(file.subject, like);
  const bool comes_again = guess || fails(file, like);
  const Verdict of_guess = last_failure_;
  if (guess) file.subject = *guess;
  if (comes_again) shrink_part(file, file.subject, like);
  look_ahead(file.subject, {});
  shares_trials_ = false;
  const bool in_time = Clock::now() <= give_up_at_;
  Verdict verdict = last_failure_;
  const bool is_repeat = comes_again && is_old && is_old(file.subject, verdict);
  if (!is_repeat && !(comes_again && fails_when_fresh(file, verdict))) return false;
  finding.file = file;
  finding.verdict = verdict;
  finding.fully_shrunk = in_time;
  // Shrinking may have swapped the trigger, as a scale of 0 for -1. The guess will account for its like.
  if (is_repeat && guess && !accounts_for(finding, finding.original, like))
    std::tie(finding.file.subject, finding.verdict) = std::pair(*guess, of_guess);
  finding.marginal = finding.marginal && is_marginal(verdict);
  return true;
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

  // Step by step, each step that still fails would cost a process or a compile.
  const bool steps_are_costly =
      scope_.declaration.compiles() || (scope_.declaration.starts_slowly() && !like.has_wrong_results());
  if (steps_are_costly && file.after.empty() && file.subject.calls < kRepeatedCalls)
    file.subject = failing_guess(file.subject, like).value_or(file.subject);
  if (file.after.size() == 1) shrink_with_earlier_call(file, like);
  shrink_part(file, file.subject, like);
  for (Case& earlier : file.after) shrink_part(file, earlier, like);
  if (!file.after.empty()) shrink_part(file, file.subject, like);
  // What then still differs is what the kernel keeps.
  if (file.after.size() == 1) shrink_with_earlier_call(file, like);
  return file;
}

// The case may fail without the priming call, or that call may be the one that crashes.
void Investigator::drop_needless_priming(CaseFile& file, Verdict& like) {
  CaseFile alone = file;
  alone.subject = with_field(file.subject, field_named("primed"), false);
  if (fails_when_fresh(alone, like)) {
    file = alone;
    return;
  }
  alone.subject = priming_case(file.subject, scope_.declaration);
  if (!like.has_wrong_results() && scope_.admits(alone.subject) && fails_when_fresh(alone, like))
    file = alone;
}

Finding Investigator::reduce(const Checked& failure, CaseTest avoid, const FailureTest& is_old) {
  avoid_ = std::move(avoid);
  Finding finding = unexamined(failure);
  finding.diagnosis.clear();
  fresh_trials_ = false;
  if (reduce_in_warm_workers(finding, is_old)) return finding;
  std::optional<CaseFile> reproduced = reproduce(failure, finding.verdict);
  if (!reproduced) {
    finding.confirmed = false;
    finding.file.subject.calls = std::max(finding.original.calls, kRepeatedCalls);
    finding.diagnosis.emplace_back("failed-once"_id, finding.original.calls + finding.file.subject.calls);
    return finding;
  }

  if (reproduced->subject.primed) drop_needless_priming(*reproduced, finding.verdict);
  // Each trial will need a fresh process, which is too dear for other seeds, or for what is known to pass.
  if (reproduced->subject.primed && has_costly_trials(scope_.declaration)) {
    avoid_ = [also = avoid_, seed = reproduced->subject.seed](const Case& c) {
      return !c.primed || (c.seed != 0 && c.seed != seed) || (also && also(c));
    };
  }
  const Verdict confirmed = finding.verdict;
  // If a shrunk case passes in a fresh worker, earlier trials had left something behind.
  for (const bool fresh : {false, true}) {
    if (!fresh && reproduced->subject.primed) continue;
    fresh_trials_ = fresh;
    allow(kEffort);
    finding.file = smallest(*reproduced, confirmed);
    finding.fully_shrunk = Clock::now() <= give_up_at_;
    if (finding.file != *reproduced && !fails_when_fresh(finding.file, finding.verdict)) continue;
    finding.marginal = finding.marginal && is_marginal(finding.verdict);
    return finding;
  }
  finding.file = *reproduced;
  return finding;
}

Statement Investigator::observed_rate(const CaseFile& file, const Verdict& like) {
  CaseFile once = file;
  once.subject.calls = 1;
  fresh_trials_ = false;
  worker_.stop();
  const Index planned = file.subject.calls > kRepeatedCalls ? 2 * kManyCalls : kRepeatedCalls;
  std::vector<Index> failed_calls;
  Index calls = 0;
  while (calls < planned && !is_spent()) {
    ++calls;
    if (fails(once, like)) failed_calls.push_back(calls);
  }
  return failure_rate(failed_calls, calls);
}

bool Investigator::may_probe(const Case& c) const {
  return !is_spent() && contradiction(c) == nullptr && undeclared_field(scope_.declaration, c) == nullptr;
}

// A dry run, in which every case passes, tells most of what the real one will try.
void Investigator::look_ahead_to_conditions(const Case& failing) {
  std::vector<Case> asked;
  find_conditions(failing, scope_.declaration, [&](const Case& c) -> std::optional<Trial> {
    if (!may_probe(c)) return std::nullopt;
    if (compile_key(scope_.declaration, c) != compile_key(scope_.declaration, failing)) asked.push_back(c);
    return Trial{};
  });
  look_ahead(failing, asked);
  options_.shared->ask(this, upcoming_, SIZE_MAX);
}

Probe Investigator::probe_for(const Finding& finding) {
  return [this, &finding](const Case& c) -> std::optional<Trial> {
    if (!may_probe(c)) return std::nullopt;
    const Verdict verdict = trial({c, finding.file.after}, finding.verdict);
    if (!verdict.judged()) return std::nullopt;
    const double ratio = std::ranges::max(verdict.error_over_bound);
    const bool by_degree = !verdict.failed() || (verdict.failure == Failure::kWrongValues && ratio > 1);
    return Trial{verdict.failed(), same_kind(verdict, finding.verdict), by_degree ? ratio : kInfinity};
  };
}

// The lines on the calls that the failure needs before it.
Statements Investigator::history_of(const Finding& finding) {
  const auto& [subject, after] = std::tie(finding.file.subject, finding.file.after);
  if (subject.calls >= kRepeatedCalls)
    return finding.diagnosis.empty() ? std::vector{observed_rate(finding.file, finding.verdict)}
                                     : Statements();
  Statements lines;
  if (after.size() == 1) lines.push_back(kept_state(after[0], subject));
  for (size_t n = 0; n < after.size() && after.size() > 1; ++n)
    lines.emplace_back("after-call"_id, describe(after[n]));
  // Shrinking may have run out of effort before it tried to do without.
  const auto passes_without = [&](const char* field, const FieldValue& none) {
    worker_.stop();
    return check_file(worker_, {with_field(subject, field_named(field), none), after},
                      {.threads = options_.threads})
               .outcome == Outcome::kPass;
  };
  if (subject.primed && passes_without("primed", false))
    lines.push_back(kept_state(priming_case(subject, scope_.declaration), subject));
  if (subject.calls > 1 && finding.verdict.failure == Failure::kNondeterministic) {
    lines.push_back(with_remedy("roundings-vary"_id, "deterministic=False"));
  } else if (subject.calls > 1 && passes_without("calls", Index{1})) {
    lines.emplace_back("later-call-fails"_id);
  }
  return lines;
}

void Investigator::explain(Finding& finding) {
  allow(kEffort / 3);
  avoid_ = {};
  const CaseFile& file = finding.file;
  const bool has_history = file.subject.primed || file.subject.calls > 1 || !file.after.empty();
  Statements lines = finding.verdict.explanation;
  shares_trials_ = options_.shared != nullptr && !has_history && !fresh_trials_ &&
                   finding.verdict.failure != Failure::kHang;
  look_ahead(file.subject, {});
  if (shares_trials_ && !costs_a_process(finding.verdict.failure)) look_ahead_to_conditions(file.subject);
  if (finding.verdict.has_wrong_results() || (file.subject.appends && finding.verdict.cause)) {
    const auto probe = [&](bool stays_near = false) {
      return check_file(worker_, file,
                        {.explain = true,
                         .draw = true,
                         .stays_near = stays_near,
                         .threads = options_.threads,
                         .unshrunk = finding.original});
    };
    const Clock::time_point start = Clock::now();
    // The process that has just confirmed the failure will mostly do.
    const bool tries_warm = has_costly_trials(scope_.declaration) && !has_history && !fresh_trials_;
    Verdict probed = tries_warm ? probe() : Verdict{};
    if (!same_kind(probed, finding.verdict)) {
      worker_.stop();
      probed = probe();
    }
    if (!worker_.is_running() && !(same_kind(probed, finding.verdict) && probed.cause)) probed = probe(true);
    // A slow kernel's probes would leave no patience for the rules on sizes.
    if (!deadline_.is_set() && give_up_at_ != Clock::time_point::max()) give_up_at_ += Clock::now() - start;
    if (same_kind(probed, finding.verdict)) {
      lines = probed.explanation;
      finding.verdict.cause = probed.cause;
    } else if (probed.failed() && lines.empty()) {
      lines.emplace_back("probe-ended"_id, name_of(probed.failure));
    }
    finding.pictures = probed.pictures;
    keep_proved_remedies(worker_, finding, lines);
  }
  // What the worker made of the values is chance, once they are known to come from the wrong place or call.
  const auto keep_only_the_location = [&] {
    if (!finding.verdict.has_wrong_results()) return;
    lines.resize(std::min<size_t>(1, lines.size()));
    finding.verdict.cause = {};
  };
  const auto name_cause = [&](const Statement& cause) {
    std::erase(lines, Statement("unknown-cause"_id));
    lines.push_back(cause);
    if (!finding.verdict.cause && finding.verdict.failure != Failure::kError) finding.verdict.cause = cause;
  };
  if (!file.after.empty()) keep_only_the_location();
  std::ranges::move(history_of(finding), std::back_inserter(lines));

  // With an earlier call of a fixed shape, every other shape would pass.
  if (file.subject.calls < kRepeatedCalls && file.after.empty()) {
    fresh_trials_ = fresh_trials_ || has_history;
    const Probe probe = probe_for(finding);
    Statement cause = has_history ? Statement() : page_number_cause(file.subject, probe);
    if (!has_history && !cause && std::ranges::count(lines, Statement("broadcast-only-repeats"_id)) == 0)
      cause = stride_cause(file.subject, scope_.declaration, probe);
    if (cause) {
      // Where the views tell little, what was read back tells more.
      if (!cause.is("some-stride"_id) || finding.verdict.failure != Failure::kWrongValues ||
          !finding.verdict.cause)
        keep_only_the_location();
      name_cause(cause);
    }
    if (finding.verdict.failure == Failure::kCrash && !has_history &&
        (!cause || cause.is("some-stride"_id))) {
      if (const Statement beside = cause_beside_crash(file.subject)) lines.push_back(beside);
    }
    const Conditions conditions = find_conditions(file.subject, scope_.declaration, probe);
    lines.insert(lines.end(), conditions.lines.begin(), conditions.lines.end());
    if (conditions.cause) name_cause(conditions.cause);
    finding.tests = conditions.tests;
    finding.least_sizes = conditions.least_sizes;
    finding.size_rules = conditions.size_rules;
  }
  look_ahead(file.subject, {});
  shares_trials_ = false;
  if (finding.verdict.has_wrong_results()) lines.push_back(kind_of_wrong(worker_, finding, lines));
  if (!finding.fully_shrunk) lines.emplace_back("shrinking-unfinished"_id);
  lines.insert(lines.end(), finding.diagnosis.begin(), finding.diagnosis.end());
  lines.push_back(verbatim(finding.verdict.detail));
  finding.diagnosis = lines;
  // Tiles and shards show better in the larger case.
  if (!finding.pictures.empty() && finding.original != file.subject &&
      plain_work(finding.original, 16) <= Picture::kMostWork)
    finding.original_pictures =
        worker_.check({finding.original, {.draw = true, .threads = options_.threads}}).pictures;
}

}  // namespace attncheck
