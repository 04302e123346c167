// The forward pass as a server calls it: ragged, packed, paged or quantised, with sinks, or of few queries.
// Each sequence goes to decode or to prefill by its own number of queries.
#pragma once

#include <optional>

#include "kernels/cuda/hopper/decode/plan.hpp"
#include "kernels/cuda/hopper/layouts.hpp"
#include "kernels/cuda/hopper/prefill/plan.hpp"

namespace attncheck::kernels::cuda::hopper::serving {

// Whether the call has something that the other passes lack.
bool is_needed(const attncheck_attention& call);

// Why these kernels cannot take the forward pass, or "" if they can.
std::string refusal(const attncheck_attention& call);

// Whether the forward pass of a call that the Hopper kernels accept comes here.
bool takes(const attncheck_attention& call, Batching batching);

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(attncheck_attention call, Batching batching, Arena& arena);

  const char* path() const { return prefill_ ? "cuda-hopper-prefill" : "cuda-hopper-decode"; }
  void run(cudaStream_t stream);

 private:
  Repacking repacking_;
  std::optional<prefill::Plan> prefill_;
  std::optional<decode::Plan> decode_;
};

}  // namespace attncheck::kernels::cuda::hopper::serving
