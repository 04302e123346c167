// The input families: values on which a fault is large against the bound. docs/case-files.md lists them.
#include <bit>

#include "fuzz/case/draws.hpp"
#include "fuzz/inputs/parts.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// Calls change(row, b, h, i) on each row, in any order.
template <class Change>
void each_row(Tensor<float>& tensor, const Change& change) {
  parallel_rows(tensor.shape(), [&](Index b, Index h, Index i) {
    change(std::span(tensor.row(b, h, i), static_cast<size_t>(tensor.columns())), b, h, i);
  });
}

void multiply(Tensor<float>& tensor, float factor) {
  parallel_parts(tensor.values(), [=](std::span<float> part) {
    for (float& value : part) value *= factor;
  });
}

// Factors that put normal values near the ends of a type's range, with room for sums and products.
constexpr float tiny_factor(DType type) { return type == DType::kFp16 ? 0x1p-14F : 0x1p-90F; }
constexpr float huge_factor(DType type) { return type == DType::kFp16 ? 0x1p12F : 0x1p60F; }

void make_one_hot(std::span<float> row, Index channel, float value) {
  std::ranges::fill(row, 0.0F);
  row[channel % std::ssize(row)] = value;
}

float leading_bits(float value, int count) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) >> (24 - count) << (24 - count));
}

Index run_length(const Draw& draw) { return std::array<Index, 4>{1, 16, 64, 256}[draw.below(4)]; }

class Family {
 public:
  Family(const Case& c, AttentionProblem& p)
      : c_(c),
        p_(p),
        draw_(c.seed, Stream::kFamily),
        scale_(std::copysign(std::max(std::abs(p.scale), 0x1p-10F), p.scale)) {}

  void apply() {
    const auto depth = static_cast<float>(c_.depth);
    const auto keys = static_cast<float>(c_.kv_len);
    switch (c_.values) {
      case Values::kNormal: return;
      case Values::kOffset: return offset();
      case Values::kPeaked: return multiply(p_.q, 8);
      case Values::kNegative: return shift_scores(20, [](Index, Index, Index) { return -1.0F; });
      case Values::kDeep: return shift_far(depth, -1);
      case Values::kHigh: return shift_far(depth, 1);
      case Values::kTies: return ties();
      case Values::kReadback: return readback();
      case Values::kSparse: return sparse();
      case Values::kAligned: return aligned();
      case Values::kEdge: return edge();
      case Values::kRising:
        return shift_scores(24, [&](Index, Index, Index n) { return static_cast<float>(n) / (keys + 8); });
      case Values::kFalling:
        return shift_scores(24, [&](Index, Index, Index n) { return -static_cast<float>(n) / (keys + 8); });
      case Values::kDominant: return dominant();
      case Values::kOutliers: return outliers();
      case Values::kTiny: return multiply(p_.v, tiny_factor(c_.dtype));
      case Values::kHuge: return huge();
      case Values::kShardLevels: return shard_levels(depth);
      case Values::kSpread: return spread(depth);
      case Values::kRowLevels: return row_levels(depth);
      case Values::kFaint: return faint(depth);
      case Values::kZeros: return zeros();
      case Values::kKeyRuns: return key_runs();
      case Values::kNeedles: return needles();
      case Values::kTwoLevels: return two_levels();
    }
  }

 private:
  // Those that a query may point at. In a dense batch that includes the padding.
  Index keys_of(Index b) const {
    return p_.per_sequence || !p_.q_lens.empty() ? std::max<Index>(1, p_.kv_len(b)) : c_.kv_len;
  }

  // Adds size * share(b, h, key) to the scores through channel 0 alone: spread over all channels, a shift
  // would widen the bound of every channel of dQ.
  template <class Share>
  void shift_scores(float size, const Share& share) {
    const float root = std::min(std::sqrt(size / std::abs(scale_)), 0x1p14F);
    each_row(p_.q, [&](std::span<float> row, Index, Index, Index) { row[0] = std::copysign(root, scale_); });
    each_row(p_.k, [&](std::span<float> row, Index b, Index h, Index n) { row[0] = root * share(b, h, n); });
  }

  // Every term added to a huge one is rounded at its size, so Q keeps few channels.
  void shift_far(float depth, float sign) {
    constexpr size_t kChannels = 8;
    shift_scores(depth, [&](Index, Index, Index) { return sign; });
    if (depth <= 512 || c_.head_dim <= static_cast<Index>(kChannels)) return;
    each_row(p_.q, [](std::span<float> row, Index, Index, Index) {
      std::ranges::fill(row.subspan(kChannels), 0.0F);
    });
  }

  // Each rank's keys have their own level, from -depth to depth. A third of the ranks share the highest, so
  // that a merge meets both equal partial results and ones whose ratio float32 cannot hold.
  void shard_levels(float depth) {
    shift_far(depth, 1);
    const ShardPlan plan(c_.kv_len, c_.mesh, 1, c_.shard_order);
    for (Index rank = 0; rank < c_.mesh; ++rank) {
      const std::vector<int32_t> keys = plan.positions(rank);
      for_each_row({c_.batch, c_.kv_heads, std::ssize(keys), 1}, [&](Index b, Index h, Index slot) {
        const auto share = static_cast<float>(std::min(1.0, 3 * draw_[b][h][rank].uniform() - 1));
        if (keys[slot] >= 0) p_.k(b, h, keys[slot], 0) *= share;
      });
    }
  }

  // The same for each key, or each run of keys: one row then holds scores whose ratio float32 cannot.
  void spread(float depth) {
    shift_far(depth, 1);
    each_row(p_.k, [&](std::span<float> row, Index b, Index h, Index n) {
      const Draw head = draw_[b][h];
      row[0] *= static_cast<float>(std::min(1.0, 3 * head[n / run_length(head[-1])].uniform() - 1));
    });
  }

  // Each query also has a factor of its own, from -1 to 1. Neighbouring rows then peak at other keys and at
  // other levels, so nothing that is decided for one of them holds for the next.
  void row_levels(float depth) {
    spread(depth);
    each_row(p_.q, [&](std::span<float> row, Index b, Index h, Index i) {
      row[0] *= static_cast<float>(2 * draw_[b][h][-2][i].uniform() - 1);
    });
  }

  // Each run of keys has a channel of V to itself, and each channel a level from 0 to depth. O then holds the
  // weights of runs that would vanish beside the highest.
  void faint(float depth) {
    const auto channel = [&](Index b, Index h, Index n) {
      return n / run_length(draw_[b][h][-1]) % c_.v_head_dim;
    };
    shift_scores(depth, [&](Index b, Index h, Index n) {
      return static_cast<float>(draw_[b][h][channel(b, h, n)].uniform());
    });
    each_row(p_.v, [&](std::span<float> row, Index b, Index h, Index n) {
      make_one_hot(row, channel(b, h, n), 1);
    });
  }

  // Each run of 16 keys has a channel of V to itself, within a stretch of as many runs as there are channels.
  // Each query picks one stretch, so O holds the weight of each run there, however long the row is.
  void key_runs() {
    constexpr Index kRun = 16;
    const auto stretch_channel = [&](Index n) { return n / (kRun * c_.v_head_dim) % c_.head_dim; };
    each_row(p_.q, [&](std::span<float> row, Index b, Index h, Index i) {
      const Index reach =
          c_.causal ? std::clamp<Index>(query_position(p_, b, i) + 1, 1, keys_of(b)) : keys_of(b);
      make_one_hot(row, stretch_channel(draw_[b][h][i].below(reach)), 8 / scale_);
    });
    // The stretch's scores stay near 0, where no rounding of theirs matters, and the others fall to -8.
    each_row(p_.k, [&](std::span<float> row, Index, Index, Index n) {
      const Index own = stretch_channel(n);
      for (Index c = 0; c < std::ssize(row); ++c) row[c] = row[c] / 16 - (c == own ? 0.0F : 1.0F);
    });
    each_row(p_.v, [](std::span<float> row, Index, Index, Index n) { make_one_hot(row, n / kRun, 1); });
  }

  // Tokens that look like padding and are not, singly or by the tile.
  void zeros() {
    const std::array tensors{&p_.q, &p_.k, &p_.v, &p_.d_out};
    for (Index t = 0; t < std::ssize(tensors); ++t) {
      each_row(*tensors[t], [&](std::span<float> row, Index b, Index h, Index n) {
        const Draw head = draw_[b][h];
        if (head[t][n / run_length(head[-1])].one_in(4)) std::ranges::fill(row, 0.0F);
      });
    }
  }

  // A few keys at score 0 and the rest at one lower level for each row, so that their roundings line up.
  // V is positive and narrow, so that nothing cancels.
  void ties() {
    each_row(p_.q, [&](std::span<float> row, Index b, Index h, Index i) {
      make_one_hot(row, 0, static_cast<float>(0.1 + 2.1 * draw_[0][b][h][i].uniform()) / scale_);
    });
    each_row(p_.k, [](std::span<float> row, Index, Index, Index n) { row[0] = n % 64 == 0 ? 0.0F : -1.0F; });
    each_row(p_.v, [&](std::span<float> row, Index b, Index h, Index) {
      const Draw levels = draw_[1][b][h];
      for (Index c = 0; c < std::ssize(row); ++c)
        row[c] = row[c] / 2 + static_cast<float>(2 + levels[c].uniform());
    });
  }

  void offset() {
    for (float& value : p_.v.values()) value += 3;
  }

  void readback() {
    multiply(p_.q, 0);
    each_row(p_.v, [](std::span<float> row, Index, Index, Index n) { make_one_hot(row, n, 1); });
  }

  void sparse() {
    const float length = std::sqrt(static_cast<float>(c_.head_dim));
    each_row(p_.k, [&](std::span<float> row, Index, Index, Index n) { make_one_hot(row, n, length); });
  }

  void aligned() {
    each_row(p_.v, [&](std::span<float> row, Index b, Index h, Index n) {
      for (Index c = 0; c < std::ssize(row); ++c) row[c] = p_.k(b, h, n, c % c_.head_dim);
    });
  }

  // A key on either side of the edge of the sequence, a tile, a shard or query i's own mask.
  Index edge_key(const Draw& draw, Index b, Index i) const {
    const Index position = query_position(p_, b, i);
    const Index tile = Index{16} << draw[0].below(4);
    const Index shard = ceil_div(c_.kv_len, c_.mesh);
    const std::array<Index, 8> edges{c_.kv_len,
                                     (c_.kv_len - 1) / tile * tile,
                                     draw[1].below(ceil_div(c_.kv_len, tile)) * tile,
                                     draw[1].below(c_.mesh) * shard,
                                     position + 1 + c_.window_right.value_or(0),
                                     position - c_.window_left.value_or(0),
                                     c_.prefix,
                                     p_.kv_lens.empty() ? c_.kv_len : p_.kv_lens[b]};
    return std::clamp<Index>(edges[draw[2].below(std::ssize(edges))] - draw[3].below(2), 0, keys_of(b) - 1);
  }

  // Each query points at one such key, which then holds about half of the weight.
  void edge() {
    const float score = 0.7F * static_cast<float>(std::bit_width(static_cast<uint64_t>(c_.kv_len)));
    const float factor = score / (scale_ * static_cast<float>(c_.head_dim));
    each_row(p_.q, [&](std::span<float> row, Index b, Index h, Index i) {
      const float* key = p_.k.row(b, h / p_.group(), edge_key(draw_[b][h][i], b, i));
      for (Index c = 0; c < std::ssize(row); ++c) row[c] = factor * key[c];
    });
  }

  // The next two families are those on which nearly every step is exact, at any precision. A query has one
  // channel, so its scores are single products. All of a head's Q has one magnitude, which FP8 holds, and so
  // has its K, which INT8 needs. Each channel of K adds up to 0, so subtracting its mean changes nothing.
  // Returns the magnitude of K that gives a score of `level`.
  template <class Channel>
  float point_queries(Index b, Index kv_head, float level, const Channel& channel) {
    const float root = leading_bits(std::sqrt(level / std::abs(scale_)), 1);
    const Draw head = draw_[b][kv_head][-1];
    const float size = root * (head[0].one_in(2) ? 1 : 1 + static_cast<float>(head[1].below(4)) / 4);
    for (Index h = kv_head * p_.group(); h < (kv_head + 1) * p_.group(); ++h) {
      for (Index i = 0; i < c_.q_len; ++i)
        make_one_hot({p_.q.row(b, h, i), static_cast<size_t>(c_.head_dim)}, channel(h, i),
                     std::copysign(size, scale_));
    }
    const float of_keys = level / std::abs(scale_) / size;
    return head[2].one_in(2) ? leading_bits(of_keys, 3) : of_keys;
  }

  // Keys take turns at the channels of V. Neighbours have opposite signs in K, so the number is even.
  Index value_period() const { return std::max<Index>(2, c_.v_head_dim / 2 * 2); }

  // Keys that share a channel of V have the same K.
  void fill_with_signs(Index b, Index kv_head, float size) {
    for (Index n = 0; n < c_.kv_len; ++n) {
      if (n >= value_period() && n + 1 < c_.kv_len) {
        std::copy_n(p_.k.row(b, kv_head, n - value_period()), c_.head_dim, p_.k.row(b, kv_head, n));
        continue;
      }
      const Draw signs = draw_[b][kv_head][-2][n % value_period() / 2];
      const float own = n + 1 == c_.kv_len && n % 2 == 0 ? 0 : n % 2 == 0 ? size : -size;
      for (Index c = 0; c < c_.head_dim; ++c) p_.k(b, kv_head, n, c) = signs[c].one_in(2) ? own : -own;
    }
  }

  void give_keys_their_channels() {
    each_row(p_.v, [&](std::span<float> row, Index b, Index h, Index n) {
      const Index channel = n % value_period();
      const float height = 1 + static_cast<float>(draw_[b][h][-3][n].below(4)) / 4;
      make_one_hot(row, channel, channel < c_.v_head_dim ? height : 0);
    });
  }

  // Half of a row's keys lie at one level and half at its opposite, so O holds the ratio of their weights.
  // That shows a wrong scale best at the widest gap at which FP16 still holds the ratio well, which is 11.
  void two_levels() {
    parallel_rows({c_.batch, c_.kv_heads, 1, c_.kv_len * c_.head_dim}, [&](Index b, Index kv_head, Index) {
      const Draw head = draw_[b][kv_head];
      const double share = head[-4].uniform();
      const auto level = static_cast<float>(head[-5].one_in(2) ? 5 + share / 2 : 1 + 19 * share * share);
      const auto channel = [&](Index h, Index i) { return head[h % p_.group()][i].below(c_.head_dim); };
      fill_with_signs(b, kv_head, point_queries(b, kv_head, level, channel));
    });
    give_keys_their_channels();
  }

  // In the channels that queries use, K is 0 but for a few needles, each beside its opposite. They hold all
  // of the weight, so a long sum has few terms, or in some heads only a part, which shows the scale where FP8
  // blurs small weights. The other channels of K keep dQ from being 0.
  void needles() {
    const Index channels = ceil_div(c_.head_dim, 2);
    const float others = 0.7F * static_cast<float>(std::bit_width(static_cast<uint64_t>(c_.kv_len)));
    parallel_rows({c_.batch, c_.kv_heads, 1, c_.kv_len * c_.head_dim}, [&](Index b, Index kv_head, Index) {
      const Draw head = draw_[b][kv_head];
      const auto share = static_cast<float>(head[-4].uniform());
      const float level = head[-5].one_in(3) ? std::max(1.0F, others - 2 * share) : others + 7 + 2 * share;
      const auto channel = [&](Index h, Index i) { return 2 * ((i + h % p_.group() * c_.q_len) % channels); };
      const float size = point_queries(b, kv_head, level, channel);
      fill_with_signs(b, kv_head, size);
      for (Index c = 0; c < channels; ++c) hide_needles(b, kv_head, c, channels, size);
    });
    give_keys_their_channels();
  }

  void hide_needles(Index b, Index kv_head, Index channel, Index channels, float size) {
    const auto key = [&](Index n) -> float& { return p_.k(b, kv_head, n, 2 * channel); };
    for (Index n = 0; n < c_.kv_len; ++n) key(n) = 0;
    const Draw draw = draw_[b][kv_head][channel];
    // One of the queries that use this channel.
    const Index i = (channel + channels * draw[-1].below(ceil_div(c_.q_len, channels))) % c_.q_len;
    const Index reach =
        c_.causal ? std::clamp<Index>(query_position(p_, b, i) + 1, 1, keys_of(b)) : keys_of(b);
    for (Index needle = draw[-2].below(3); needle >= 0; --needle) {
      const Index n = draw[needle][-1].one_in(2) ? edge_key(draw[needle], b, i) : draw[needle].below(reach);
      const Index opposite = (n ^ 1) < c_.kv_len ? n ^ 1 : n - 1;
      if (opposite < 0 || key(n) != 0 || key(opposite) != 0) continue;
      key(n) = size;
      key(opposite) = -size;
    }
  }

  // One key lies up to 17 above the rest: enough for a float32 sum to lose each other key's weight.
  void dominant() {
    shift_scores(17, [&](Index b, Index h, Index n) {
      const double place = draw_[b][h].uniform();
      return n == static_cast<Index>(place * place * static_cast<double>(c_.kv_len)) ? 1.0F : 0.0F;
    });
    constexpr std::array kShares{0.125F, 1.0F, 0.5F};
    each_row(p_.q, [&](std::span<float> row, Index, Index, Index i) { row[0] *= kShares[i % 3]; });
  }

  void outliers() {
    const auto boost = [](Tensor<float>& tensor, const Draw& channels, float factor) {
      each_row(tensor, [&](std::span<float> row, Index, Index, Index) {
        for (Index c = 0; c < std::ssize(row); ++c) row[c] *= channels[c].one_in(16) ? factor : 1.0F;
      });
    };
    boost(p_.q, draw_[0], 0);
    boost(p_.k, draw_[1], 8);
    boost(p_.v, draw_[2], 64);
  }

  // The scores stay ordinary, while the tensors leave the range of any narrower type.
  void huge() {
    const float tilt = c_.dtype == DType::kFp16 ? 0x1p4F : 0x1p20F;
    multiply(p_.q, tilt);
    multiply(p_.k, 1 / tilt);
    multiply(p_.v, huge_factor(c_.dtype));
    multiply(p_.d_out, 0x1p-8F);
  }

  const Case& c_;
  AttentionProblem& p_;
  Draw draw_;
  float scale_;  // kept away from 0, since the families divide by it
};

Tensor<float> draw_d_out(const Case& c) {
  const Draw draw(c.seed, Stream::kDo);
  Tensor<float> d_out = normal_tensor({c.batch, c.heads, c.q_len, c.v_head_dim}, draw);
  switch (c.do_values) {
    case DoValues::kNormal: break;
    case DoValues::kConstant: std::ranges::fill(d_out.values(), 1.0F); break;
    case DoValues::kTiny: multiply(d_out, c.dtype == DType::kFp16 ? 0x1p-8F : 0x1p-24F); break;
    case DoValues::kOneHot:
      each_row(d_out, [&](std::span<float> row, Index b, Index h, Index i) {
        const Draw choice = draw[b][h][i][-1];
        const bool used = i == c.q_len - 1 || choice.uniform() * static_cast<double>(c.q_len) < 3;
        make_one_hot(row, choice[0].below(c.v_head_dim), used ? 1.0F : 0.0F);
      });
  }
  return d_out;
}

}  // namespace

void draw_values(const Case& c, AttentionProblem& p) {
  // A family that replaces a whole tensor needs no draws for it.
  const auto start = [&](const Shape& shape, Stream stream, std::initializer_list<Values> replacing) {
    return std::ranges::count(replacing, c.values) > 0 ? Tensor<float>(shape, Unset{})
                                                       : normal_tensor(shape, Draw(c.seed, stream));
  };
  using enum Values;
  p.q = start({c.batch, c.heads, c.q_len, c.head_dim}, Stream::kQ,
              {kTies, kKeyRuns, kEdge, kNeedles, kTwoLevels});
  p.k = start({c.batch, c.kv_heads, c.kv_len, c.head_dim}, Stream::kK, {kSparse, kNeedles, kTwoLevels});
  p.v = start({c.batch, c.kv_heads, c.kv_len, c.v_head_dim}, Stream::kV,
              {kReadback, kFaint, kKeyRuns, kAligned, kNeedles, kTwoLevels});
  if (c.backward) p.d_out = draw_d_out(c);
  Family(c, p).apply();
  if (!c.reversed_channels) return;
  for (Tensor<float>* tensor : {&p.q, &p.k})
    each_row(*tensor, [](std::span<float> row, Index, Index, Index) { std::ranges::reverse(row); });
}

}  // namespace attncheck
