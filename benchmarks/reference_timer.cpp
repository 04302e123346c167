// Lets reference_speed.py time the reference on its own tensors.
#include <algorithm>
#include <chrono>
#include <cmath>

#include "reference/exact.hpp"

// q, k, v and out are dense [B, H, S, D]. `window` is the number of earlier keys that a causal query sees, or
// -1 for no mask. Returns the seconds that the reference took.
extern "C" __attribute__((visibility("default"))) double time_reference(const int64_t* shape, const float* q,
                                                                        const float* k, const float* v,
                                                                        int64_t window, int with_bounds,
                                                                        int threads, double* out) {
  using namespace attncheck;
  const auto copy_of = [&](const float* values) {
    Tensor<float> tensor({shape[0], shape[1], shape[2], shape[3]});
    std::copy_n(values, tensor.values().size(), tensor.values().begin());
    return tensor;
  };
  AttentionProblem problem;
  problem.q = copy_of(q);
  problem.k = copy_of(k);
  problem.v = copy_of(v);
  problem.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(shape[3])));
  problem.causal = window >= 0;
  if (problem.causal) problem.window_left = window;

  const auto started = std::chrono::steady_clock::now();
  const Tensor<double> exact = with_bounds != 0 ? expect_attention(problem, {}, threads).out.exact
                                                : exact_attention(problem, EmptyRows::kZero, threads).out;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  std::ranges::copy(exact.values(), out);
  return taken.count();
}
