// Runs a numbered list of cases on many workers, and hands the verdicts back in order.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "fuzz/cases/case_file.hpp"
#include "fuzz/worker/worker.hpp"

namespace attncheck {

struct Checked {
  NamedCase job;
  Verdict verdict;
  std::vector<Case> earlier;  // for a failure: its worker's earlier calls that may be to blame
};

// Runs the file's earlier calls and then its case. Earlier calls get a fresh process.
Verdict check_file(Worker& worker, const CaseFile& file, const CheckOptions& options,
                   std::optional<Seconds> timeout = {});

class Pool {
 public:
  // Job `index`, or nothing once the list has ended. It is called from several threads.
  using Source = std::function<std::optional<NamedCase>(uint64_t index)>;

  Pool(const WorkerOptions& options, int workers, const CheckOptions& checks, Source source);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  // The next verdict in order, if it comes within a moment. Rethrows what a worker's thread threw.
  std::optional<Checked> poll();
  bool finished();

 private:
  void work(const WorkerOptions& options, const CheckOptions& checks);
  std::optional<uint64_t> claim();

  Source source_;
  std::mutex mutex_;
  std::condition_variable verdict_ready_, room_ready_;
  std::map<uint64_t, Checked> done_;
  uint64_t claimed_ = 0, delivered_ = 0, end_ = UINT64_MAX;
  std::exception_ptr failure_;
  std::atomic<bool> closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace attncheck
