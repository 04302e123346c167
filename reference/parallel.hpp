// Loops over several threads. No result may depend on how many there are.
#pragma once

#include <functional>

#include "reference/tensor.hpp"

namespace attncheck {

// Calls work(task, thread) for each task, in the default floating-point mode, and rethrows what one threw.
// `thread` is below `threads`.
void run_tasks(Index tasks, int threads, const std::function<void(Index task, int thread)>& work);

// While it lives, the loops below use this many threads when this thread starts them. Otherwise they use one.
class ThreadAllowance {
 public:
  explicit ThreadAllowance(int threads);
  ~ThreadAllowance();
  ThreadAllowance(const ThreadAllowance&) = delete;
  ThreadAllowance& operator=(const ThreadAllowance&) = delete;

 private:
  int outer_;
};

void share_tasks(Index tasks, const std::function<void(Index task)>& work);

// Cuts `count` items into pieces of `length`, however many threads there are, and calls
// work(piece, first, end) for each. So sums that are kept for each piece have a fixed order.
template <class Work>
void in_pieces(Index count, Index length, const Work& work) {
  if (count <= length) return work(Index{0}, Index{0}, count);
  share_tasks(ceil_div(count, length),
              [&](Index piece) { work(piece, piece * length, std::min(count, (piece + 1) * length)); });
}

// Cuts `count` items of `item_size` elements into stretches worth a thread's while, and calls
// work(first, end) for each.
void in_stretches(Index count, Index item_size, const std::function<void(Index first, Index end)>& work);

// Calls visit(b, h, i) for the rows from `first` up to `end`, counted in memory order.
template <class Visit>
void for_rows(const Shape& shape, Index first, Index end, const Visit& visit) {
  if (first == end) return;
  Index i = first % shape[2];
  Index h = first / shape[2] % shape[1];
  Index b = first / shape[2] / shape[1];
  for (Index row = first; row < end; ++row) {
    visit(b, h, i);
    if (++i < shape[2]) continue;
    i = 0;
    if (++h < shape[1]) continue;
    h = 0;
    ++b;
  }
}

// for_each_row in any order.
template <class Visit>
void parallel_rows(const Shape& shape, const Visit& visit) {
  in_stretches(shape[0] * shape[1] * shape[2], shape[3],
               [&](Index first, Index end) { for_rows(shape, first, end, visit); });
}

// Calls work(part) on parts that make up `values`.
template <class T, class Work>
void parallel_parts(std::span<T> values, const Work& work) {
  in_stretches(std::ssize(values), 1, [&](Index first, Index end) {
    work(values.subspan(static_cast<size_t>(first), static_cast<size_t>(end - first)));
  });
}

}  // namespace attncheck
