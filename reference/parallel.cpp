#include "reference/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "reference/float_mode.hpp"

namespace attncheck {
namespace {

constexpr Index kStretchElements = Index{1} << 20;

thread_local int allowance = 1;

}  // namespace

void run_tasks(Index tasks, int threads, const std::function<void(Index, int)>& work) {
  if (threads <= 1 || tasks <= 1) {
    const DefaultFloatMode mode;
    for (Index task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  std::atomic<Index> next_task = 0;
  std::atomic<int> next_thread = 0;
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  {
    const DefaultFloatMode mode;
    const ThreadAllowance alone(1);
    const int thread = next_thread++;
    try {
      for (Index task = next_task++; task < tasks; task = next_task++) work(task, thread);
    } catch (...) {  // an exception must not leave an OpenMP region
      next_task = tasks;
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

ThreadAllowance::ThreadAllowance(int threads) : outer_(std::exchange(allowance, threads)) {}

ThreadAllowance::~ThreadAllowance() { allowance = outer_; }

void share_tasks(Index tasks, const std::function<void(Index)>& work) {
  run_tasks(tasks, allowance, [&](Index task, int /*thread*/) { work(task); });
}

void in_stretches(Index count, Index item_size, const std::function<void(Index, Index)>& work) {
  const Index length = ceil_div(kStretchElements, std::max<Index>(1, item_size));
  if (allowance == 1 || count <= length) return work(0, count);
  in_pieces(count, length, [&](Index /*piece*/, Index first, Index end) { work(first, end); });
}

}  // namespace attncheck
