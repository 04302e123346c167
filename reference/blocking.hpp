// How the reference cuts a problem into blocks of query rows, and the memory that it then works in.
#pragma once

#include "reference/tensor.hpp"

namespace attncheck {

struct Blocking {
  Index kv_heads;  // of the whole batch
  Index group;
  Index queries;  // those that are judged
  Index keys;
  Index channels;      // of K and V together
  bool joins_heads;    // see can_join_heads
  bool may_be_sparse;  // a block may see only a few of the keys
  bool gradients, softcap;

  // Whether the threads work on one block together. Otherwise each has blocks of its own.
  bool shares_blocks() const;
  // Of each head in a block.
  Index block_queries() const;
  // Into how many tasks the blocks of one KV head are dealt.
  Index parts(int threads) const;
  // Beside the problem and what is returned.
  double working_bytes(int threads) const;
};

}  // namespace attncheck
