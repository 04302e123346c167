#include "fuzz/campaign/campaign.hpp"

#include <fmt/format.h>

#include "fuzz/campaign/gaps.hpp"
#include "fuzz/campaign/novelty.hpp"
#include "fuzz/campaign/overtime.hpp"
#include "fuzz/campaign/schedule.hpp"
#include "fuzz/campaign/steering.hpp"
#include "fuzz/case/call_file.hpp"
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/triage.hpp"
#include "fuzz/generate/generator.hpp"
#include "fuzz/generate/model_config.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/process/worker_count.hpp"
#include "fuzz/protocol/errors.hpp"

namespace attncheck {
namespace {

// A GPU kernel has more paths, and comes with more cores.
constexpr Index kGateCasesOnHost = 3000, kGateCasesOnGpu = 5000, kGateCasesIfCompiled = 2048;

// While so many failures wait to be looked into, no further verdict is taken.
constexpr size_t kMostWaitingFailures = 2048;
constexpr int kMostInvestigators = 6;
// With fewer workers, trials that are run ahead of need would only take the cores of those that are needed.
constexpr int kFewestWorkersToShare = 4;

// A kernel that hangs on every case would otherwise keep a gate waiting for a day.
constexpr Seconds kPatienceWithHangs{300};
constexpr Index kFewestHangsTolerated = 3;

// Beyond what a pass allows, so that an unlucky start or a small shard does not end the drawing.
constexpr Index kSpareLostCases = 64, kSpareFilteredRuns = 256;

// A regression case also serves a kernel that returns less than the case asks for.
Case regression_for(const Declaration& declaration, Case c) {
  c.backward = c.backward && declaration.attention.backward;
  c.return_lse = c.return_lse && declaration.attention.has(ATTNCHECK_LSE);
  return canonical(c);
}

CaseFile in_conventions(const Declaration& declaration, CaseFile file) {
  file.subject = in_conventions_of(declaration, file.subject);
  for (Case& earlier : file.after) earlier = in_conventions_of(declaration, earlier);
  return file;
}

// Why a verdict on `judged` would not be one on the whole file, or "".
std::string part_left_out(const Declaration& declaration, const CaseFile& file, const Case& judged) {
  for (const Case& earlier : file.after) {
    if (const char* field = undeclared_field(declaration, earlier))
      return fmt::format("the kernel does not declare the {} of a call in `after`", field);
  }
  if (judged.backward != file.subject.backward)
    return "it asks for gradients, which the kernel does not declare";
  return judged.return_lse != file.subject.return_lse
             ? "it asks for the LSE, which the kernel does not declare"
             : "";
}

Judging judging_of(const Verdict& verdict) {
  if (verdict.judged()) return Judging::kJudged;
  if (verdict.outcome == Outcome::kInconclusive) return Judging::kInconclusive;
  return is_filtered(verdict) ? Judging::kFiltered : Judging::kRefused;
}

std::string fingerprint_of(Declaration declaration) {
  declaration.versions.clear();
  return fmt::format("{:016x}",
                     hash_of(encode_line(Reply{.kind = Reply::Kind::kReady, .declaration = declaration})));
}

std::string fingerprint_of(const std::vector<NamedCase>& cases) {
  std::string text;
  for (const NamedCase& named : cases)
    text += json_text(to_json(CaseFile{named.file.subject, named.file.after}));
  return fmt::format("{:016x}", hash_of(text));
}

class Campaign {
 public:
  Campaign(const Plan& plan, const Observers& observers)
      : plan_(plan),
        observers_(observers),
        worker_(plan.worker, [this] { return report_progress(); }),
        scope_{{}, plan.where, plan.model} {
    result_.mode = plan.mode;
    result_.kernel = plan.kernel;
    result_.seed = plan.seed;
    result_.known = plan.known;
    result_.passed_over = plan.own.passed_over;
  }

  RunResult run() {
    try {
      worker_.start();
    } catch (const Cancelled&) {
      return ended("it was interrupted");
    }
    scope_.declaration = worker_.declaration();
    result_.device = worker_.device_name();
    result_.versions = scope_.declaration.versions;
    result_.fingerprints["declaration"] = fingerprint_of(scope_.declaration);
    if (std::string text = untested_under(scope_.declaration.attention.model().precision); !text.empty())
      result_.untested = {std::move(text)};
    if (plan_.model) {
      result_.missing = undeclared_needs(*plan_.model, scope_.declaration);
      result_.fingerprints["model"] = describe(*plan_.model);
      result_.untested.push_back("cases were drawn only around this model: " + describe(*plan_.model));
    }
    // Shards take their files by turns.
    if (plan_.shards > 1) result_.fingerprints["case files"] = fingerprint_of(plan_.own.cases);
    select_files();
    plan_generated_cases();
    try {
      check_examples(result_.known, [this](const CaseFile& file) {
        return check_file(worker_, file, {.threads = plan_.jobs});
      });
      worker_.stop();
      judge_all();
    } catch (const Cancelled&) {
      return ended("it was interrupted");
    } catch (const LacksDevice& reason) {
      if (result_.findings.empty()) throw;
      return ended(reason.what());
    } catch (const std::exception& error) {
      return ended(fmt::format("attncheck itself failed: {}", error.what()));
    }
    return ended({});
  }

 private:
  // Returns whether the run is to stop.
  bool report_progress() {
    result_.seconds = Seconds(Clock::now() - started_).count();
    observers_.progress(result_, to_run_);
    const std::lock_guard lock(shrunk_mutex_);
    for (const Finding& finding : std::exchange(shrunk_, {})) observers_.shrunk(finding);
    return observers_.interrupted();
  }

  uint64_t run_length() const { return attncheck::run_length(scope_.declaration); }

  void select_files() {
    const Declaration& declaration = scope_.declaration;
    Index number = 0;
    const auto is_ours = [&] { return number++ % plan_.shards == plan_.shard; };
    for (const NamedCase& named : plan_.corpus) {
      CaseFile file = in_conventions(declaration, named.file);
      file.subject = regression_for(declaration, file.subject);
      if (scope_.admits(file.subject) && is_ours()) files_.push_back({named.name, std::move(file)});
    }
    from_corpus_ = files_.size();
    for (const NamedCase& named : plan_.own.cases) {
      if (!is_ours()) continue;
      CaseFile file = in_conventions(declaration, named.file);
      for (std::string& change : adapt_saved_call(declaration, file)) {
        if (std::ranges::count(result_.untested, change) == 0) result_.untested.push_back(std::move(change));
      }
      const Case judged =
          plan_.mode == Mode::kReplay ? file.subject : regression_for(declaration, file.subject);
      if (!scope_.selects(judged)) {
        result_.unjudged_files[named.name] = "--where leaves it out";
        ++result_.planned;
        continue;
      }
      // The part that can be judged may still show a fault.
      if (std::string lack = part_left_out(declaration, file, judged); !lack.empty())
        result_.unjudged_files[named.name] = std::move(lack);
      file.subject = judged;
      unreached_.insert(files_.size());
      files_.push_back({named.name, std::move(file)});
    }
  }

  void plan_generated_cases() {
    const Declaration& declaration = scope_.declaration;
    std::optional<uint64_t> cases = plan_.mode == Mode::kReplay ? 0 : plan_.cases;
    if (!cases && plan_.mode == Mode::kGate)
      cases = declaration.compiles() ? kGateCasesIfCompiled
              : declaration.on_gpu   ? kGateCasesOnGpu
                                     : kGateCasesOnHost;
    const Share share{static_cast<uint64_t>(plan_.shard), static_cast<uint64_t>(plan_.shards), run_length()};
    schedule_.emplace(share, cases);
    if (!cases && declaration.compiles()) {
      novelty_.emplace(declaration, [this](uint64_t run) {
        return generate_case(scope_, plan_.seed, schedule_->case_number(run * run_length()));
      });
    }
    if (!cases) return;
    to_run_ = static_cast<Index>(files_.size() + share.count_among(*cases));
    result_.planned += *to_run_;
  }

  std::optional<NamedCase> job(uint64_t index) {
    if (plan_.time && Clock::now() - started_ >= *plan_.time) {
      out_of_time_ = true;
      return std::nullopt;
    }
    if (index < files_.size()) return files_[index];
    uint64_t place = index - files_.size();
    if (novelty_) place = novelty_->run_at(place / run_length()) * run_length() + place % run_length();
    const uint64_t number = schedule_->case_number(place);
    const std::optional<Case> generated = generate_case(scope_, plan_.seed, number);
    if (!generated) out_of_cases_ = true;
    return generated ? std::optional(NamedCase{fmt::format("case {}", number), {*generated}}) : std::nullopt;
  }

  void replace(uint64_t index) {
    schedule_->replace(index - files_.size());
    pool_->extend();
  }

  // Whether the run may yet judge enough to pass.
  bool is_worth_drawing_on() const {
    const Tally& tally = result_.tally;
    const Index spare_filtered = result_.planned + kSpareFilteredRuns * static_cast<Index>(run_length());
    return tally.lost() <= result_.planned + kSpareLostCases &&
           tally.filtered <= kMostFilteredForEachJudged * tally.judged() + spare_filtered;
  }

  void take_unjudged(const Checked& checked) {
    const Verdict& verdict = checked.verdict;
    const std::string reason = listed_reason(result_.tally.not_judged, verdict.detail);
    gaps_.add(checked.job.file.subject, reason);
    if (checked.index < from_corpus_) {
      --result_.planned;
    } else if (checked.index < files_.size()) {
      result_.unjudged_files[checked.job.name] = verdict.detail;
    } else if (to_run_ && (plan_.mode == Mode::kGate || is_filtered(verdict))) {
      // For fuzz, --cases is a budget of calls, which a refusal in the call has spent.
      gave_up_ = gave_up_ || !is_worth_drawing_on();
      if (gave_up_) return;
      replace(checked.index);
      ++*to_run_;
    }
  }

  bool is_steered_away(uint64_t index, const Case& c) const {
    if (plan_.mode != Mode::kFuzz || index < files_.size()) return false;
    const uint64_t place = index - files_.size(), turn = place / run_length();
    return steering_.avoids(c, turn, novelty_ && Novelty::chooses_at(turn) && place % run_length() == 0);
  }

  bool is_known(const Case& c, const Verdict& verdict) {
    if (count_known(result_.known, c, verdict)) return true;
    const std::optional<Case> earlier = priming_call_to_blame(c, verdict, scope_.declaration);
    return earlier && count_known(result_.known, *earlier, verdict);
  }

  void take(Checked checked, Triage& triage) {
    const Case& c = checked.job.file.subject;
    // The cases of one run fail together, so only its first is evidence.
    const bool steers = plan_.mode == Mode::kFuzz && (checked.index - files_.size()) % run_length() == 0;
    // Asking again makes the run the same however far the workers were ahead.
    if (checked.skipped || is_steered_away(checked.index, c)) {
      ++result_.tally.skipped;
      if (steers) steering_.count_skipped();
      replace(checked.index);
      return;
    }
    unreached_.erase(checked.index);
    result_.tally.add(c, checked.verdict);
    coverage_.add(c, judging_of(checked.verdict));
    if (!checked.verdict.judged()) take_unjudged(checked);
    if (steers && checked.verdict.judged()) steering_.learn(c, checked.verdict);
    const bool is_new = !is_known(c, checked.verdict);
    if (!checked.verdict.failed()) return;
    if (!is_new) steering_.learn(result_.known);

    const auto hangs_tolerated =
        std::max(kFewestHangsTolerated, static_cast<Index>(kPatienceWithHangs / plan_.worker.timeout));
    if (plan_.fail_fast && is_new) {
      result_.stopped_early = "of --fail-fast";
    } else if (checked.verdict.failure == Failure::kHang && ++hangs_ == hangs_tolerated) {
      result_.stopped_early = fmt::format("the kernel hung on {} cases", hangs_);
      result_.interrupted = true;  // even known hangs must not make an unfinished run pass
    }
    if (!result_.stopped_early.empty()) stop_pool();
    if (!is_new) return;
    if (!std::exchange(has_failed_, true)) observers_.first_failure(unexamined(checked));
    triage.add(std::move(checked));
  }

  int workers_for(Index wanted) const {
    return workers_that_fit(static_cast<int>(std::clamp<Index>(wanted, 1, plan_.jobs)), scope_.declaration,
                            worker_.room(), memory_available());
  }

  // A replay's few cases may be large, and of unequal size, so a large one may use every core.
  int threads() const { return plan_.mode == Mode::kReplay ? plan_.jobs : 1; }

  void start_pool() {
    Jobs jobs{[this](uint64_t index) { return job(index); },
              to_run_ ? static_cast<uint64_t>(*to_run_) : UINT64_MAX,
              files_.size(),
              run_length(),
              [this](uint64_t index, const Case& c) { return is_steered_away(index, c); },
              plan_.mode == Mode::kFuzz};
    jobs.on_gpu = scope_.declaration.on_gpu;
    if (shared_trials_) jobs.errands = [this](Worker& worker) { shared_trials_->serve(worker); };
    pool_ = std::make_unique<Pool>(
        spread_over_gpus(plan_.worker, workers_for(to_run_.value_or(plan_.jobs)), worker_.room().gpus),
        CheckOptions{.threads = threads()}, std::move(jobs));
  }

  void stop_pool() {
    pool_.reset();
    if (shared_trials_) shared_trials_->close();
  }

  Triage new_triage() {
    const Declaration& declaration = scope_.declaration;
    const int workers = workers_for(plan_.jobs);
    InvestigatorOptions options{plan_.worker.timeout, threads(), result_.known, plan_.scripts};
    if (plan_.investigate && plan_.mode != Mode::kReplay && has_costly_trials(declaration) &&
        workers >= kFewestWorkersToShare && !worker_.room().exclusive)
      options.shared = &shared_trials_.emplace(declaration);
    Deadlines deadlines;
    if (plan_.time) {
      const Clock::time_point end = started_ + std::chrono::duration_cast<Clock::duration>(*plan_.time);
      deadlines = {deadline_after(end, overtime(*plan_.time, shared_trials_ ? workers : 1)),
                   deadline_after(end, kLongestOvertime)};
    }
    options.on_shrunk = [this](const Finding& finding) {
      const std::lock_guard lock(shrunk_mutex_);
      shrunk_.push_back(finding);
    };
    // Where a trial may take seconds, a few failures are looked into at once, with fresh workers at hand.
    const bool slow = plan_.mode != Mode::kReplay && (declaration.in_python || declaration.compiles());
    const int count = slow ? std::clamp(workers / 3, 1, kMostInvestigators) : 1;
    const size_t spares = declaration.on_gpu && workers > 2 ? 1 : 0;
    std::vector<std::unique_ptr<BackgroundInvestigator>> investigators(
        plan_.investigate ? static_cast<size_t>(count) : 0);
    for (auto& investigator : investigators)
      investigator = std::make_unique<BackgroundInvestigator>(plan_.worker, scope_, options, spares);
    return {scope_.declaration, std::move(investigators), plan_.mode != Mode::kReplay, deadlines,
            result_.findings};
  }

  void judge_all() {
    Triage triage = new_triage();
    start_pool();
    try {
      while (triage.unsorted() > 0 || (pool_ && !pool_->finished())) {
        if (report_progress()) throw Cancelled();
        const bool takes_verdicts = pool_ && !pool_->finished() && triage.unsorted() < kMostWaitingFailures;
        if (std::optional<Checked> checked = takes_verdicts ? pool_->poll() : std::nullopt)
          take(std::move(*checked), triage);
        if (triage.advance(Seconds(takes_verdicts ? 0 : 0.05))) observers_.found(result_);
      }
    } catch (...) {
      triage.abandon();
      throw;
    }
    if (!result_.stopped_early.empty()) return;
    if (out_of_cases_) {
      result_.stopped_early = "no case was found that the kernel declares and --where selects";
    } else if (plan_.mode != Mode::kFuzz && out_of_time_) {
      result_.stopped_early = "--time ran out";
      for (const size_t index : unreached_)
        result_.unjudged_files[files_[index].name] = result_.stopped_early;
    }
  }

  RunResult ended(const std::string& interruption) {
    pool_.reset();
    if (plan_.mode != Mode::kReplay) join_crashes(result_.findings);
    put_worst_first(result_.findings);
    result_.seconds = Seconds(Clock::now() - started_).count();
    if (!interruption.empty()) {
      result_.interrupted = true;
      result_.stopped_early = interruption;
    }
    result_.coverage = coverage_.summary(scope_.declaration,
                                         !plan_.where.empty() || plan_.model || plan_.mode == Mode::kReplay);
    if (plan_.mode != Mode::kReplay) result_.gaps = gaps_.summary(scope_.declaration, result_);
    return std::move(result_);
  }

  const Plan& plan_;
  const Observers& observers_;
  const Clock::time_point started_ = Clock::now();
  RunResult result_;
  CoverageCounter coverage_;
  GapCounter gaps_;
  Worker worker_;  // which tells the declaration
  Scope scope_;
  std::vector<NamedCase> files_;
  size_t from_corpus_ = 0;       // of those
  std::set<size_t> unreached_;   // the others, until their verdict
  std::optional<Index> to_run_;  // the planned cases and their replacements so far
  std::optional<Schedule> schedule_;
  std::optional<Novelty> novelty_;
  bool gave_up_ = false;  // on replacing cases
  std::atomic<bool> out_of_cases_ = false, out_of_time_ = false;
  Steering steering_;
  Index hangs_ = 0;
  bool has_failed_ = false;
  std::mutex shrunk_mutex_;
  std::vector<Finding> shrunk_;  // of which the observers have yet to be told
  std::optional<SharedTrials> shared_trials_;
  std::unique_ptr<Pool> pool_;  // last, since its threads use the rest
};

}  // namespace

RunResult run_campaign(const Plan& plan, const Observers& observers) {
  return Campaign(plan, observers).run();
}

}  // namespace attncheck
