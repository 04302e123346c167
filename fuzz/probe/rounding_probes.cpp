#include "fuzz/probe/rounding_probes.hpp"

#include "fuzz/case/draws.hpp"
#include "fuzz/case/precisions.hpp"
#include "fuzz/probe/probe_inputs.hpp"
#include "reference/exact.hpp"

namespace attncheck {
namespace {

// Two numbers of a query or a key. Its other channels are 0.
using Channels = std::array<double, 2>;

double power_of_two_near(double value) { return std::exp2(std::round(std::log2(value))); }

class StepProbes {
 public:
  StepProbes(Runner& runner, const AttentionEvidence& piece) : piece_(piece), inputs_(runner, piece) {
    for (const auto flag : kRoundingsOfScores) of_sums_.*flag = false;
    const double product = kProbeLevel / std::abs(inputs_.p.scale);
    q_size_ = power_of_two_near(std::sqrt(product));
    k_size_ = power_of_two_near(product / q_size_);
  }

  Precision shown() {
    Precision found = of_sums_;
    found.tf32 = values_lose_bits() || gradients_lose_bits();
    found.out_partials = sums_are_rounded();
    found.fp16_pv =
        piece_.problem.dtype != DType::kFp16 && !piece_.problem.kv_dtype && small_values_are_lost();
    found.lse = has_narrow_lse(piece_);
    found.dp = dp_may_be_rounded();
    found.row_sum = small_weight_is_lost(0.9 * unit_roundoff(piece_.problem.dtype), false);
    const std::optional<DType> codes = piece_.problem.kv_dtype;
    found.p_fp8 = codes && weights_are_coarse();
    found.fp8_row_sum = found.p_fp8 && coarse_weights_add_up_to_1();
    found.p_fp8_unscaled = codes && small_weight_is_lost(underflow_error(*codes) / 2, true);
    if (inputs_.p.k.rows() < 2 || inputs_.p.k.columns() < 2) return found;

    // Two products nearly cancel, so an error of either shows, and no error of their sum does.
    const auto close_pair = [](const Draw& draw) {
      const double first = 1 + draw[0].uniform() / 2;
      return Channels{first, first + (1 + draw[1].uniform()) / kProbeLevel};
    };
    const auto opposite = [](double size) { return Channels{size, -size}; };
    const auto any_size = [](const Draw& draw) { return 1 + draw.uniform(); };
    const auto ones = [&](const Draw&) { return opposite(1); };
    found.q_scaled = found.q_fp8 = shows(close_pair, ones, {});
    if (codes) {
      // Codes are too coarse for such a pair. A Q that is rounded to them has exact products.
      found.k_scaled = scaling_breaks_a_tie();
      found.q_scaled = found.q_scaled && found.k_scaled;
      found.products =
          !piece_.problem.q_dtype && (!found.q_fp8 || found.q_scaled) && products_with_codes_are_rounded();
    } else {
      found.k_scaled = found.k_centred = shows(ones, close_pair, {});
      found.products = shows([&](const Draw& draw) { return opposite(any_size(draw)); }, close_pair, {});
    }
    found.tf32 = found.tf32 || found.q_scaled || found.k_scaled;

    // Exact products, whose sums are large and differ by little: within a part of the keys, or between parts.
    const auto large_and_small = [&](const Draw& draw) { return Channels{1, any_size(draw) / kProbeLevel}; };
    const auto both = [](const Draw&) { return Channels{1, 1}; };
    found.scores = shows(large_and_small, both, {1, 0});
    if (piece_.results.lse.empty() && piece_.problem.has_gradients()) found.lse = last_probe_needs_lse();
    // No probe tells float32 scores from rounded ones.
    const bool holds_scores = found.scores || piece_.conventions.model.precision.scores;
    found.max = (!found.scores && shows(large_and_small, both, {1, 0}, Halves::kInOrder)) ||
                shows(both, both, {}, Halves::kThinning) || (holds_scores && maximum_has_a_gradient());

    // INT8 has no step as small as the second channel.
    found.int8_qk = shows(
        [](const Draw&) {
          return Channels{2, 1.0 / 256};
        },
        [](const Draw&) {
          return Channels{0, 2};
        },
        {});
    return found;
  }

 private:
  // Which keys are `own`: every second, or the earlier ones. Or those and every third of the later ones,
  // whose parts then have the same maximum and another LSE.
  enum class Halves : uint8_t { kInTurn, kInOrder, kThinning };

  // Some keys are `own`, and the others `other`. O holds the weight of each half of the keys.
  template <class Query, class Key>
  bool shows(const Query& query, const Key& own, Channels other, Halves halves = Halves::kInTurn) {
    AttentionProblem& p = inputs_.p;
    const auto half_of = [&](Index n) {
      return halves == Halves::kInTurn ? n % 2 : 2 * n / std::max<Index>(2, p.kv_len(0)) % 2;
    };
    const auto is_own = [&](Index n) {
      return half_of(n) == 0 || (halves == Halves::kThinning && n % 3 == 0);
    };
    const Index first = p.k.columns() - 2;
    for (Index trial = 0; trial < kProbeTrials; ++trial) {
      const Draw draw(trial, Stream::kFamily);
      fill_by_row(p.q, [&](Index h, Index i, Index c) {
        return c < first ? 0 : q_size_ * query(draw[h][i])[c - first];
      });
      fill_by_row(p.k, [&](Index h, Index n, Index c) {
        return c < first ? 0 : k_size_ * (is_own(n) ? own(draw[h][-1]) : other)[c - first];
      });
      fill_by_row(p.v, [&](Index, Index n, Index c) { return half_of(n) == c % 2 ? 1 : 0; });
      last_results_ = inputs_.call();
      if (inputs_.error_under(of_sums_, last_results_) > 1) return true;
    }
    return false;
  }

  // Whether O differs between two calls with equal scores. In each, every second key is `key`, and the others
  // are 0. The bound of FP8 weights would be too wide to tell.
  struct Operands {
    Channels query, key;
  };
  bool weighs_differently(const Operands& one, const Operands& other) {
    AttentionProblem& p = inputs_.p;
    const Index first = p.k.columns() - 2;
    const auto out_for = [&](const Operands& given) {
      fill_by_row(p.q, [&](Index, Index, Index c) { return c < first ? 0 : given.query[c - first]; });
      fill_by_row(
          p.k, [&](Index, Index n, Index c) { return c < first || n % 2 != 0 ? 0 : given.key[c - first]; });
      fill_by_row(p.v, [](Index, Index n, Index c) { return n % 2 == c % 2 ? 1 : 0; });
      return inputs_.call().out;
    };
    const Tensor<float> a = out_for(one), b = out_for(other);
    const double room = 4 * std::max(unit_roundoff(p.dtype), 0x1p-13);
    return !std::ranges::equal(a.values(), b.values(),
                               [=](float x, float y) { return !(std::abs(x - y) > room); });
  }

  // Every type of codes holds 16 times these. A query has them in the other order, times this size.
  static constexpr std::array<Channels, 3> kCodePairs{{{7, 5}, {7, 3}, {5, 3}}};
  double size_beside_codes() const {
    return power_of_two_near(kProbeLevel / std::abs(inputs_.p.scale) / (16 * 35));
  }

  // Two products cancel, unless Q or K was scaled and rounded.
  bool scaling_breaks_a_tie() {
    const double size = size_beside_codes();
    return std::ranges::any_of(kCodePairs, [&](const Channels& pair) {
      const auto [a, b] = pair;
      return weighs_differently({{b * size, a * size}, {16 * a, -16 * b}}, {});
    });
  }

  // Two inexact products nearly cancel, and one exact product gives the same score.
  bool products_with_codes_are_rounded() {
    const auto held = [&](double value) -> double {
      return round_to(inputs_.p.dtype, static_cast<float>(value));
    };
    for (const auto [a, b] : kCodePairs) {
      for (const double gain : {1.11, 1.37, 1.73}) {
        const double x = held(gain * b * size_beside_codes()), y = held(x * a / b);
        if (weighs_differently({{x, y}, {16 * a, -16 * b}}, {{a * x - b * y, 0}, {16, 0}})) return true;
      }
    }
    return false;
  }

  bool last_probe_needs_lse() const {
    Precision exact_lse = of_sums_;
    exact_lse.lse = false;
    return inputs_.error_under(exact_lse, last_results_) > 1;
  }

  template <class Value>
  Results call_with_equal_scores(const Value& value) {
    std::ranges::fill(inputs_.p.q.values(), 0.0F);
    std::ranges::fill(inputs_.p.k.values(), 0.0F);
    fill_by_row(inputs_.p.v, value);
    return inputs_.call();
  }

  // In a long row, what float32 may lose hides a few roundings to FP16. Sums of small integers lose nothing.
  bool sums_are_rounded() {
    const Draw draw(0, Stream::kV);
    const auto normal = [&](Index h, Index n, Index c) { return draw[h][n][c].normal(); };
    const auto whole = [&](Index h, Index n, Index c) { return draw[h][n][c].below(5) - 2; };
    return rounds_sums_of(normal, inputs_.p.k.rows() + 16) || rounds_sums_of(whole, 32);
  }

  // With equal scores, whatever happens to P and to the row sum gives a row one factor. Then O is rounded
  // once.
  template <class Value>
  bool rounds_sums_of(const Value& value, Index float32_steps) {
    const Tensor<float> out = call_with_equal_scores(value).out;
    const Tensor<double> exact = exact_attention(inputs_.p, piece_.conventions.model.empty_rows).out;
    const double float32_sum = 0x1p-23 * static_cast<double>(float32_steps);
    bool has_factor = true;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      double least = 0, most = 2;
      for (Index c = 0; c < out.columns(); ++c) {
        if (exact(b, h, i, c) == 0) continue;
        const double room = (rounding_error(inputs_.p.dtype, std::abs(out(b, h, i, c))) + float32_sum) /
                            std::abs(exact(b, h, i, c));
        least = std::max(least, out(b, h, i, c) / exact(b, h, i, c) - room);
        most = std::min(most, out(b, h, i, c) / exact(b, h, i, c) + room);
      }
      has_factor = has_factor && least <= most;
    });
    return !has_factor;
  }

  bool values_lose_bits() {
    if (inputs_.p.dtype != DType::kFp32) return false;
    return inputs_.error_under(
               {}, {call_with_equal_scores([](Index, Index, Index) { return 1 + 0x1p-12; }).out}) > 1;
  }

  // Whether a gradient stays the same when an input that it is linear in grows by less than TF32 holds.
  bool gradients_lose_bits() {
    AttentionProblem& p = inputs_.p;
    if (p.dtype != DType::kFp32 || !p.has_gradients()) return false;
    fill_by_row(p.q, [](Index, Index, Index c) { return c == 0 ? 1 : 0; });
    fill_by_row(p.k, [](Index, Index n, Index c) { return c == 0 ? 0 : n % 2; });
    fill_by_row(p.v, [](Index, Index n, Index) { return n % 2; });
    const Results plain = inputs_.call();
    for (const auto& [input, gradient] : {std::pair(&p.d_out, &Results::dv), std::pair(&p.q, &Results::dk),
                                          std::pair(&p.v, &Results::dk), std::pair(&p.k, &Results::dq)}) {
      const std::span before = (plain.*gradient).values();
      if (std::ranges::count(before, 0.0F) == std::ssize(before)) continue;
      const Tensor<float> given = *input;
      for (float& value : input->values()) value *= 1 + 0x1p-12F;
      const Results grown = inputs_.call();
      *input = given;
      if (std::ranges::equal(before, (grown.*gradient).values())) return true;
    }
    return false;
  }

  // With equal scores, and a dO of 1 in the first channels of the one query that sees the most keys. Returns
  // each of those keys with its dK.
  template <class Value>
  std::vector<std::pair<Index, float>> key_gradients(const Value& value, Index channels) {
    AttentionProblem& p = inputs_.p;
    const Tensor<uint8_t> visible = visibility(p);
    Index row = 0;
    for (Index i = 0; i < p.q.rows(); ++i)
      row = keys_seen(visible, i).size() > keys_seen(visible, row).size() ? i : row;
    const Tensor<float> d_out = p.d_out;
    fill_by_row(p.q, [](Index, Index, Index c) { return c == 0 ? 1 : 0; });
    std::ranges::fill(p.k.values(), 0.0F);
    fill_by_row(p.v, value);
    fill_by_row(p.d_out,
                [&](Index h, Index i, Index c) { return h == 0 && i == row && c < channels ? 1 : 0; });
    const Tensor<float> dk = inputs_.call().dk;
    p.d_out = d_out;
    std::vector<std::pair<Index, float>> gradients;
    for (const Index n : keys_seen(visible, row)) gradients.emplace_back(n, dk(0, 0, n, 0));
    return gradients;
  }

  // Two keys' dP differ by less than the input type holds.
  bool dp_may_be_rounded() {
    const AttentionProblem& p = inputs_.p;
    if (!p.has_gradients() || p.v.columns() < 2) return true;
    const double small = 64 * unit_roundoff(p.dtype);
    const auto gradients =
        key_gradients([=](Index, Index n, Index c) { return c == 0       ? 256
                                                            : n % 2 == 0 ? small
                                                                         : -small; }, 2);
    // The first key may stand for the maximum.
    for (size_t n = 2; n < gradients.size(); ++n) {
      if ((gradients[n].first - gradients[1].first) % 2 != 0)
        return gradients[n].second == gradients[1].second;
    }
    return true;
  }

  // Of keys that are alike in every way, the one that stands for the row's maximum then gets another dK.
  bool maximum_has_a_gradient() {
    for (Index trial = 0; trial < 2 * kProbeTrials && inputs_.p.has_gradients(); ++trial) {
      const Draw draw(trial, Stream::kV);
      const auto gradients = key_gradients([&](Index, Index n, Index) { return draw[n % 2].normal(); }, 1);
      for (const auto& [n, dk] : gradients) {
        if ((n - gradients[0].first) % 2 == 0 && dk != gradients[0].second) return true;
      }
    }
    return false;
  }

  bool small_values_are_lost() {
    Precision wide_range = of_sums_;
    wide_range.fp16_pv = false;
    return inputs_.error_under(wide_range,
                               {call_with_equal_scores([](Index, Index, Index) { return 0x1p-30; }).out}) > 1;
  }

  // Of two keys, one has a weight of about `share`. Either O holds that weight alone, and is 0 if P
  // underflows, or it holds the other, and is 1 if the row sum loses the small one.
  bool small_weight_is_lost(double share, bool holds_small_one) {
    AttentionProblem& p = inputs_.p;
    const Tensor<uint8_t> visible = visibility(p);
    std::vector<Index> keys;
    for (Index i = p.q.rows() - 1; i >= 0 && keys.size() < 2; --i) keys = keys_seen(visible, i);
    if (keys.size() < 2) return false;
    const Index last = p.k.columns() - 1;
    fill_by_row(p.q, [&](Index, Index, Index c) { return c == last ? -std::log(share) / p.scale : 0; });
    fill_by_row(p.k, [&](Index, Index n, Index c) {
      return c < last || n == keys[0] ? 0 : n == keys[1] ? -1 : -16;
    });
    fill_by_row(
        p.v, [&](Index, Index n, Index c) { return c == 0 && n == keys[holds_small_one ? 1 : 0] ? 1 : 0; });
    const Tensor<float> out = inputs_.call().out;
    const Tensor<double> exact = exact_attention(p, piece_.conventions.model.empty_rows).out;
    const float if_lost = holds_small_one ? 0 : 1;
    bool lost = false;
    for_each_row(out.shape(), [&](Index b, Index h, Index i) {
      lost = lost || (out(b, h, i, 0) == if_lost && std::abs(exact(b, h, i, 0) - if_lost) > 0.75 * share);
    });
    return lost;
  }

  // After weights_are_coarse, whose scores it keeps.
  bool coarse_weights_add_up_to_1() {
    std::ranges::fill(inputs_.p.v.values(), 1.0F);
    return inputs_.error_under({}, {inputs_.call().out}) <= 0.5;
  }

  // Each channel of V has a level of its own, which is too near 0 for a rounding of the scores to matter.
  bool weights_are_coarse() {
    AttentionProblem& p = inputs_.p;
    const Index last = p.k.columns() - 1, channels = p.v.columns();
    for (Index trial = 0; trial < kProbeTrials; ++trial) {
      const Draw draw(trial, Stream::kK);
      fill_by_row(p.q, [&](Index, Index, Index c) {
        return c == last ? power_of_two_near(1 / std::abs(p.scale)) : 0;
      });
      fill_by_row(p.k,
                  [&](Index h, Index n, Index c) { return c == last ? draw[h][n % channels].uniform() : 0; });
      fill_by_row(p.v, [&](Index, Index n, Index c) { return n % channels == c ? 1 : 0; });
      if (inputs_.error_under({}, {inputs_.call().out}) > 2.5) return true;
    }
    return false;
  }

  const AttentionEvidence& piece_;
  ProbeInputs inputs_;
  Precision of_sums_ = kWidestPrecision;
  double q_size_, k_size_;
  Results last_results_;
};

}  // namespace

Precision roundings_shown(Runner& runner, const AttentionEvidence& piece) {
  return StepProbes(runner, piece).shown();
}

bool has_narrow_lse(const AttentionEvidence& piece) {
  const std::span lse = piece.results.lse.values();
  return !lse.empty() &&
         std::ranges::all_of(lse, [&](float value) { return round_to(piece.problem.dtype, value) == value; });
}

}  // namespace attncheck
