#include "reference/case.hpp"

namespace attncheck {
namespace {

// In floating point, so that the product cannot overflow.
bool too_large(const Shape& shape) {
  double count = 1;
  for (const Index size : shape) count *= static_cast<double>(size);
  return count > static_cast<double>(kMaxTensorElements);
}

bool has_too_large_tensor(const Case& c) {
  const Index widest = std::max(c.head_dim, c.v_head_dim);
  return too_large({c.batch, c.heads, c.q_len, widest}) ||
         too_large({c.batch, c.kv_heads, c.kv_len, widest}) ||
         (c.mask != Mask::kNone && too_large(pair_shape(c, c.mask_axes))) ||
         (c.bias != Bias::kNone && too_large(pair_shape(c, c.bias_axes)));
}

bool suits_rope(Values values) {
  return values == Values::kNormal || values == Values::kOffset || values == Values::kOutliers ||
         values == Values::kTiny || values == Values::kHuge;
}

}  // namespace

Shape pair_shape(const Case& c, Axes axes) {
  const bool batch = axes == Axes::kBatch || axes == Axes::kBoth;
  const bool heads = axes == Axes::kHeads || axes == Axes::kBoth;
  return {batch ? c.batch : 1, heads ? c.heads : 1, c.q_len, c.kv_len};
}

const char* contradiction(const Case& c) {
  if (c.heads % c.kv_heads != 0) return "heads must be a multiple of kv_heads";
  if (c.prefix > 0 && !c.causal) return "prefix needs causal to be true";
  if (c.softcap && !(static_cast<float>(*c.softcap) > 0))
    return "softcap must be above 0; leave it out for none";
  if ((c.align & (c.align - 1)) != 0) return "align must be a power of two";
  if (is_broadcast(c.out_view)) return "out_view cannot be a broadcast: its elements would overlap";
  if (c.op == Op::kRope && c.head_dim % 2 != 0) return "RoPE needs an even head_dim";
  if (c.op == Op::kRope && !suits_rope(c.values))
    return "RoPE's values are normal, offset, outliers, tiny or huge";
  if (has_too_large_tensor(c)) return "a tensor would have more than 2^31 elements";
  return nullptr;
}

}  // namespace attncheck
