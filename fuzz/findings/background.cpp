#include "fuzz/findings/background.hpp"

#include "fuzz/findings/deduplication.hpp"
#include "fuzz/findings/script.hpp"

namespace attncheck {

BackgroundInvestigator::BackgroundInvestigator(const WorkerOptions& worker, const Scope& scope,
                                               InvestigatorOptions options, size_t spares)
    : worker_(worker, [this] { return closing_.load(); }),
      scripts_(scope.declaration.in_python ? options.scripts : ""),
      investigator_(worker_, scope, std::move(options)),
      spares_(spares) {}

BackgroundInvestigator::~BackgroundInvestigator() { closing_ = true; }

void BackgroundInvestigator::start(Checked failure, std::vector<Reproducer> known,
                                   std::optional<size_t> unless_alone) {
  failure_ = std::move(failure);
  outcome_ =
      std::async(std::launch::async, [this, failure = *failure_, known = std::move(known), unless_alone] {
        const GpuTurns::Turn turn = worker_.take_turn();
        worker_.keep_spares(spares_);
        if (unless_alone && !investigator_.fails_alone(failure.job.file.subject))
          return Outcome{{}, unless_alone};
        return look_into(failure, known);
      });
}

BackgroundInvestigator::Outcome BackgroundInvestigator::look_into(const Checked& failure,
                                                                  const std::vector<Reproducer>& known) {
  if (failure.job.file.call) return {investigator_.examine_saved_call(failure), std::nullopt};
  const auto owner_of = [&](const Case& c, const Verdict& verdict) {
    return std::ranges::find_if(known, [&](const Reproducer& reproducer) {
      // One error may be raised at sizes that obey different rules.
      return !reproducer.shrunk.needs_earlier_call() && accounts_for(reproducer.shrunk, c, verdict) &&
             (verdict.failure != Failure::kError || reproducer.shrunk.passes_tests(c));
    });
  };
  // Shrinking must not slip into the sizes at which another fault shows.
  Finding reduced = investigator_.reduce(failure, [&](const Case& c) {
    const auto owner = owner_of(c, failure.verdict);
    return owner != known.end() && !owner->shrunk.tests.empty();
  });
  if (const auto owner = owner_of(reduced.file.subject, reduced.verdict); owner != known.end()) {
    reduced.size_rules = owner->shrunk.size_rules;
    reduced.tests = owner->shrunk.tests;
    return {std::move(reduced), owner->finding};
  }
  investigator_.explain(reduced);
  reduced.note_unusual_input();
  if (!scripts_.empty()) reduced.script = script_that_reproduces(worker_, reduced, scripts_);
  return {std::move(reduced), std::nullopt};
}

std::optional<BackgroundInvestigator::Outcome> BackgroundInvestigator::take_outcome(Seconds patience) {
  if (!outcome_.valid() || outcome_.wait_for(patience) != std::future_status::ready) return std::nullopt;
  Outcome outcome = outcome_.get();
  failure_.reset();
  return outcome;
}

}  // namespace attncheck
