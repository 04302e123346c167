// Segment ids, kv_lens, masks, biases and ALiBi slopes.
#include "fuzz/inputs/draws.hpp"
#include "fuzz/inputs/parts.hpp"

namespace attncheck {
namespace {

// Ids that a kernel confuses if it narrows them, converts them to float, subtracts them or reserves one.
constexpr std::array<int32_t, 10> kAwkwardIds{0,     -1,       1,        256,       65536,
                                              65537, 16777216, 16777217, INT32_MAX, INT32_MIN};

Tensor<int32_t> draw_segments(const Case& c, Index length, Stream stream) {
  const Draw draw(c.seed, stream);
  Tensor<int32_t> ids({c.batch, 1, 1, length});
  for (Index b = 0; b < c.batch; ++b) {
    Index run = 0;
    for (Index t = 0; t < length; ++t) {
      const bool starts =
          c.segments == Segments::kScattered ||
          (c.segments == Segments::kEven ? t % c.segment_len == 0 : draw[b][0][t].one_in(c.segment_len));
      if (t > 0 && starts) ++run;
      const bool awkward = c.segments == Segments::kShuffled || c.segments == Segments::kScattered;
      ids(b, 0, 0, t) =
          awkward ? kAwkwardIds[draw[b][1][run].below(std::ssize(kAwkwardIds))] : static_cast<int32_t>(run);
    }
  }
  return ids;
}

Index draw_kv_len(const Case& c, Index b) {
  const Draw draw = Draw(c.seed, Stream::kKvLens)[b];
  const Index any = 1 + static_cast<Index>(draw.uniform() * static_cast<double>(c.kv_len));
  switch (c.kv_lens) {
    case KvLens::kShort: return std::max<Index>(1, c.kv_len - 1 - b % 3);
    case KvLens::kRandom: return any;
    case KvLens::kZero: return b == c.batch - 1 ? 0 : any;
    default: return c.kv_len;
  }
}

Tensor<float> draw_bias(const Case& c) {
  const float hidden = c.bias == Bias::kLowest ? static_cast<float>(-largest_finite(c.bias_dtype))
                                               : -std::numeric_limits<float>::infinity();
  const bool has_pattern = c.bias_mask != Mask::kNone;
  Tensor<float> bias =
      draw_tensor<float>(pair_shape(c, c.bias_axes), Draw(c.seed, Stream::kBias), [&](const Draw& draw) {
        switch (c.bias) {
          case Bias::kLarge: return 8 * draw.normal();
          case Bias::kShifted: return draw.normal() - 1e4F;
          case Bias::kMinusInf: return !has_pattern && draw[0].one_in(3) ? hidden : draw.normal();
          case Bias::kLowest: return !has_pattern && draw[0].one_in(3) ? hidden : 0.0F;
          default: return draw.normal();
        }
      });
  if (has_pattern && hides_keys(c.bias)) {
    const Tensor<uint8_t> mask = draw_mask(c, c.bias_mask, c.bias_axes, Stream::kBiasMask);
    std::ranges::transform(mask.values(), bias.values(), bias.values().begin(),
                           [&](uint8_t visible, float value) { return visible != 0 ? value : hidden; });
  }
  if (c.bias == Bias::kLowest) {
    // An additive mask. A row that is all `lowest` has no meaning in float32, so keep each query's own key.
    for_each_row(bias.shape(), [&](Index b, Index h, Index i) {
      bias(b, h, i, std::clamp<Index>(i + c.q_offset(), 0, c.kv_len - 1)) = 0;
    });
  }
  round_in_place(c.bias_dtype, bias.values());
  return bias;
}

float draw_slope(const Case& c, Index h) {
  if (c.alibi == Alibi::kStandard) {
    return static_cast<float>(
        portable_exp2(-8.0 * static_cast<double>(h + 1) / static_cast<double>(c.heads)));
  }
  return 0.25F * Draw(c.seed, Stream::kAlibi)[h].normal();
}

}  // namespace

void draw_side_tensors(const Case& c, AttentionProblem& p) {
  if (c.segments != Segments::kNone) {
    p.q_segments = draw_segments(c, c.q_len, Stream::kQSegments);
    p.kv_segments =
        draw_segments(c, c.kv_len, c.segments == Segments::kCross ? Stream::kKvSegments : Stream::kQSegments);
  }
  for (Index b = 0; b < c.batch && c.kv_lens != KvLens::kNone; ++b)
    p.kv_lens.push_back(static_cast<int32_t>(draw_kv_len(c, b)));
  for (Index h = 0; h < c.heads && c.alibi != Alibi::kNone; ++h) p.alibi_slopes.push_back(draw_slope(c, h));
  if (c.mask != Mask::kNone) {
    p.mask = draw_mask(c, c.mask, c.mask_axes, Stream::kMask);
    repeat_for_view(p.mask, c.mask_view);
  }
  if (c.bias != Bias::kNone) {
    p.bias = draw_bias(c);
    p.bias_dtype = c.bias_dtype;
    repeat_for_view(p.bias, c.bias_view);
  }
}

}  // namespace attncheck
