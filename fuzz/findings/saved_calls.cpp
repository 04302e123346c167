// Turns the failure of a saved call into a finding, and looks for a generated case that shows it too.
#include "fuzz/case/json_text.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/case/unusual.hpp"
#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/investigator.hpp"
#include "fuzz/shrink/saved_tensors.hpp"

namespace attncheck {
namespace {

// As for generated cases: trials, so that shrinking is the same on every run, and the clock for Python.
constexpr Index kCallTrials = 3000, kTrialsForAProcess = 75;
constexpr Seconds kPatienceWithACall{90}, kTimeoutOfASmallCall{0.5};
constexpr Index kCallsToComeAgain = 32;

Statement entries_on(const char* axis, const std::vector<Index>& indices) {
  constexpr size_t kMostRuns = 6;
  Statements parts;
  Index listed = 0;
  for (const auto& [first, last] : runs_of(indices)) {
    if (parts.size() >= kMostRuns) break;
    listed += last - first + 1;
    parts.push_back(last > first + 1 ? Statement("run"_id, first, last) : Statement("value"_id, first));
    if (last == first + 1) parts.emplace_back("value"_id, last);
  }
  if (listed < std::ssize(indices)) parts.emplace_back("more"_id, std::ssize(indices) - listed);
  return {indices.size() == 1 ? "index"_id : "indices"_id, axis, parts};
}

Statements origin_of_values(const SavedCall& call) {
  Statements parts, changes, lines;
  for (const auto& [dim, indices] : call.picks) {
    if (dim != Dim::kKvHeads && dim != Dim::kValueChannels)
      parts.push_back(entries_on(axis_name(dim), indices));
  }
  if (!parts.empty()) lines.emplace_back("part-of-saved-call"_id, parts);
  for (const auto& [dim, indices] : call.nonzero)
    changes.emplace_back("zero-but-for"_id, dim == Dim::kChannels ? "q and k" : "v",
                         entries_on("channel", indices));
  constexpr std::array kLevels{"set-to-zeros"_id, "cut-to-signs"_id, "in-whole-numbers"_id,
                               "cut-to-three-bits"_id};
  for (const auto& [name, level] : call.simplified)
    changes.emplace_back(kLevels[static_cast<size_t>(level)], name);
  if (!changes.empty()) lines.emplace_back("fails-when-simplified"_id, changes);
  return lines;
}

// The cases of these sizes and options, on each kind of values: the ordinary kinds first.
std::vector<Case> generated_like(const Case& c) {
  std::vector<Case> cases;
  const Field& values = field_named("values");
  const std::array patterns{Mask::kBand, Mask::kLeftPad, Mask::kRandom, Mask::kRightPad, Mask::kRows};
  const bool has_pattern = c.mask != Mask::kNone || hides_keys(c.bias);
  for (const std::string_view family : values.choices) {
    const size_t tries = family == "normal" ? 2 * patterns.size() : has_pattern ? patterns.size() : 2;
    for (size_t n = 0; n < tries; ++n) {
      Case other = with_field(c, values, std::string(family));
      other.seed = static_cast<Index>(n);
      if (other.mask != Mask::kNone) other.mask = patterns[n % patterns.size()];
      other.bias_mask = patterns[n % patterns.size()];
      cases.push_back(canonical(other));
    }
  }
  std::ranges::stable_sort(cases, {}, [](const Case& other) { return unusual_inputs(other).size(); });
  return cases;
}

class CallExaminer {
 public:
  CallExaminer(const Checked& failure, Worker& worker, Investigator& investigator, const Scope& scope,
               const InvestigatorOptions& options)
      : original_(failure.job.file),
        worker_(worker),
        investigator_(investigator),
        scope_(scope),
        options_(options),
        finding_(unexamined(failure)) {}

  Finding examine() {
    if (!comes_again()) {
      finding_.confirmed = false;
      finding_.diagnosis.emplace_back("failed-once"_id, 1 + kCallsToComeAgain);
      return finding_;
    }
    shrink();
    Statements lines = finding_.verdict.has_wrong_results() ? explain() : finding_.verdict.explanation;
    const Statement offer = offer_generated_case(lines);
    if (!finding_.fully_shrunk) lines.emplace_back("shrinking-unfinished"_id);
    lines.push_back(verbatim(finding_.verdict.detail));
    std::ranges::move(origin_of_values(*finding_.file.call), std::back_inserter(lines));
    lines.push_back(offer);
    finding_.diagnosis = lines;
    return finding_;
  }

 private:
  Verdict when_fresh(const CaseFile& file, CheckOptions options = {}) {
    worker_.stop();
    options.threads = options_.threads;
    return check_file(worker_, file, options);
  }

  bool comes_again() {
    for (const Index calls : {original_.subject.calls, kCallsToComeAgain}) {
      original_.subject.calls = calls;
      const Verdict verdict = when_fresh(original_);
      if (!verdict.failed()) continue;
      finding_.file = original_;
      finding_.verdict = verdict;
      return true;
    }
    return false;
  }

  void allow(Index trials) {
    trials_ = trials;
    give_up_at_ = investigator_.deadline().shrinking;
    if (scope_.declaration.in_python || scope_.declaration.compiles()) {
      give_up_at_ = std::min(give_up_at_, Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                                             kPatienceWithACall * trials / kCallTrials));
    }
  }

  bool is_spent() const { return trials_ <= 0 || Clock::now() > give_up_at_; }

  // Its verdict, if it fails as the saved call does.
  std::optional<Verdict> failure_of(const CaseFile& file) {
    if (is_spent()) return std::nullopt;
    const Verdict& like = finding_.verdict;
    const Verdict verdict = check_file(
        worker_, file, {.threads = options_.threads},
        like.failure == Failure::kHang ? std::min(options_.timeout, kTimeoutOfASmallCall) : options_.timeout);
    const bool is_costly =
        !worker_.is_running() && (scope_.declaration.on_gpu || verdict.failure == Failure::kHang);
    trials_ -= is_costly ? kTrialsForAProcess : 1;
    const bool is_known = std::ranges::any_of(
        options_.known, [&](const KnownEntry& entry) { return entry.covers(file.subject, verdict); });
    const bool is_alike =
        same_kind(verdict, like) && verdict.failure == like.failure && verdict.pass == like.pass;
    return is_alike && !is_known ? std::optional(verdict) : std::nullopt;
  }

  // An error that is barely outside its bound fits many causes, so it must first stay plain to see.
  void shrink() {
    const double ratio = std::ranges::max(finding_.verdict.error_over_bound);
    const auto failing_by = [&](double least) -> CallTest {
      return [this, least](const CaseFile& file) {
        const std::optional<Verdict> verdict =
            file.subject.calls == original_.subject.calls ? failure_of(file) : std::nullopt;
        const double own = verdict ? std::ranges::max(verdict->error_over_bound) : 0;
        return verdict && (verdict->failure != Failure::kWrongValues || own <= 1 || own >= least);
      };
    };
    allow(kCallTrials);
    const CaseFile plain =
        with_fewest_entries(original_, scope_, failing_by(std::min(kGrossError, (1 + ratio) / 2)));
    CaseFile smallest = with_fewest_entries(plain, scope_, failing_by(1));
    finding_.fully_shrunk = !is_spent();
    if (const std::optional<Verdict> verdict = failure_of(smallest)) {
      const double least = std::min(kGrossError, std::ranges::max(verdict->error_over_bound));
      smallest = with_plainest_values(smallest, scope_, failing_by(least));
    }
    // If one passes in a fresh worker, earlier trials had left something behind.
    for (const CaseFile& file : {smallest, plain, original_}) {
      if (!stages_.empty() && file != stages_.back()) stages_.push_back(file);
      if (!stages_.empty()) continue;
      const Verdict verdict = file == original_ ? finding_.verdict : when_fresh(file);
      if (!same_kind(verdict, finding_.verdict)) continue;
      stages_.push_back(finding_.file = file);
      finding_.verdict = verdict;
    }
    finding_.marginal = finding_.marginal && is_marginal(finding_.verdict);
  }

  // Where the smallest call tells no cause, a larger one may.
  Statements explain() {
    Statements lines;
    for (const CaseFile& file : stages_) {
      const bool is_wanted = !finding_.verdict.cause;
      if (!is_wanted && (file != original_ || plain_work(file.subject, 16) > Picture::kMostWork)) continue;
      const Verdict probed =
          check_file(worker_, file, {.explain = is_wanted, .draw = true, .threads = options_.threads});
      if (!same_kind(probed, finding_.verdict)) continue;
      if (file == finding_.file) {
        lines = probed.explanation;
        finding_.pictures = probed.pictures;
      } else if (probed.cause && !lines.empty()) {
        lines.resize(1);
        lines.insert(lines.end(), probed.explanation.begin() + 1, probed.explanation.end());
      }
      if (file != finding_.file && file == original_) finding_.original_pictures = probed.pictures;
      if (is_wanted) finding_.verdict.cause = probed.cause;
    }
    return lines;
  }

  std::optional<Finding> generated_failure() {
    constexpr double kMostWork = 1e8;
    allow(kCallTrials / 4);
    for (const CaseFile& stage : stages_) {
      if (&stage != &stages_.front() && plain_work(stage.subject, 16) > kMostWork) break;
      for (const Case& c : generated_like(stage.subject)) {
        const std::optional<Verdict> verdict = scope_.admits(c) ? failure_of({c}) : std::nullopt;
        if (!verdict) continue;
        Finding generated = investigator_.reduce({{"", {c}}, *verdict, {}});
        if (!generated.confirmed) continue;
        investigator_.explain(generated);
        return generated;
      }
    }
    return std::nullopt;
  }

  // Unusual values may run into another fault, so they must have the same cause. Wrong addresses leave
  // values that may fit any.
  bool is_the_same_failure(const Finding& generated) const {
    const Case& c = finding_.file.subject;
    const Statement &own = finding_.verdict.cause, &other = generated.verdict.cause;
    const bool needs_view = has_a_view(c);
    if (!finding_.verdict.has_wrong_results() || needs_view) return true;
    // With the kernel at hand, its mask was read back, and small factors are told apart from large ones.
    const auto kind = [](const Statement& cause) {
      return cause.is("other-mask"_id)         ? ("mask"_id).name
             : cause.is("inexact-constant"_id) ? ("wrong-scale"_id).name
                                               : std::string_view(cause.id);
    };
    if (own && other) return kind(own) == kind(other);
    return unusual_inputs(generated.file.subject).size() <= unusual_inputs(c).size();
  }

  // Adds what the generated case tells: it can be grown and varied, as saved tensors cannot.
  Statement offer_generated_case(Statements& lines) {
    const std::optional<Finding> generated = generated_failure();
    if (!generated || !is_the_same_failure(*generated)) return "no-generated-case"_id;
    finding_.generated = generated->file;
    finding_.tests = generated->tests;
    finding_.size_rules = generated->size_rules;
    finding_.least_sizes = generated->least_sizes;

    const bool has_values = finding_.verdict.has_wrong_results();
    const Statement& cause = generated->verdict.cause;
    if (has_values && cause && cause.id != finding_.verdict.cause.id) {
      lines.resize(std::min<size_t>(1, lines.size()));
      finding_.verdict.cause = cause;
    }
    // Its first line is its own location, and its last one its own wrong element.
    const Statements& more = generated->diagnosis;
    for (size_t n = has_values ? 1 : 0; n + 1 < more.size(); ++n) {
      const bool is_told = std::ranges::count(lines, more[n].id, &Statement::id) > 0;
      const bool is_weaker =
          more[n].is("unknown-cause"_id) || more[n].is("where-it-fails"_id) || more[n].is("or"_id);
      if (!is_told && more[n] != cause && !is_weaker) lines.push_back(more[n]);
      if (lines.size() == 1 && cause && has_values) lines.push_back(cause);
    }
    return {"generated-case"_id, json_text(to_json(generated->file))};
  }

  CaseFile original_;
  Worker& worker_;
  Investigator& investigator_;
  const Scope& scope_;
  const InvestigatorOptions& options_;
  Finding finding_;
  std::vector<CaseFile> stages_;  // of the shrinking, the smallest first
  Index trials_ = 0;
  Clock::time_point give_up_at_;
};

}  // namespace

Finding Investigator::examine_saved_call(const Checked& failure) {
  return CallExaminer(failure, worker_, *this, scope_, options_).examine();
}

}  // namespace attncheck
