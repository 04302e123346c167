#include "fuzz/findings/background.hpp"

#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/script.hpp"

namespace attncheck {

std::vector<uint64_t> Claims::owners_of(const Case& c, const Verdict& verdict) {
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t> owners;
  for (const auto& [owner, finding] : claims_) {
    // Kept state can spoil any case, so it claims only its own.
    if (accounts_for(finding, c, verdict) && (!finding.needs_earlier_call() || finding.file.subject == c))
      owners.push_back(owner);
  }
  return owners;
}

std::optional<uint64_t> Claims::claim(uint64_t number, const Case& shrunk, const Verdict& verdict) {
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t> owners = owners_of(shrunk, verdict);
  // A look that was cut off and begins again must not wait for itself.
  std::erase(owners, number);
  if (!owners.empty()) return owners[0];
  claims_.emplace_back(number, unexamined({{"", {shrunk}}, verdict, {}}));
  return std::nullopt;
}

BackgroundInvestigator::BackgroundInvestigator(const WorkerOptions& worker, const Scope& scope,
                                               InvestigatorOptions options, size_t spares)
    : options_(std::move(options)),
      worker_(worker, [this] { return closing_ || Clock::now() > cut_off_.load(); }),
      writes_scripts_(scope.declaration.in_python && !options_.scripts.empty()),
      has_costly_trials_(has_costly_trials(scope.declaration)),
      investigator_(worker_, scope, options_),
      spares_(spares) {}

BackgroundInvestigator::~BackgroundInvestigator() { closing_ = true; }

void BackgroundInvestigator::start(Checked failure, std::vector<Reproducer> known,
                                   std::optional<size_t> unless_alone, Claims* claims, Deadline deadline) {
  failure_ = std::move(failure);
  cut_off_ = deadline.cut_off;
  investigator_.end_by(deadline);
  auto investigate = [this, failure = *failure_, known = std::move(known), unless_alone, claims] {
    try {
      const GpuTurns::Turn turn = worker_.take_turn();
      worker_.keep_spares(spares_);
      if (unless_alone && !investigator_.fails_alone(failure.job.file.subject))
        return Outcome{{}, unless_alone};
      return look_into(failure, known, claims);
    } catch (const Cancelled&) {
      return Outcome{.shrunk = {}, .finding = {}, .was_cut_off = true};
    }
  };
  outcome_ = std::async(std::launch::async, std::move(investigate));
}

BackgroundInvestigator::Outcome BackgroundInvestigator::look_into(const Checked& failure,
                                                                  const std::vector<Reproducer>& known,
                                                                  Claims* claims) {
  if (failure.job.file.call) return {investigator_.examine_saved_call(failure), std::nullopt};
  const auto owner_of = [&](const Case& c, const Verdict& verdict) {
    return std::ranges::find_if(known, [&](const Reproducer& reproducer) {
      // One error may be raised at sizes that obey different rules.
      return !reproducer.shrunk.needs_earlier_call() && accounts_for(reproducer.shrunk, c, verdict) &&
             (verdict.failure != Failure::kError || reproducer.shrunk.passes_tests(c));
    });
  };
  // Shrinking must not slip into the sizes at which another fault shows.
  const auto shows_another = [&](const Case& c) {
    const auto owner = owner_of(c, failure.verdict);
    return owner != known.end() && !owner->shrunk.tests.empty();
  };
  const Clock::time_point started = Clock::now();
  std::optional<uint64_t> twin;
  auto owner = known.end();
  const auto is_old = [&](const Case& c, const Verdict& verdict) {
    owner = owner_of(c, verdict);
    if (owner == known.end() && claims != nullptr) twin = claims->claim(failure.index, c, verdict);
    return owner != known.end() || twin;
  };
  Finding reduced = investigator_.reduce(failure, shows_another, is_old);
  if (twin) return {{}, {}, twin, true};
  if (owner == known.end()) owner = owner_of(reduced.file.subject, reduced.verdict);
  // Kept state accounts for no other case, but its own needs no second diagnosis.
  if (owner == known.end()) {
    owner = std::ranges::find_if(known, [&](const Reproducer& old) {
      return old.shrunk.file == reduced.file && same_kind(old.shrunk.verdict, reduced.verdict);
    });
  }
  // Finding the same assumption for another tensor would cost a dozen crashes.
  if (owner == known.end() && has_costly_trials_) {
    const auto is_alike = [&](const Reproducer& old) { return break_one_assumption(old.shrunk, reduced); };
    // If the first look found no cause, its case may have needed another fault too.
    const auto first = std::ranges::find_if(known, is_alike);
    if (first != known.end() && (first->shrunk.verdict.cause || std::ranges::count_if(known, is_alike) > 1))
      owner = first;
  }
  if (owner != known.end()) {
    reduced.size_rules = owner->shrunk.size_rules;
    reduced.tests = owner->shrunk.tests;
    return {std::move(reduced), owner->finding, {}, Clock::now() - started < Seconds(1)};
  }
  if (claims != nullptr && reduced.file.subject.primed && reduced.file.after.empty())
    twin = claims->claim(failure.index, reduced.file.subject, reduced.verdict);
  if (twin) return {{}, {}, twin};
  if (reduced.confirmed) options_.on_shrunk(reduced);
  try {
    investigator_.explain(reduced);
    if (writes_scripts_) reduced.script = script_that_reproduces(worker_, reduced, options_.scripts);
  } catch (const Cancelled&) {
    if (reduced.diagnosis.empty()) {
      reduced.diagnosis = reduced.verdict.explanation;
      if (!reduced.fully_shrunk) reduced.diagnosis.emplace_back("shrinking-unfinished"_id);
      reduced.diagnosis.push_back(verbatim(reduced.verdict.detail));
    }
  }
  reduced.note_unusual_input();
  return {std::move(reduced), std::nullopt};
}

std::optional<BackgroundInvestigator::Outcome> BackgroundInvestigator::take_outcome(Seconds patience) {
  if (!outcome_.valid() || outcome_.wait_for(patience) != std::future_status::ready) return std::nullopt;
  Outcome outcome = outcome_.get();
  failure_.reset();
  return outcome;
}

}  // namespace attncheck
