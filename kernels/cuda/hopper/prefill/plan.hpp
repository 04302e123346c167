// The host side of prefill: the forward pass in its ragged form.
#pragma once

#include "kernels/common/arena.hpp"
#include "kernels/cuda/hopper/launch.hpp"

namespace attncheck::kernels::cuda::hopper::prefill {

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(const attncheck_attention& call, const Sequences& sequences, Arena& arena);

  void run(cudaStream_t stream);

 private:
  Launch launch_{};
  Target target_{};
};

}  // namespace attncheck::kernels::cuda::hopper::prefill
