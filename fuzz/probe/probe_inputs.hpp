// The inputs on which a kernel is probed for its roundings.
#pragma once

#include "fuzz/probe/readback.hpp"

namespace attncheck {

// Scores are built from products this large, so that one rounding of them shows far beyond all other errors.
constexpr double kProbeLevel = 128;
constexpr Index kProbeTrials = 4;

// Those that exact inputs do not avoid: of the scores, and of V's scale.
constexpr std::array kRoundingsOfScores{&Precision::q_scaled,  &Precision::k_scaled, &Precision::scores,
                                        &Precision::products,  &Precision::max,      &Precision::int8_qk,
                                        &Precision::k_centred, &Precision::q_fp8,    &Precision::tf32};

template <class Value>
void fill_by_row(Tensor<float>& tensor, const Value& value) {
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    for (Index c = 0; c < tensor.columns(); ++c) tensor(b, h, i, c) = static_cast<float>(value(h, i, c));
  });
}

// By query i of the first head.
inline std::vector<Index> keys_seen(const Tensor<uint8_t>& visible, Index i) {
  std::vector<Index> keys;
  for (Index n = 0; n < visible.columns(); ++n) {
    if (visible(0, 0, i, n) != 0) keys.push_back(n);
  }
  return keys;
}

// Inputs of our own, in the shapes of a failure. All batch rows are alike, since they may share pages.
class ProbeInputs {
 public:
  ProbeInputs(Runner& runner, const AttentionEvidence& piece)
      : p(with_equal_scores(piece.problem)),
        runner_(runner),
        placement_(piece.subject),
        conventions_(piece.conventions) {
    placement_.unused_keys = MaskedKeys::kPlain;
    for (View Case::*view : {&Case::q_view, &Case::k_view, &Case::v_view, &Case::do_view})
      placement_.*view = is_broadcast(placement_.*view) ? View::kDense : placement_.*view;
    p.softcap.reset();
    p.sampled_rows.clear();
    p.scale = std::abs(p.scale) >= 0x1p-7F && std::abs(p.scale) <= 8 ? p.scale : 0.3F;
    for (Tensor<float>* scales : {&p.q_scale, &p.k_scale, &p.v_scale})
      std::ranges::fill(scales->values(), 1.0F);
    std::ranges::fill(p.d_lse.values(), 0.0F);
    fill_by_row(p.d_out, [](Index, Index, Index c) { return c == 0 ? 1 : 0; });
  }

  bool v_is_in_k() const { return placement_.v_in_k; }

  // Rounds the tensors to what the kernel can be given, and calls it.
  Results call() {
    round_in_place(p.q_dtype.value_or(p.dtype), p.q.values());
    round_in_place(p.kv_dtype.value_or(p.dtype), p.k.values());
    for_each_row(p.v.shape(), [&](Index b, Index h, Index n) {
      const float scale = p.v_scale.empty() ? 1 : p.v_scale(b, h, n % p.v_scale.rows(), 0);
      for (Index c = 0; c < p.v.columns(); ++c) {
        float& value = p.v(b, h, n, c);
        value = round_to(p.kv_dtype.value_or(p.dtype), value) * scale;
        if (v_is_in_k()) value = p.k(b, h, n, c) = c + 2 < p.k.columns() ? value : p.k(b, h, n, c);
      }
    });
    return runner_.attention(placement_, p).results;
  }

  PerOutput<Expected> expected_under(const Precision& precision) const {
    Conventions conventions = conventions_;
    conventions.model.precision = precision;
    return expect(p, conventions);
  }

  double error_under(const Precision& precision, const Results& results) const {
    return error_over_bound({placement_, p, conventions_, expected_under(precision), results});
  }

  AttentionProblem p;

 private:
  Runner& runner_;
  Case placement_;
  Conventions conventions_;
};

}  // namespace attncheck
