// cuda-rope-qk and cuda-merge, for any GPU from sm_80 on.
#pragma once

#include "kernels/common/elementwise_listings.hpp"
#include "kernels/cuda/common/runtime.hpp"

namespace attncheck::kernels::cuda::portable {

class RopeQk : public RopeQkKernel {
 public:
  void forward(const attncheck_rope_qk& call, attncheck_context& context) const override;
  void backward(const attncheck_rope_qk& call, attncheck_context& context) const override;
};

class Merge : public MergeKernel {
 public:
  void merge(const attncheck_merge& call, attncheck_context& context) const override;
};

inline void add_elementwise_kernels(Catalogue& catalogue) {
  for (Listing listing : {rope_qk_listing<RopeQk>("cuda-rope-qk", "RoPE of Q and K, in every form"),
                          merge_listing<Merge>("cuda-merge", "merges two partial results")}) {
    listing.device = ATTNCHECK_DEVICE_CUDA;
    listing.require_machine = require_sm80;
    catalogue.add(listing);
  }
}

}  // namespace attncheck::kernels::cuda::portable
