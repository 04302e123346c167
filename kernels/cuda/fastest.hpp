// cuda: the Hopper kernels wherever they take the call, and otherwise the portable ones.
#pragma once

#include "kernels/cuda/hopper/hopper.hpp"
#include "kernels/cuda/portable/portable.hpp"

namespace attncheck::kernels::cuda {

class FastestAttention : public AttentionKernel {
 public:
  size_t workspace_bytes(const attncheck_attention& call) const override {
    return pick(call).workspace_bytes(call);
  }

  bool takes_positions_by_batch() const override { return true; }

  void forward(const attncheck_attention& call, attncheck_context& context) const override {
    pick(call).forward(call, context);
  }

  void backward(const attncheck_attention& call, attncheck_context& context) const override {
    pick(call).backward(call, context);
  }

 private:
  const AttentionKernel& pick(const attncheck_attention& call) const {
    if (hopper_.refusal(call).empty()) return hopper_;
    return portable_;
  }

  hopper::Attention hopper_;
  portable::Attention portable_;
};

class FastestRope : public RopeKernel {
 public:
  void apply(const attncheck_rope& call, attncheck_context& context) const override {
    if (hopper_.refusal(call).empty()) return hopper_.apply(call, context);
    portable_.apply(call, context);
  }

 private:
  hopper::Rope hopper_;
  portable::Rope portable_;
};

}  // namespace attncheck::kernels::cuda
