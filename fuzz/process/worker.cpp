#include "fuzz/process/worker.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "fuzz/case/fields.hpp"
#include "fuzz/case/redeclaration.hpp"
#include "fuzz/machine/allocation_errors.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/process/command.hpp"
#include "fuzz/process/fork_server.hpp"
#include "fuzz/process/last_output.hpp"
#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"

namespace attncheck {
namespace {

// Many processes starting on one GPU at once can take this long.
constexpr Seconds kLeastLoadTime{120};
// A call that may compile gets this much more time, or this many time-outs more, whichever is longer.
constexpr Seconds kLeastCompileTime{60};
constexpr double kCompileTimeouts = 10;
// A slow machine, or a GPU that others use too, must not pass for a hang. A run that has seen one stops
// waiting.
constexpr double kTimeoutsForFirstHang = 4;
constexpr size_t kKeptHistory = 4096;
constexpr size_t kSuspectsOfEachKind = 24;

std::string describe_ending(int status) {
  if (WIFSIGNALED(status))
    return fmt::format("signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  return fmt::format("exit status {}", WEXITSTATUS(status));
}

// What a kernel has damaged ends in one of these. OpenMP exits when it gets no memory for a thread.
bool is_crash(int status) {
  constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE, SIGTRAP};
  return WIFSIGNALED(status) && std::ranges::count(kSignals, WTERMSIG(status)) > 0;
}

// `doing` is what a worker says it has entered. `what` follows the name of that code.
Verdict failed_in(const std::string& doing, Failure failure, const std::string& what) {
  if (doing == kSupports) return failed(failure, "forward", "the kernel's `supports` " + what);
  return failed(failure, doing, "the kernel " + what);
}

Verdict with_output(Verdict verdict, Process& process) {
  const std::string output = last_output(process.take_output());
  if (!output.empty()) verdict.explanation.emplace_back("last-output"_id, output);
  return verdict;
}

Verdict with_refusal_as_failure(Verdict verdict) {
  if (verdict.outcome != Outcome::kUnsupported || verdict.pass.empty() ||
      verdict.detail.starts_with(kNoMemory))
    return verdict;
  Verdict refusal = failed(Failure::kError, verdict.pass == kSupports ? "forward" : verdict.pass,
                           "the kernel refuses a case that it declares: " + verdict.detail);
  refusal.cause =
      verbatim("refused: " + verdict.detail.substr(0, verdict.detail.find_first_of("0123456789")));
  return refusal;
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
  if (kernel.in_python && !fork_server_)
    fork_server_ = ForkServer::shared(fork_server_command(options_.executable, kernel));
  const Clock::time_point started = Clock::now();
  const auto keep_waiting = [&] {
    if (cancelled_()) throw Cancelled();
    return Clock::now() - started < kLeastLoadTime;
  };
  auto process =
      std::make_unique<Process>(worker_command(options_.executable, kernel), [&](int channel, int output) {
        return fork_server_ ? fork_server_->fork_worker(channel, output, keep_waiting) : std::nullopt;
      });
  process->send(encode_line(options_.setup));
  return process;
}

GpuTurns::Turn Worker::take_turn() {
  GpuTurns::Turn turn = turn_.lock();
  if (!turn && options_.shared->turns.needed)
    turn_ = turn = options_.shared->turns.take(options_.gpu, process_, cancelled_);
  return turn;
}

void Worker::keep_spares(size_t count) {
  if (options_.shared->turns.needed) return;
  while (spares_.size() < count) spares_.push_back(launch());
  spares_.resize(count);
}

void Worker::start() {
  GpuTurns::Turn turn = take_turn();
  // A worker that something else killed while it loaded is no fault of the kernel's, so try again.
  for (int tries_left = 2; !process_; --tries_left) {
    spares_.push_back(launch());
    process_ = std::move(spares_.front());
    spares_.pop_front();
    history_.clear();
    has_raised_ = false;
    const Seconds limit = std::max(kLeastLoadTime, options_.timeout);
    TimeGiven loading = process_->stopwatch();
    std::optional<Reply> reply;
    while (!reply && !process_->has_ended() && loading.so_far() < limit) reply = poll_reply();
    if (reply && reply->kind == Reply::Kind::kReady) {
      declaration_ = redeclared(reply->declaration, options_.redeclared);
      device_name_ = reply->text;
      room_ = reply->room;
      if (room_.exclusive) options_.shared->turns.needed = true;
      turn = take_turn();  // a run's first worker has only now learnt of it
      return;
    }

    const bool died = process_->has_ended();
    const int status = process_->end();
    const std::string output = last_output(process_->take_output());
    stop();
    if (reply && reply->kind == Reply::Kind::kBadInput) throw BadInput(reply->text);
    if (reply) throw Unavailable(reply->text, reply->notes);
    if (!died) throw Unavailable(fmt::format("the kernel did not load within {:g} s", limit.count()));
    if (tries_left > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) continue;
    throw Unavailable(fmt::format("the kernel did not load: its process ended with {}. {}",
                                  describe_ending(status), output));
  }
}

void Worker::stop() { options_.shared->turns.leave(options_.gpu, process_); }

std::vector<Case> Worker::suspects() const {
  if (history_.empty()) return {};
  const Case& last = history_.back();
  const auto resemblance = [&](size_t n) {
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
    std::sort(chosen.begin(), latest, [&](size_t a, size_t b) {
      return std::pair(resemblance(b), a) < std::pair(resemblance(a), b);
    });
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
    attempt.verdict =
        with_output(failed_in(pass, Failure::kCrash, "ended its process with " + attempt.ending), *process_);
  } else if (after_kernel && is_crash(status) && !tells_of_no_memory(process_->take_output())) {
    // It need not come again: a damaged heap, or a thread that was left behind, strikes when it will.
    attempt.verdict = failed(Failure::kCrash, "forward",
                             "after a call of the kernel, its process ended with " + attempt.ending);
  }
  stop();
  return attempt;
}

Worker::Attempt Worker::attempt(const Request& request, Seconds timeout) {
  start();
  if (history_.size() == kKeptHistory) history_.pop_front();
  history_.push_back(request.subject);
  process_->take_output();
  Request sent = request;
  sent.options.redeclared = joined_arguments(options_.redeclared, request.options.redeclared);
  process_->send(encode_line(sent));

  std::string pass;
  bool after_kernel = history_.size() > 1;
  TimeGiven in_pass = process_->stopwatch();
  Seconds limit = timeout;
  for (;;) {
    const std::optional<Reply> reply = poll_reply();
    if (!reply && process_->has_ended()) return ended(pass, after_kernel);
    std::atomic<bool>& hang_seen = options_.shared->hang_seen;
    if (!reply && !pass.empty() &&
        in_pass.so_far() > std::max(limit, hang_seen ? Seconds() : kTimeoutsForFirstHang * timeout)) {
      hang_seen = true;
      process_->end();
      const std::string what = fmt::format("did not return within {:g} s", limit.count());
      Attempt hang{with_output(failed_in(pass, Failure::kHang, what), *process_)};
      stop();
      return hang;
    }
    if (!reply) continue;

    if (reply->kind == Reply::Kind::kInKernel) {
      pass = reply->text;
      after_kernel = true;
      in_pass = process_->stopwatch();
      limit = timeout +
              (reply->may_compile ? std::max(kLeastCompileTime, kCompileTimeouts * timeout) : Seconds());
      continue;
    }
    if (reply->kind != Reply::Kind::kVerdict) {
      stop();
      if (reply->kind == Reply::Kind::kUnavailable) throw LacksDevice(reply->text, reply->notes);
      return {std::nullopt, reply->text};
    }
    if (reply->spoiled) stop();
    return {reply->verdict};
  }
}

Verdict Worker::check(const Request& request, std::optional<Seconds> timeout) {
  const GpuTurns::Turn turn = take_turn();
  // Its first call would be timed, with all that a new process still has to load.
  if (turn && !process_ && request.options.task == Task::kTime)
    throw Unavailable(
        "this GPU takes one process at a time, so time one kernel at a time: see --save and --baseline");
  // Something outside may have killed the process, or earlier cases taken its memory. A fresh one settles
  // that.
  Attempt last = attempt(request, timeout.value_or(options_.timeout));
  const bool memory_was_taken =
      last.verdict && history_.size() > 1 &&
      (last.verdict->detail.starts_with(kNoMemory) ||
       (tells_of_no_memory(last.verdict->detail) && !bytes_asked_for(last.verdict->detail)));
  if (memory_was_taken) stop();
  if (!last.verdict || memory_was_taken) last = attempt(request, timeout.value_or(options_.timeout));
  if (last.verdict && last.verdict->failed()) {
    // An error may leave the kernel's state broken. If the case has a failure of its own, that is the cause.
    if (last.verdict->failure == Failure::kCrash && has_raised_) {
      std::deque<Case> earlier = history_;
      const std::optional<Verdict> alone = attempt(request, timeout.value_or(options_.timeout)).verdict;
      if (alone && alone->failed()) {
        last.verdict = alone;
      } else {
        history_ = std::move(earlier);
      }
      stop();
    }
    has_raised_ = has_raised_ || last.verdict->failure == Failure::kError;
  }
  if (last.verdict) return options_.strict ? with_refusal_as_failure(*last.verdict) : *last.verdict;
  throw std::runtime_error(
      fmt::format("a worker ended twice, with no sign that the kernel is to blame ({}); memory may have run "
                  "out. The case: {}",
                  last.ending, describe(request.subject)));
}

}  // namespace attncheck
