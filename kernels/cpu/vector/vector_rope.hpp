#pragma once

#include "kernels/cpu/rope.hpp"

namespace attncheck::kernels {

// Rope's roundings, a row at a time.
class VectorRope final : public Rope {
 public:
  void apply(const attncheck_rope& call, attncheck_context& context) const override;
};

}  // namespace attncheck::kernels
