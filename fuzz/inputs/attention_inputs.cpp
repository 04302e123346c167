#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/inputs/parts.hpp"
#include "reference/masks.hpp"
#include "reference/pages.hpp"

namespace attncheck {
namespace {

void finish(Tensor<float>& tensor, DType type, View view) {
  parallel_parts(tensor.values(), [&](std::span<float> part) { round_in_place(type, part); });
  repeat_for_view(tensor, view);
}

// Keys that no query sees must not matter, whatever they hold.
void fill_masked_keys(const Case& c, AttentionProblem& p) {
  const Tensor<uint8_t> in_use = keys_in_use(p);
  for (const auto& [tensor, view] : {std::pair{&p.k, c.k_view}, std::pair{&p.v, c.v_view}}) {
    const Tensor<float>& scales = tensor == &p.k ? p.k_scale : p.v_scale;
    if (is_broadcast(view)) continue;  // its rows are shared with keys in use
    parallel_rows(tensor->shape(), [&, keys = tensor](Index b, Index h, Index n) {
      if (in_use(b, h, 0, n) != 0) return;
      const float scale = scales.empty() ? 1 : scales(b, h, scales.rows() > 1 ? n : 0, 0);
      const float large = large_code(c, scale) * scale;
      for (float& value : std::span(keys->row(b, h, n), static_cast<size_t>(keys->columns()))) {
        value = c.masked_keys == MaskedKeys::kNan ? std::numeric_limits<float>::quiet_NaN()
                                                  : std::copysign(large, value);
      }
    });
  }
}

Tensor<float> only_rows(const Tensor<float>& all, const std::vector<Index>& rows) {
  Tensor<float> kept = mostly_zeros(all.shape());
  parallel_rows({all.batch(), all.heads(), std::ssize(rows), all.columns()}, [&](Index b, Index h, Index r) {
    std::copy_n(all.row(b, h, rows[r]), all.columns(), kept.row(b, h, rows[r]));
  });
  return kept;
}

}  // namespace

float large_code(const Case& c, float scale) {
  // Finite in FP16, and its products cannot overflow float32.
  constexpr float kLarge = 6e4F, kLargeBeforeRounding = 5e4F;
  return c.kv_dtype ? round_to(*c.kv_dtype, kLargeBeforeRounding / scale) : round_to(c.dtype, kLarge);
}

AttentionProblem build_attention(const Case& c) {
  AttentionProblem p = problem_with_features(c);
  draw_values(c, p);
  finish(p.q, c.dtype, c.q_view);
  finish(p.k, c.dtype, c.k_view);
  finish(p.v, c.dtype, c.v_view);
  finish(p.d_out, c.dtype, c.do_view);
  for (const Feature* feature : features()) {
    if (feature->is_used(c)) feature->adjust_values(c, p);
  }
  if (c.masked_keys != MaskedKeys::kPlain) fill_masked_keys(c, p);

  p.sampled_rows = sample_rows(c);
  if (!p.sampled_rows.empty()) {
    // dK and dV then depend on the sampled rows alone.
    for (Tensor<float>* incoming : {&p.d_out, &p.d_lse}) {
      if (!incoming->empty()) *incoming = only_rows(*incoming, p.sampled_rows);
    }
  }
  return p;
}

}  // namespace attncheck
