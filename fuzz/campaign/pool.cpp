#include "fuzz/campaign/pool.hpp"

namespace attncheck {
namespace {

// How far the workers may run ahead of a slow case or of shrinking. It keeps memory flat.
constexpr uint64_t kLookahead = 4096;
constexpr std::chrono::milliseconds kMoment{50};

}  // namespace

Verdict check_file(Worker& worker, const CaseFile& file, const CheckOptions& options,
                   std::optional<Seconds> timeout) {
  if (!file.after.empty()) worker.stop();
  for (const Case& earlier : file.after) worker.check({earlier, {.threads = options.threads}}, timeout);
  return worker.check({file.subject, options}, timeout);
}

Pool::Pool(const WorkerOptions& options, int workers, const CheckOptions& checks, Source source)
    : source_(std::move(source)) {
  threads_.reserve(static_cast<size_t>(workers));
  for (int n = 0; n < workers; ++n) threads_.emplace_back([this, options, checks] { work(options, checks); });
}

Pool::~Pool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  room_ready_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::optional<uint64_t> Pool::claim() {
  std::unique_lock lock(mutex_);
  room_ready_.wait(lock, [&] { return closing_ || claimed_ < delivered_ + kLookahead; });
  if (closing_ || claimed_ >= end_) return std::nullopt;
  return claimed_++;
}

void Pool::work(const WorkerOptions& options, const CheckOptions& checks) {
  try {
    Worker worker(options, [this] { return closing_.load(); });
    while (const std::optional<uint64_t> index = claim()) {
      std::optional<NamedCase> job = source_(*index);
      Checked checked;
      if (job) {
        checked.verdict = check_file(worker, job->file, checks);
        if (checked.verdict.failed()) checked.earlier = worker.suspects();
        checked.job = std::move(*job);
      }
      const std::lock_guard lock(mutex_);
      if (job) {
        done_.emplace(*index, std::move(checked));
      } else {
        end_ = std::min(end_, *index);
      }
      verdict_ready_.notify_one();
    }
  } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): the pool is closing, and wants no more
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    verdict_ready_.notify_one();
  }
}

std::optional<Checked> Pool::poll() {
  std::unique_lock lock(mutex_);
  verdict_ready_.wait_for(lock, kMoment,
                          [&] { return failure_ || delivered_ >= end_ || done_.contains(delivered_); });
  if (delivered_ >= end_) return std::nullopt;
  auto next = done_.extract(delivered_);
  if (next.empty()) {
    if (failure_) std::rethrow_exception(failure_);
    return std::nullopt;
  }
  ++delivered_;
  room_ready_.notify_all();
  return std::move(next.mapped());
}

bool Pool::finished() {
  const std::lock_guard lock(mutex_);
  return delivered_ >= end_;
}

}  // namespace attncheck
