#include "fuzz/case/draws.hpp"
#include "fuzz/case/feature.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/inputs/parts.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// Finite in FP16, and its products cannot overflow float32.
constexpr float kLargeMaskedValue = 6e4F;

void finish(Tensor<float>& tensor, DType type, View view) {
  parallel_parts(tensor.values(), [&](std::span<float> part) { round_in_place(type, part); });
  repeat_for_view(tensor, view);
}

// Keys that no query sees must not matter, whatever they hold.
void fill_masked_keys(const Case& c, AttentionProblem& p) {
  const Tensor<uint8_t> in_use = keys_in_use(p);
  const float large = round_to(c.dtype, kLargeMaskedValue);
  for (const auto& [tensor, view] : {std::pair{&p.k, c.k_view}, std::pair{&p.v, c.v_view}}) {
    if (is_broadcast(view)) continue;  // its rows are shared with keys in use
    parallel_rows(tensor->shape(), [&, keys = tensor](Index b, Index h, Index n) {
      if (in_use(b, h, 0, n) != 0) return;
      for (float& value : std::span(keys->row(b, h, n), static_cast<size_t>(keys->columns()))) {
        value = c.masked_keys == MaskedKeys::kNan ? std::numeric_limits<float>::quiet_NaN()
                                                  : std::copysign(large, value);
      }
    });
  }
}

}  // namespace

AttentionProblem build_attention(const Case& c) {
  AttentionProblem p = problem_with_features(c);
  draw_values(c, p);
  finish(p.q, c.dtype, c.q_view);
  finish(p.k, c.dtype, c.k_view);
  finish(p.v, c.dtype, c.v_view);
  finish(p.d_out, c.dtype, c.do_view);
  if (c.masked_keys != MaskedKeys::kPlain) fill_masked_keys(c, p);

  p.sampled_rows = sample_rows(c);
  if (!p.sampled_rows.empty()) {
    // dK and dV then depend on the sampled rows alone.
    for (Tensor<float>* incoming : {&p.d_out, &p.d_lse}) {
      parallel_rows(incoming->shape(), [&](Index b, Index h, Index i) {
        if (!std::ranges::binary_search(p.sampled_rows, i))
          std::fill_n(incoming->row(b, h, i), incoming->columns(), 0.0F);
      });
    }
  }
  return p;
}

}  // namespace attncheck
