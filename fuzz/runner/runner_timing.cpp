// What bench and tune ask of a runner.
#include <chrono>
#include <cmath>

#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/runner.hpp"

namespace attncheck {
namespace {

// Emptying a GPU's cache takes at least this long.
constexpr double kFlushSeconds = 2e-4;
constexpr int kMostFlushes = 16;

size_t bytes_of(const attncheck_tensor& output) {
  Index elements = 1;
  for (int axis = 0; axis < output.rank; ++axis) elements *= output.shape[axis];
  return static_cast<size_t>(elements * kFormats[std::countr_zero(output.dtype)].bytes);
}

bool has_gaps(const attncheck_tensor* output) {
  Index elements = 1;
  Index last = 0;
  for (int axis = 0; axis < output->rank; ++axis) {
    elements *= output->shape[axis];
    last += (output->shape[axis] - 1) * output->stride[axis];
  }
  return last >= elements;
}

}  // namespace

double Runner::time_pass(Pass pass) {
  std::vector<const attncheck_tensor*> outputs;
  if (declaration().zeroed_outputs) outputs = call_->outputs_of(pass);
  if (std::ranges::any_of(outputs, has_gaps))
    throw CutShort(unsupported("outputs that must start at zero are timed only as dense views"));
  // The host queues the kernel while the GPU empties its cache. A slow host, such as Python, gets more
  // flushes to do so, or the GPU's wait for it would be timed.
  double& host_seconds = host_seconds_[static_cast<size_t>(pass)];
  const double flushes =
      declaration().on_gpu ? std::min<double>(host_seconds / kFlushSeconds, kMostFlushes) : 0;
  const auto timed = [&] {
    for (int flush = 0; flush <= static_cast<int>(flushes); ++flush) device().start_stopwatch();
    const auto started = std::chrono::steady_clock::now();
    for (const attncheck_tensor* output : outputs) {
      if (output->rank > 0) device().fill(static_cast<std::byte*>(output->data), 0, bytes_of(*output));
    }
    const attncheck_status status = call_->passes[static_cast<size_t>(pass)]();
    device().stop_stopwatch();
    host_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    return status;
  };
  call_->stage.dirty_workspace();
  enter(name_of(pass), timed, [] {});
  return device().stopwatch_seconds();
}

std::vector<double> Runner::time_last_call(Index config) {
  if (!call_ || call_->is_one_rank) throw CutShort(unsupported("a call for each rank cannot be timed"));
  if (plugin_.hooks.before_timing) plugin_.hooks.before_timing();
  *call_->config = static_cast<int32_t>(config);
  prepare();
  std::vector seconds{time_pass(Pass::kForward)};
  if (call_->passes.size() > 1) seconds.push_back(time_pass(Pass::kBackward));
  return seconds;
}

}  // namespace attncheck
