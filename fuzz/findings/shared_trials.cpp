#include "fuzz/findings/shared_trials.hpp"

#include "fuzz/case/fields.hpp"

namespace attncheck {

void SharedTrials::ask(Asker asker, std::span<const Case> cases, size_t compiles) {
  const std::lock_guard lock(mutex_);
  std::erase_if(wanted_, [&](const Wanted& wanted) { return wanted.series.first == asker; });
  std::map<std::string, size_t> places;
  for (const Case& c : cases) {
    std::string name = describe(c), key = compile_key(declaration_, c);
    if (verdicts_.contains(name) && verdicts_[name]) continue;
    const size_t place = places.try_emplace(key, places.size()).first->second;
    if (place < compiles) wanted_.push_back({c, std::move(name), {asker, std::move(key)}, place});
  }
}

std::optional<Verdict> SharedTrials::wait_for(const Case& c, const std::function<bool()>& gives_up) {
  const std::string name = describe(c);
  std::unique_lock lock(mutex_);
  const auto is_ready = [&] { return verdicts_.contains(name) && verdicts_[name]; };
  const auto will_run = [&] {
    return verdicts_.contains(name) || std::ranges::count(wanted_, name, &Wanted::name) > 0;
  };
  while (!is_ready() && will_run() && !closed_ && !gives_up()) verdict_ready_.wait_for(lock, Seconds(0.05));
  return is_ready() ? verdicts_[name] : std::nullopt;
}

bool SharedTrials::is_fatal(const Case& c) {
  const std::lock_guard lock(mutex_);
  return fatal_.contains(compile_key(declaration_, c));
}

void SharedTrials::serve(Worker& worker) {
  std::unique_lock lock(mutex_);
  std::pair<Asker, std::string> last;
  if (wanted_.empty()) return;
  for (;;) {
    // A worker that has yet to start would hold up a trial that another can run now.
    lock.unlock();
    worker.start();
    lock.lock();
    std::erase_if(wanted_, [&](const Wanted& wanted) { return verdicts_.contains(wanted.name); });
    const auto next = std::ranges::min_element(wanted_, {}, [&](const Wanted& wanted) {
      return std::tuple(running_.contains(wanted.series), wanted.series != last, wanted.place);
    });
    if (next == wanted_.end() || running_.contains(next->series)) return;
    const Wanted trial = std::move(*next);
    wanted_.erase(next);
    verdicts_[trial.name];
    running_.insert(last = trial.series);
    lock.unlock();
    std::optional<Verdict> verdict;
    try {
      verdict = worker.check({trial.subject, {}});
    } catch (...) {
      close();  // so that the asker meets the error itself
      throw;
    }
    lock.lock();
    if (verdict->failed() && verdict->failure == Failure::kMemory && !worker.is_running() &&
        !last.second.empty())
      fatal_.insert(last.second);
    verdicts_[trial.name] = std::move(verdict);
    running_.erase(trial.series);
    // Its asker has most likely found what it looked for, and the rest would each cost a process too.
    if (!worker.is_running()) std::erase_if(wanted_, [&](const Wanted& rest) { return rest.series == last; });
    verdict_ready_.notify_all();
  }
}

void SharedTrials::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
}

}  // namespace attncheck
