// RoPE on the host. Each step is a small virtual function, so that a planted fault replaces just one.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

class Rope : public RopeKernel {
 public:
  void apply(const attncheck_rope& call, attncheck_context& context) const override;

 protected:
  struct Channels {
    int64_t first, second;
  };
  struct Turn {
    float cos, sin;
  };

  virtual Channels channels_of(const attncheck_rope& call, int64_t pair) const;
  virtual Turn load_turn(const attncheck_rope& call, int64_t b, int64_t h, int64_t t, int64_t pair) const;
  // own * cos + partner * sin, before the last rounding.
  virtual float combine(const attncheck_rope& call, float own, float partner, Turn turn) const;
  virtual void rotate_row(const attncheck_rope& call, int64_t b, int64_t h, int64_t t) const;
};

}  // namespace attncheck::kernels
