// cuda-hopper: attention on wgmma and TMA, and vectorised RoPE, for BF16 and FP16 on sm_90.
#pragma once

#include "kernels/common/kernel.hpp"

namespace attncheck::kernels::cuda::hopper {

inline constexpr const char* kName = "cuda-hopper";

// Why the current device cannot run these kernels, or "" if it can.
std::string machine_refusal();

class Attention : public AttentionKernel {
 public:
  std::string refusal(const attncheck_attention& call) const override;
  size_t workspace_bytes(const attncheck_attention& call) const override;
  bool takes_positions_by_batch() const override { return true; }
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;
};

class Rope : public RopeKernel {
 public:
  std::string refusal(const attncheck_rope& call) const override;
  void apply(const attncheck_rope& call, attncheck_context& context) const override;
};

}  // namespace attncheck::kernels::cuda::hopper
