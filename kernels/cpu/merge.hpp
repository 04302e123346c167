// Merges two partial results on the host, in small steps for planted faults to replace.
#pragma once

#include "kernels/common/kernel.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {

class Merge : public MergeKernel {
 public:
  void merge(const attncheck_merge& call, attncheck_context& context) const override;

 protected:
  struct Weights {
    float a, b, lse;
  };

  // -inf for an empty side.
  virtual float load_lse(const attncheck_tensor& lse, int64_t h, int64_t t) const;
  virtual Weights weights_of(const attncheck_merge& call, float lse_a, float lse_b) const;
  virtual float blend(float a, float b, Weights weights) const;
};

}  // namespace attncheck::kernels
