// The host side of decode.
#pragma once

#include "kernels/common/arena.hpp"
#include "kernels/cuda/hopper/decode/launch.hpp"
#include "kernels/cuda/hopper/hopper.hpp"

namespace attncheck::kernels::cuda::hopper::decode {

// Up to this many queries, a sequence is bound by reading its keys, and gains by splitting them.
int most_queries(const attncheck_attention& call);

// How long the line of work may be, in tiles of this many keys.
int64_t longest_line(const attncheck_attention& call, const Sequences& sequences, int tile_keys);

// One call's launches. The constructor only lays the workspace out, so it also measures it.
class Plan {
 public:
  Plan(const attncheck_attention& call, const Sequences& sequences, Batching batching, Arena& arena);

  void run(bool overlaps_previous, cudaStream_t stream);

 private:
  void describe(const attncheck_attention& call);
  bool deal_whole_items(int64_t items, int multiprocessors);
  void take_slots(Arena& arena);

  Launch launch_{};
};

}  // namespace attncheck::kernels::cuda::hopper::decode
