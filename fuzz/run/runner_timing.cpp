// What bench and tune ask of a runner.
#include <chrono>
#include <cmath>

#include "fuzz/run/errors.hpp"
#include "fuzz/run/runner.hpp"

namespace attncheck {
namespace {

// Emptying a GPU's cache takes at least this long.
constexpr double kFlushSeconds = 2e-4;
constexpr int kMostFlushes = 16;

size_t bytes_of(const attncheck_tensor& output) {
  Index elements = output.rank > 0 ? 1 : 0;
  for (int axis = 0; axis < output.rank; ++axis) elements *= output.shape[axis];
  return static_cast<size_t>(elements) * (output.dtype == ATTNCHECK_FP32 ? 4 : 2);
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

void Runner::run_own_call() {
  Stage& stage = call_->stage;
  prepare_attention();
  stage.upload();
  const attncheck_attention& call = call_->attention;
  run_pass("forward", [&] { return plugin_.attention.forward(&call, &call_->context); });
  require_intact("forward", stage.damage());
  if (call.d_out.rank == 0) return;
  run_pass("backward", [&] { return plugin_.attention.backward(&call, &call_->context); });
  require_intact("backward", stage.damage());
}

double Runner::time_pass(const char* pass, std::vector<const attncheck_tensor*> outputs,
                         const std::function<attncheck_status()>& code) {
  if (!declaration().zeroed_outputs) outputs.clear();
  if (std::ranges::any_of(outputs, has_gaps))
    throw CutShort(unsupported("outputs that must start at zero are timed only as dense views"));
  // The host queues the kernel while the GPU empties its cache. A slow host, such as Python, gets more
  // flushes to do so, or the GPU's wait for it would be timed.
  double& host_seconds = host_seconds_[pass == std::string_view("forward") ? 0 : 1];
  const double flushes =
      declaration().on_gpu ? std::min<double>(host_seconds / kFlushSeconds, kMostFlushes) : 0;
  const auto timed = [&] {
    for (int flush = 0; flush <= static_cast<int>(flushes); ++flush) device().start_stopwatch();
    const auto started = std::chrono::steady_clock::now();
    for (const attncheck_tensor* output : outputs) {
      if (output->rank > 0) device().fill(static_cast<std::byte*>(output->data), 0, bytes_of(*output));
    }
    const attncheck_status status = code();
    device().stop_stopwatch();
    host_seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    return status;
  };
  call_->stage.dirty_workspace();
  enter(pass, timed, [] {});
  return device().stopwatch_seconds();
}

std::vector<double> Runner::time_last_call(Index config) {
  if (!call_ || call_->attention.ranks > 1)
    throw CutShort(unsupported("a call for each rank cannot be timed"));
  if (plugin_.hooks.before_timing) plugin_.hooks.before_timing();
  attncheck_context& context = call_->context;
  if (attncheck_rope& call = call_->rope; call.size > 0) {
    call.config = static_cast<int32_t>(config);
    return {time_pass("forward", {&call.out}, [&] { return plugin_.rope.rope(&call, &context); })};
  }

  attncheck_attention& call = call_->attention;
  const attncheck_attention_declaration& kernel = plugin_.attention;
  call.config = static_cast<int32_t>(config);
  prepare_attention();
  std::vector seconds{
      time_pass("forward", {&call.out, &call.lse}, [&] { return kernel.forward(&call, &context); })};
  if (call.d_out.rank > 0) {
    seconds.push_back(time_pass("backward", {&call.dq, &call.dk, &call.dv},
                                [&] { return kernel.backward(&call, &context); }));
  }
  return seconds;
}

}  // namespace attncheck
