// What a serving call needs around a kernel's own passes: a mesh gets dense copies of the sequences, and new
// keys are written to the cache. Lengths and tables are read on the device alone.
#pragma once

#include <memory>
#include <utility>

#include "kernels/common/kernel.hpp"

namespace attncheck::kernels::cuda::portable {

class Serving : public AttentionKernel {
 public:
  // `inner` must take any serving call on one device, and on a mesh those that are dense.
  Serving(std::shared_ptr<const AttentionKernel> inner, bool appends)
      : inner_(std::move(inner)), appends_(appends) {}

  std::string refusal(const attncheck_attention& call) const override;
  size_t workspace_bytes(const attncheck_attention& call) const override;
  void forward(const attncheck_attention& call, attncheck_context& context) const override;
  void backward(const attncheck_attention& call, attncheck_context& context) const override;

 private:
  std::shared_ptr<const AttentionKernel> inner_;
  bool appends_;
};

}  // namespace attncheck::kernels::cuda::portable
