// cuda-portable: every feature, type, head dim and stride, in float32 arithmetic on any GPU from sm_80 on.
#pragma once

#include "kernels/common/kernel.hpp"

namespace attncheck::kernels::cuda::portable {

inline constexpr const char* kName = "cuda-portable";

class Attention : public AttentionKernel {
 public:
  size_t workspace_bytes(const attncheck_attention& call) const override;
  bool takes_positions_by_batch() const override { return true; }
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;
};

class Rope : public RopeKernel {
 public:
  void apply(const attncheck_rope& call, attncheck_context& context) const override;
};

}  // namespace attncheck::kernels::cuda::portable
