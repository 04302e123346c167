#pragma once

#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

class QueryBlock;

// Flash's roundings, with each step done for a whole tile of queries and keys in vector registers. It has no
// small steps left to replace, so faults and variants build on Flash.
class VectorFlash final : public Flash {
 public:
  void forward(const Call& call, attncheck_context& context) const override;
  void backward(const Call& call, attncheck_context& context) const override;

 private:
  // Takes a pass through each KV head, each block of its queries, and each tile of keys that they see.
  template <class Pass, class... Sums>
  void walk(const Call& call, Sums&... sums) const;
  template <class Pass>
  void walk_block(QueryBlock& block, Pass& pass) const;
};

}  // namespace attncheck::kernels
