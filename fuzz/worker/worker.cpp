#include "fuzz/worker/worker.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "fuzz/run/errors.hpp"
#include "fuzz/run/memory.hpp"
#include "fuzz/worker/command.hpp"
#include "fuzz/worker/last_output.hpp"
#include "fuzz/worker/nursery.hpp"
#include "reference/bad_input.hpp"
#include "reference/fields.hpp"

namespace attncheck {
namespace {

// Many processes starting on one GPU at once can take this long.
constexpr Seconds kLeastLoadTime{120};
// A call that may compile gets this much more time, or this many time-outs more, whichever is longer.
constexpr Seconds kLeastCompileTime{60};
constexpr double kCompileTimeouts = 10;
constexpr size_t kKeptHistory = 4096;
constexpr size_t kSuspectsOfEachKind = 24;

std::string describe_ending(int status) {
  if (WIFSIGNALED(status))
    return fmt::format("signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  return fmt::format("exit status {}", WEXITSTATUS(status));
}

Verdict with_output(Verdict verdict, Process& process) {
  const std::string output = last_output(process.take_output());
  if (!output.empty()) verdict.explanation.push_back("Its last output: " + output);
  return verdict;
}

}  // namespace

std::optional<Reply> Worker::poll_reply() {
  if (cancelled_()) {
    stop();
    throw Cancelled();
  }
  const std::optional<std::string> line = process_->poll_line();
  return line ? std::optional(decode_reply(*line)) : std::nullopt;
}

std::unique_ptr<Process> Worker::launch() {
  const KernelAddress& kernel = options_.setup.kernel;
  if (kernel.in_python && !nursery_) nursery_ = Nursery::shared(nursery_command(options_.executable, kernel));
  const Clock::time_point started = Clock::now();
  const auto keep_waiting = [&] {
    if (cancelled_()) throw Cancelled();
    return Clock::now() - started < kLeastLoadTime;
  };
  auto process =
      std::make_unique<Process>(worker_command(options_.executable, kernel), [&](int channel, int output) {
        return nursery_ ? nursery_->fork_worker(channel, output, keep_waiting) : std::nullopt;
      });
  process->send(encode_line(options_.setup));
  return process;
}

void Worker::keep_spares(size_t count) {
  while (spares_.size() < count) spares_.push_back(launch());
  spares_.resize(count);
}

void Worker::start() {
  // A worker that something else killed while it loaded is no fault of the kernel's, so try again.
  for (int tries_left = 2; !process_; --tries_left) {
    spares_.push_back(launch());
    process_ = std::move(spares_.front());
    spares_.pop_front();
    history_.clear();
    const Seconds limit = std::max(kLeastLoadTime, options_.timeout);
    const Clock::time_point started = Clock::now();
    std::optional<Reply> reply;
    while (!reply && !process_->has_ended() && Clock::now() - started < limit) reply = poll_reply();
    if (reply && reply->kind == Reply::Kind::kReady) {
      declaration_ = reply->declaration;
      device_name_ = reply->text;
      room_ = reply->room;
      return;
    }

    const bool died = process_->has_ended();
    const int status = process_->end();
    const std::string output = last_output(process_->take_output());
    stop();
    if (reply && reply->kind == Reply::Kind::kBadInput) throw BadInput(reply->text);
    if (reply) throw Unavailable(reply->text, reply->verdict.explanation);
    if (!died) throw Unavailable(fmt::format("the kernel did not load within {:g} s", limit.count()));
    if (tries_left > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) continue;
    throw Unavailable(fmt::format("the kernel did not load: its process ended with {}. {}",
                                  describe_ending(status), output));
  }
}

void Worker::stop() { process_.reset(); }

std::vector<Case> Worker::suspects() const {
  if (history_.empty()) return {};
  const Case& last = history_.back();
  const auto likeness = [&](size_t n) {
    constexpr std::array kSizes{&Case::batch, &Case::heads, &Case::q_len, &Case::kv_len, &Case::head_dim};
    return std::pair(history_[n].op == last.op, std::ranges::count_if(kSizes, [&](Index Case::*size) {
                       return history_[n].*size == last.*size;
                     }));
  };
  std::vector<size_t> chosen(history_.size() - 1);
  std::iota(chosen.begin(), chosen.end(), size_t{0});
  if (chosen.size() > 2 * kSuspectsOfEachKind) {
    // A cache keeps what came first, so among equals the oldest win.
    const auto latest = chosen.end() - kSuspectsOfEachKind;
    std::sort(chosen.begin(), latest,
              [&](size_t a, size_t b) { return std::pair(likeness(b), a) < std::pair(likeness(a), b); });
    chosen.erase(chosen.begin() + kSuspectsOfEachKind, latest);
    std::ranges::sort(chosen);
  }
  std::vector<Case> cases(chosen.size());
  std::ranges::transform(chosen, cases.begin(), [&](size_t n) { return history_[n]; });
  return cases;
}

Worker::Attempt Worker::ended(const std::string& pass, bool after_kernel) {
  const int status = process_->end();
  const bool killed = WIFSIGNALED(status) && (WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGTERM);
  // SIGKILL is what the system sends when memory runs out, and that may be the harness's doing.
  Attempt attempt{std::nullopt, describe_ending(status)};
  if (!pass.empty() && !killed) {
    attempt.verdict = with_output(
        failed(Failure::kCrash, pass, "the kernel ended its process with " + attempt.ending), *process_);
  } else if (!killed) {
    // What a kernel has damaged ends in a signal. OpenMP exits when it gets no memory for a thread.
    attempt.after_kernel =
        after_kernel && WIFSIGNALED(status) && !tells_of_no_memory(process_->take_output());
  }
  stop();
  return attempt;
}

Worker::Attempt Worker::attempt(const Request& request, Seconds timeout) {
  start();
  if (history_.size() == kKeptHistory) history_.pop_front();
  history_.push_back(request.subject);
  process_->take_output();
  process_->send(encode_line(request));

  std::string pass;
  bool after_kernel = false;
  Clock::time_point entered;
  Seconds limit = timeout;
  for (;;) {
    const std::optional<Reply> reply = poll_reply();
    if (!reply && process_->has_ended()) return ended(pass, after_kernel);
    if (!reply && !pass.empty() && Clock::now() - entered > limit) {
      process_->end();
      const std::string detail = fmt::format("the kernel did not return within {:g} s", limit.count());
      Attempt hang{with_output(failed(Failure::kHang, pass, detail), *process_)};
      stop();
      return hang;
    }
    if (!reply) continue;

    if (reply->kind == Reply::Kind::kInKernel) {
      pass = reply->text;
      after_kernel = true;
      entered = Clock::now();
      limit = timeout +
              (reply->may_compile ? std::max(kLeastCompileTime, kCompileTimeouts * timeout) : Seconds());
      continue;
    }
    if (reply->kind != Reply::Kind::kVerdict) {
      stop();
      if (reply->kind == Reply::Kind::kUnavailable)
        throw LacksDevice(reply->text, reply->verdict.explanation);
      return {std::nullopt, reply->text};
    }
    if (reply->spoiled) stop();
    return {reply->verdict};
  }
}

Verdict Worker::check(const Request& request, std::optional<Seconds> timeout) {
  // Something outside may have killed the process, or an earlier case damaged it. A fresh one settles that.
  Attempt last = attempt(request, timeout.value_or(options_.timeout));
  const bool memory_was_taken =
      last.verdict && last.verdict->detail.starts_with(kNoMemory) && history_.size() > 1;
  if (memory_was_taken) stop();
  if (!last.verdict || memory_was_taken) last = attempt(request, timeout.value_or(options_.timeout));
  if (last.verdict) return *last.verdict;
  if (last.after_kernel)
    return failed(Failure::kCrash, "forward",
                  "twice, during or after the kernel's call, its process ended with " + last.ending);
  throw std::runtime_error(
      fmt::format("a worker ended twice, with no sign that the kernel is to blame ({}); memory may have run "
                  "out. The case: {}",
                  last.ending, describe(request.subject)));
}

}  // namespace attncheck
