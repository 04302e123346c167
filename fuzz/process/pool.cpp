#include "fuzz/process/pool.hpp"

#include "fuzz/machine/memory.hpp"

namespace attncheck {
namespace {

// How far the workers may run ahead of a slow case. It keeps memory flat.
constexpr uint64_t kLookahead = 4096;
constexpr Seconds kPatience{0.05}, kPatienceOfErrands{0.005};

// The driver opens one context at a time, and takes about this long. Workers that all ask at once take turns
// at each step, so that none is ready before the last.
constexpr Seconds kOpeningGpu{0.1};

// Most of the memory is left to the kernels, whose own need is not known.
double room_for_large_cases(const Worker& worker) {
  if (!worker.is_running()) return 0;  // it has yet to tell of its device
  const GpuRoom& gpu = worker.room();
  return std::min(memory_available(), gpu.gpus > 0 ? static_cast<double>(gpu.free_bytes) : kInfinity) / 8;
}

}  // namespace

Verdict check_file(Worker& worker, const CaseFile& file, const CheckOptions& options,
                   std::optional<Seconds> timeout) {
  const GpuTurns::Turn turn = worker.take_turn();
  if (!file.after.empty()) worker.stop();
  const CheckOptions plain{
      .threads = options.threads, .script = options.script, .copy_source = options.copy_source};
  for (const Case& earlier : file.after) worker.check({earlier, plain}, timeout);
  Request request{file.subject, options};
  request.options.call = file.call;
  return worker.check(request, timeout);
}

Pool::Pool(const std::vector<WorkerOptions>& workers, const CheckOptions& checks, Jobs jobs)
    : jobs_(std::move(jobs)), workers_(static_cast<int>(workers.size())) {
  threads_.reserve(workers.size());
  std::map<int, int> earlier_on_gpu;
  for (const WorkerOptions& options : workers) {
    const Seconds pause = jobs_.on_gpu ? earlier_on_gpu[options.gpu]++ * kOpeningGpu : Seconds();
    threads_.emplace_back([this, options, checks, pause] { work(options, checks, pause); });
  }
}

Pool::~Pool() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  room_ready_.notify_all();
  closed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

std::pair<uint64_t, uint64_t> Pool::claim(Worker& worker) {
  // Not within a run, whose verdicts all later ones wait for.
  if (jobs_.errands) jobs_.errands(worker);
  std::unique_lock lock(mutex_);
  const auto has_room = [&] { return claimed_ < std::min(jobs_.count, delivered_ + kLookahead); };
  while (jobs_.errands && !closing_ && (exhausted_ || !has_room())) {
    lock.unlock();
    jobs_.errands(worker);
    lock.lock();
    room_ready_.wait_for(lock, kPatienceOfErrands);
  }
  room_ready_.wait(lock, [&] { return closing_ || has_room(); });
  if (closing_ || exhausted_) return {};
  const uint64_t first = claimed_;
  const uint64_t length = first < jobs_.singles ? 1 : jobs_.run - (first - jobs_.singles) % jobs_.run;
  claimed_ = std::min(jobs_.count, first + length);
  return {first, claimed_};
}

std::optional<Checked> Pool::check(Worker& worker, uint64_t index, const CheckOptions& checks, bool skip) {
  std::optional<NamedCase> job = jobs_.source(index);
  if (!job) return std::nullopt;
  Checked checked{std::move(*job), {}, {}, index};
  const CaseFile& file = checked.job.file;
  checked.skipped = skip || jobs_.skips(index, file.subject);
  if (checked.skipped) return checked;
  const bool large = is_large(file.subject);
  const std::shared_ptr<void> share =
      large ? large_cases_.take(memory_needed(file.subject), room_for_large_cases(worker)) : nullptr;
  // If each worker had every thread for each small case, they would mostly wait for one another.
  CheckOptions own = checks;
  if (!large) own.threads = std::max(1, checks.threads / workers_);
  checked.verdict = check_file(worker, file, own);
  if (checked.verdict.failed()) checked.earlier = worker.suspects();
  return checked;
}

void Pool::work(const WorkerOptions& options, const CheckOptions& checks, Seconds pause) {
  {
    std::unique_lock lock(mutex_);
    closed_.wait_for(lock, pause, [&] { return closing_.load(); });
  }
  try {
    Worker worker(options, [this] { return closing_.load(); });
    for (auto run = claim(worker); run.first < run.second; run = claim(worker)) {
      bool skip = false;
      for (uint64_t index = run.first; index < run.second; ++index) {
        const GpuTurns::Turn turn = worker.take_turn();
        std::optional<Checked> checked = check(worker, index, checks, skip);
        skip = skip || (jobs_.skips_rest_of_costly_run && checked && checked->verdict.failed() &&
                        !worker.is_running());
        const std::lock_guard lock(mutex_);
        exhausted_ = exhausted_ || !checked;
        done_.emplace(index, std::move(checked));
        verdict_ready_.notify_one();
      }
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
  verdict_ready_.wait_for(lock, kPatience,
                          [&] { return failure_ || all_delivered() || done_.contains(delivered_); });
  auto next = done_.extract(delivered_);
  if (next.empty()) {
    if (failure_) std::rethrow_exception(failure_);
    return std::nullopt;
  }
  if (claimed_ >= delivered_++ + kLookahead) room_ready_.notify_all();
  return std::move(next.mapped());
}

bool Pool::finished() {
  const std::lock_guard lock(mutex_);
  return all_delivered();
}

void Pool::extend() {
  const std::lock_guard lock(mutex_);
  if (jobs_.count < UINT64_MAX) ++jobs_.count;
  room_ready_.notify_one();
}

}  // namespace attncheck
