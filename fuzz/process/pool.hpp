// Runs a numbered list of cases on many workers, and hands the verdicts back in order.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "fuzz/case/case_file.hpp"
#include "fuzz/process/memory_shares.hpp"
#include "fuzz/process/worker.hpp"

namespace attncheck {

struct Checked {
  NamedCase job;
  Verdict verdict;
  std::vector<Case> earlier;  // for a failure: its worker's earlier calls that may be to blame
  uint64_t index = 0;
  bool skipped = false;
};

// Runs the file's earlier calls and then its case. Earlier calls get a fresh process.
Verdict check_file(Worker& worker, const CaseFile& file, const CheckOptions& options,
                   std::optional<Seconds> timeout = {});

// The work of a pool. Its functions are called from several threads.
struct Jobs {
  // Job `index`. Once it has returned nothing, no further job is started.
  std::function<std::optional<NamedCase>(uint64_t index)> source;
  uint64_t count = UINT64_MAX;
  // After the first `singles`, the jobs go to a worker in runs of this length.
  uint64_t singles = 0, run = 1;
  std::function<bool(uint64_t index, const Case&)> skips = [](auto&&...) { return false; };
  bool skips_rest_of_costly_run = false;  // once it has cost a worker
  // More urgent work, which a worker is offered before each run and while it has none.
  std::function<void(Worker&)> errands{};
  bool on_gpu = false;
};

class Pool {
 public:
  // One worker for each of `workers`.
  Pool(const std::vector<WorkerOptions>& workers, const CheckOptions& checks, Jobs jobs);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // The next verdict in order, if it comes within a moment. Rethrows what a worker's thread threw.
  std::optional<Checked> poll();
  bool finished();
  // One job more.
  void extend();

 private:
  void work(const WorkerOptions& options, const CheckOptions& checks, Seconds pause);
  std::pair<uint64_t, uint64_t> claim(Worker& worker);  // first and end; equal once there is no more work
  std::optional<Checked> check(Worker& worker, uint64_t index, const CheckOptions& checks, bool skip);
  bool all_delivered() const { return delivered_ == claimed_ && (exhausted_ || claimed_ >= jobs_.count); }

  Jobs jobs_;
  int workers_;
  MemoryShares large_cases_;
  std::mutex mutex_;
  std::condition_variable verdict_ready_, room_ready_, closed_;
  std::map<uint64_t, std::optional<Checked>> done_;  // empty where the source had nothing
  uint64_t claimed_ = 0, delivered_ = 0;
  bool exhausted_ = false;
  std::exception_ptr failure_;
  std::atomic<bool> closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace attncheck
