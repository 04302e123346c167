// The host side of decode: the forward pass of a few query tokens, with no feature of the general form.
#pragma once

#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/hopper.hpp"
#include "kernels/cuda/hopper/layouts.hpp"

namespace attncheck::kernels::cuda::hopper::decode {

inline constexpr const char* kPath = "cuda-hopper-decode";
constexpr int kMaxTokens = 8;

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(const attncheck_attention& call, Batching batching, Arena& arena);

  void run(cudaStream_t stream);

 private:
  void pack_heads();
  void split_keys(Batching batching);
  // For `items` tiles of rows, each with `tiles` tiles of keys.
  int64_t fastest_splits(int64_t items, int64_t tiles) const;

  const int multiprocessors_;
  Launch launch_{};
  Repacking repacking_;
};

}  // namespace attncheck::kernels::cuda::hopper::decode
