// The inputs of operations that treat each token on its own. A saved case must keep these bits.
#pragma once

#include "fuzz/case/case.hpp"
#include "fuzz/case/draws.hpp"
#include "reference/merge.hpp"
#include "reference/rope_qk.hpp"

namespace attncheck {

RopeQkProblem build_rope_qk(const Case& c);
MergeProblem build_merge(const Case& c);

// A tensor of the case's type, from its family of values.
inline Tensor<float> elementwise_values(const Case& c, Index heads, const Draw& source, View view) {
  const bool fp16 = c.dtype == DType::kFp16;
  Tensor<float> x = draw_tensor<float>({c.batch, heads, c.q_len, c.head_dim}, source, [&](const Draw& draw) {
    const float normal = draw.normal();
    switch (c.values) {
      case Values::kOffset: return normal + 3;
      case Values::kTiny: return normal * (fp16 ? 0x1p-14F : 0x1p-120F);
      case Values::kHuge: return normal * (fp16 ? 0x1p14F : 0x1p124F);
      case Values::kOutliers: return normal * std::array{0.0F, 1.0F, 0x1p-8F, 0x1p8F}[draw[0].below(4)];
      default: return normal;
    }
  });
  round_in_place(c.dtype, x.values());
  repeat_for_view(x, view);
  return x;
}

}  // namespace attncheck
