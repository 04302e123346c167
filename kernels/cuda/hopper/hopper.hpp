// cuda-hopper: attention on wgmma and TMA, and vectorised RoPE, for BF16 and FP16 on sm_90.
#pragma once

#include "kernels/common/kernel.hpp"

namespace attncheck::kernels::cuda::hopper {

inline constexpr const char* kName = "cuda-hopper";
inline constexpr const char* kInvariantName = "cuda-hopper-invariant";

// Whether a sequence's bits may depend on the size of its batch, and on the unused length of K and V.
enum class Batching { kFastest, kInvariant };

// Why the current device cannot run these kernels, or "" if it can.
std::string machine_refusal();

class Attention : public AttentionKernel {
 public:
  explicit Attention(Batching batching = Batching::kFastest) : batching_(batching) {}

  std::string refusal(const attncheck_attention& call) const override;
  size_t workspace_bytes(const attncheck_attention& call) const override;
  bool takes_positions_by_batch() const override { return true; }
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;

 private:
  Batching batching_;
};

class Rope : public RopeKernel {
 public:
  std::string refusal(const attncheck_rope& call) const override;
  void apply(const attncheck_rope& call, attncheck_context& context) const override;
};

}  // namespace attncheck::kernels::cuda::hopper
