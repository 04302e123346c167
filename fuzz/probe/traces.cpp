#include "fuzz/probe/traces.hpp"

#include <unordered_map>
#include "fuzz/case/draws.hpp"
#include "fuzz/probe/interventions.hpp"
#include "fuzz/probe/quantities.hpp"
#include "fuzz/probe/readback.hpp"
#include "fuzz/probe/weight_differences.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// With all scores 0, and room for a Q of `gain` against a K of 1 to give a score of about 1.5.
struct TraceInputs {
  explicit TraceInputs(const AttentionEvidence& piece)
      : c(piece.subject), p(with_equal_scores(piece.problem)) {
    c.softcap.reset();
    p.softcap.reset();
    p.d_out = p.d_lse = {};
    p.scale = p.scale >= 0x1p-7F && p.scale <= 8 ? p.scale : 0.5F;
    gain = std::exp2(std::round(std::log2(1.5F / p.scale)));
    std::ranges::fill(p.k.values(), 0.0F);
  }

  Case c;
  AttentionProblem p;
  float gain;
};

// Each element has a random code. A call shows one bit of it, as a high or a low weight of the pairs that use
// it.
class BitTrace {
 public:
  enum class Input : uint8_t { kQ, kK, kElementOfK, kBias, kMask };

  BitTrace(const AttentionEvidence& piece, Input input)
      : inputs_(piece), input_(input), offsets_(offset_quantity(piece.subject, dims(), shape())) {
    AttentionProblem& p = inputs_.p;
    if (input == Input::kMask) std::ranges::fill(p.mask.values(), 1);
    if (input == Input::kBias) std::ranges::fill(p.bias.values(), 0.0F);
    visible_ = visibility(p);
    constexpr Index kMostPairs = 4000;
    const Index odds = 1 + std::ranges::count(visible_.values(), 1) / kMostPairs;
    for_each_row(visible_.shape(), [&](Index b, Index h, Index i) {
      for (Index n = 0; n < visible_.columns(); ++n) {
        // Q shows in the odd keys.
        if (visible_(b, h, i, n) != 0 && (input != Input::kQ || n % 2 == 1) &&
            codes_[b][h][i][n].one_in(odds))
          pairs_.push_back({{b, h, i, n}});
      }
    });
  }

  // Nothing if the first calls show only the right elements.
  std::optional<Quantity> read(Runner& runner) {
    constexpr int kBits = 30, kFirstBits = 3, kFewestKnown = 26;
    for (int bit = 0; bit < kBits; ++bit) {
      if (bit == kFirstBits &&
          std::ranges::all_of(pairs_, [&](const TracedPair& x) { return has_code(x, wanted(x)); }))
        return std::nullopt;
      set_bit(bit);
      const std::optional<Tensor<float>> weights = read_weights(runner, inputs_.c, inputs_.p, 1);
      if (!weights) return std::nullopt;
      note_bit(bit, *weights);
    }
    std::vector<uint32_t> codes(offsets_.right.values().size());
    for (Index offset = 0; offset < std::ssize(codes); ++offset) codes[offset] = code_of(offset);
    for (const TracedPair& pair : pairs_) {
      if (std::popcount(pair.known) < kFewestKnown) continue;
      const auto found =
          has_code(pair, wanted(pair))
              ? codes.begin() + wanted(pair)
              : std::ranges::find_if(codes, [&](uint32_t code) { return (code & pair.known) == pair.bits; });
      offsets_.readings.push_back({{place_in(shape(), wanted(pair)), pair.at[2]},
                                   found != codes.end() ? static_cast<double>(found - codes.begin()) : -1,
                                   0});
    }
    return offsets_;
  }

 private:
  struct TracedPair {
    Shape at;
    uint32_t bits = 0, known = 0;
  };

  Dims dims() const {
    return input_ == Input::kElementOfK ? kLikeK
           : input_ == Input::kQ        ? kForEachQuery
           : input_ == Input::kK        ? Dims{Dim::kBatch, Dim::kKvHeads, Dim::kKeys, Dim::kNone}
                                        : kForEachPair;
  }
  Shape shape() const {
    const AttentionProblem& p = inputs_.p;
    switch (input_) {
      case Input::kQ: return p.lse_shape();
      case Input::kK: return {p.k.batch(), p.k.heads(), p.k.rows(), 1};
      case Input::kElementOfK: return p.k.shape();
      case Input::kBias: return p.bias.shape();
      case Input::kMask: break;
    }
    return p.mask.shape();
  }

  Index wanted(const TracedPair& pair) const {
    const auto& [b, h, i, n] = pair.at;
    const Shape& own = offsets_.extent.shape;
    if (input_ == Input::kElementOfK)
      return offset_in(own, {b, h / inputs_.p.group(), n, channel_of(b, h, i)});
    return offset_in(own, input_ == Input::kK ? Shape{b, h / inputs_.p.group(), n, 0}
                                              : Shape{b % own[0], h % own[1], i, n % own[3]});
  }
  Index channel_of(Index b, Index h, Index i) const {
    return codes_[-2][b][h][i].below(inputs_.p.k.columns());
  }
  uint32_t code_of(Index offset) const { return static_cast<uint32_t>(codes_[-1][offset].bits()); }
  bool has_code(const TracedPair& pair, Index offset) const {
    return (code_of(offset) & pair.known) == pair.bits;
  }

  void set_bit(int bit) {
    AttentionProblem& p = inputs_.p;
    const auto is_set = [&](Index offset) { return (code_of(offset) >> bit & 1) != 0; };
    const auto set_last_channel = [](Tensor<float>& tensor, const std::function<float(Index row)>& value) {
      for (Index row = 0; row * tensor.columns() < std::ssize(tensor.values()); ++row)
        tensor.values()[(row + 1) * tensor.columns() - 1] = value(row);
    };
    const float gain = inputs_.gain;
    if (input_ == Input::kQ) {
      set_last_channel(p.q, [&](Index row) { return is_set(row) ? gain : -gain; });
      set_last_channel(p.k, [&](Index row) { return static_cast<float>(row % p.k.rows() % 2); });
    } else if (input_ == Input::kK) {
      set_last_channel(p.q, [&](Index) { return gain; });
      set_last_channel(p.k, [&](Index row) { return is_set(row) ? 1.0F : 0.0F; });
    }
    if (input_ == Input::kElementOfK) {
      for_each_row(p.q.shape(), [&](Index b, Index h, Index i) { p.q(b, h, i, channel_of(b, h, i)) = gain; });
      for (Index n = 0; n < std::ssize(p.k.values()); ++n) p.k.values()[n] = is_set(n) ? 1 : 0;
    }
    for (Index n = 0; input_ == Input::kBias && n < std::ssize(p.bias.values()); ++n)
      p.bias.values()[n] = is_set(n) ? 1.5F : 0;
    for (Index n = 0; input_ == Input::kMask && n < std::ssize(p.mask.values()); ++n)
      p.mask.values()[n] = is_set(n) ? 1 : 0;
  }

  void note_bit(int bit, const Tensor<float>& weights) {
    Tensor<float> middles({weights.batch(), weights.heads(), weights.rows(), 1});
    for_each_row(weights.shape(), [&](Index b, Index h, Index i) {
      float low = kInfinity, high = 0;
      for (Index n = 0; n < weights.columns(); ++n) {
        if (visible_(b, h, i, n) == 0) continue;
        low = std::min(low, weights(b, h, i, n));
        high = std::max(high, weights(b, h, i, n));
      }
      middles(b, h, i, 0) = input_ == Input::kMask         ? 0
                            : high > 1.5F * low && low > 0 ? (low + high) / 2
                                                           : NAN;
    });
    for (auto& [at, bits, known] : pairs_) {
      const float middle = middles(at[0], at[1], at[2], 0);
      known |= (std::isnan(middle) ? 0U : 1U) << bit;
      bits |= (weights(at[0], at[1], at[2], at[3]) > middle ? 1U : 0U) << bit;
    }
  }

  TraceInputs inputs_;
  Input input_;
  Quantity offsets_;
  const Draw codes_{0, Stream::kRows};
  Tensor<uint8_t> visible_;
  std::vector<TracedPair> pairs_;
};

// Makes some queries attend to one key alone, each by a channel of K of its own, and returns those pairs.
std::vector<Shape> place_needles(TraceInputs& inputs, const Tensor<uint8_t>& visible, const Draw& draw,
                                 Index first_channel) {
  AttentionProblem& p = inputs.p;
  for (Tensor<float>* tensor : {&p.q, &p.k}) std::ranges::fill(tensor->values(), 0.0F);
  std::vector<Shape> needles;
  for_each_row({p.k.batch(), p.k.heads(), p.k.columns(), 1}, [&](Index b, Index kv_head, Index c) {
    const Index rows = p.group() * p.q.rows(),
                row = (draw[b][kv_head].below(rows) + c * std::max<Index>(1, rows / p.k.columns())) % rows;
    const Index h = kv_head * p.group() + row / p.q.rows(), i = row % p.q.rows();
    Index n = draw[b][h][i].below(p.k.rows());
    for (Index tries = 0; tries < 64 && visible(b, h, i, n) == 0; ++tries)
      n = draw[b][h][i][tries].below(p.k.rows());
    if (c >= rows || visible(b, h, i, n) == 0) return;
    const Index channel = (c + first_channel) % p.k.columns();
    p.q(b, h, i, channel) = inputs.gain;
    p.k(b, kv_head, n, channel) = 16;
    needles.push_back({b, h, i, n});
  });
  return needles;
}

// Such a query returns the elements of V that were used for its key. Each call shows one digit of their
// random codes.
std::optional<Quantity> trace_value_elements(Runner& runner, const AttentionEvidence& piece) {
  constexpr int kDigits = 13, kRounds = 2;
  TraceInputs inputs(piece);
  AttentionProblem& p = inputs.p;
  Quantity offsets = offset_quantity(piece.subject, kLikeV, p.v.shape());
  const auto code_of = [](Index offset) {
    return Draw(0, Stream::kV)[offset].bits() % (uint64_t{1} << 3 * kDigits);
  };
  std::unordered_map<uint64_t, Index> owners;
  for (Index offset = 0; offset < std::ssize(p.v.values()); ++offset) owners.emplace(code_of(offset), offset);
  const Index channels = p.v.columns();
  for (int round = 0; round < kRounds; ++round) {
    const std::vector<Shape> needles =
        place_needles(inputs, visibility(p), Draw(0, Stream::kRows), round * (p.k.columns() / 3 + 1));
    std::vector<double> codes(needles.size() * channels);
    for (int digit = 0; digit < kDigits; ++digit) {
      // Every type holds 1 to 8.
      for (Index n = 0; n < std::ssize(p.v.values()); ++n)
        p.v.values()[n] = static_cast<float>(1 + (code_of(n) >> 3 * digit) % 8);
      const Tensor<float> out = runner.attention(inputs.c, p).results.out;
      for (Index n = 0; n < std::ssize(codes); ++n) {
        const auto& [b, h, i, key] = needles[n / channels];
        codes[n] += std::ldexp(std::round(out(b, h, i, n % channels)) - 1, 3 * digit);
      }
    }
    for (Index n = 0; n < std::ssize(codes); ++n) {
      const auto& [b, h, i, key] = needles[n / channels];
      const auto owner =
          codes[n] >= 0 && codes[n] < 0x1p40 ? owners.find(static_cast<uint64_t>(codes[n])) : owners.end();
      offsets.readings.push_back({{{b, h / p.group(), key, n % channels}, i},
                                  owner != owners.end() ? static_cast<double>(owner->second) : -1,
                                  0});
    }
  }
  // A fault in q.k would pick other keys by other channels.
  const std::span all(offsets.readings);
  const bool is_steady = std::ranges::equal(all.first(all.size() / 2), all.last(all.size() / 2), {},
                                            &Reading::used, &Reading::used);
  return is_steady ? std::optional(offsets) : std::nullopt;
}

// The same for whole rows, with more keys.
std::optional<Quantity> trace_values(Runner& runner, const AttentionEvidence& piece) {
  constexpr Index kMostCalls = 64, kFirstCalls = 20, kEnoughReadings = 1500;
  TraceInputs inputs(piece);
  AttentionProblem& p = inputs.p;
  p.v = normal_tensor(p.v.shape(), Draw(0, Stream::kV));
  for (float& value : p.v.values()) value = round_to(DType::kE5m2, std::round(3 * value));
  const Tensor<uint8_t> visible = visibility(p);
  Quantity offsets = offset_quantity(piece.subject, {Dim::kBatch, Dim::kKvHeads, Dim::kKeys, Dim::kNone},
                                     {p.v.batch(), p.v.heads(), p.v.rows(), 1});
  const Index channels = p.v.columns();
  bool differs = false;
  Index unsteady = 0;
  for (Index call = 0; call % 2 == 1 || (call < (differs ? kMostCalls : kFirstCalls) &&
                                         std::ssize(offsets.readings) < kEnoughReadings);
       ++call) {
    const std::vector<Shape> needles =
        place_needles(inputs, visible, Draw(call / 2, Stream::kRows), call % 2 * (p.k.columns() / 3 + 1));
    const Tensor<float> out = runner.attention(inputs.c, p).results.out;
    Reading* earlier =
        call % 2 == 1 ? offsets.readings.data() + offsets.readings.size() - needles.size() : nullptr;
    for (const auto& [b, h, i, n] : needles) {
      const auto holds = [&, got = out.row(b, h, i)](Index row) {
        return std::equal(got, got + channels, &p.v.values()[row * channels],
                          [](float x, float y) { return std::abs(x - y) < 0.25F; });
      };
      const Shape own{b, h / p.group(), n, 0};
      Index row = offsets.extent.offset_of(own);
      if (!holds(row)) {
        for (row = std::ssize(offsets.right.values()) - 1; row >= 0 && !holds(row);) --row;
        differs = differs || row >= 0;
      }
      if (earlier == nullptr) {
        offsets.readings.push_back({{own, i}, static_cast<double>(row), 0});
      } else if (std::exchange(earlier, earlier + 1)->used != static_cast<double>(row) &&
                 ++unsteady > std::ssize(offsets.readings) / 8) {
        return std::nullopt;
      }
    }
  }
  return differs ? std::optional(offsets) : std::nullopt;
}

// If all keys have the same V, the scores do not matter. Each call shows one digit of its channel.
std::optional<Quantity> trace_value_channels(Runner& runner, const AttentionEvidence& piece) {
  constexpr int kDigits = 4;
  AttentionProblem p = TraceInputs(piece).p;
  const Tensor<uint8_t> empty = empty_rows(p);
  const Index channels = p.v.columns(), row = std::ranges::find(empty.values(), 0) - empty.values().begin();
  if (row == std::ssize(empty.values()) || piece.subject.v_in_k) return std::nullopt;
  Quantity offsets = offset_quantity(piece.subject, {Dim::kNone, Dim::kNone, Dim::kNone, Dim::kValueChannels},
                                     {1, 1, 1, channels});
  for (Index c = 0; c < channels; ++c) offsets.readings.push_back({{{0, 0, 0, c}}, 0, 0});
  for (int digit = 0; digit < kDigits; ++digit) {
    for (Index n = 0; n < std::ssize(p.v.values()); ++n)
      p.v.values()[n] = static_cast<float>(1 + (n % channels >> 3 * digit) % 8);
    const Tensor<float> out = runner.attention(piece.subject, p).results.out;
    for (Index c = 0; c < channels; ++c) {
      const double got = out.values()[row * channels + c];
      if (!(std::abs(got - std::clamp(std::round(got), 1.0, 8.0)) < 0.2)) return std::nullopt;
      offsets.readings[c].used += std::ldexp(std::round(got) - 1, 3 * digit);
    }
  }
  return std::ranges::max(offsets.readings, {}, &Reading::used).used < static_cast<double>(channels)
             ? std::optional(offsets)
             : std::nullopt;
}

// Most of the wrong readings name an element.
bool is_legible(const Quantity& offsets) {
  Index named = 0, others = 0;
  for (const Reading& reading : offsets.readings) {
    if (reading.used != static_cast<double>(offsets.extent.offset_of(reading.of.at)))
      ++(reading.used >= 0 ? named : others);
  }
  return named > 0 && 2 * named >= others;
}

Statement traced(const char* name, std::span<const AttentionEvidence> pieces,
                 const std::function<std::optional<Quantity>(const AttentionEvidence&)>& trace) {
  std::vector<Quantity> all;
  int blank = 0;
  for (const AttentionEvidence& piece : pieces) {
    std::optional<Quantity> offsets = trace(piece);
    // Where few elements are misread, a piece may show none.
    if (!offsets && ++blank < 3) continue;
    if (!offsets || !is_legible(*offsets)) break;
    all.push_back(std::move(*offsets));
  }
  return all.empty() ? Statement() : difference_of_offsets(name, all);
}

// The channel of K that each one of Q meets, and the factor on their product.
std::optional<std::pair<Quantity, Quantity>> read_channels(Runner& runner, const AttentionEvidence& piece) {
  constexpr Index kFewestKeys = 8, kMostRounds = 40;
  TraceInputs inputs(piece);
  AttentionProblem& p = inputs.p;
  p.k = normal_tensor(p.k.shape(), Draw(0, Stream::kK));
  for (float& value : p.k.values()) value = std::clamp(std::round(value), -2.0F, 2.0F);
  const Tensor<uint8_t> visible = visibility(p);
  // V's channels of K hold the probe's own V.
  const Index first = piece.subject.v_in_k ? p.v.columns() : 0, count = p.k.columns() - first;
  const Dims dims{Dim::kNone, Dim::kNone, Dim::kNone, Dim::kChannels};
  Quantity partners = offset_quantity(piece.subject, dims, {1, 1, 1, p.k.columns()});
  Quantity factors(piece.subject, dims, Tensor<double>(partners.right.shape(), 1));
  factors.beside({"tensor"_id, "scale"}, [&](const Shape&) { return p.scale; });
  factors.beside_scales(p);
  const double noise = readback_noise(piece);
  for (Index row = 0, round = 0; row < 2 * count && round < kMostRounds; ++round) {
    std::ranges::fill(p.q.values(), 0.0F);
    std::vector<Shape> rows;
    for_each_row(p.q.shape(), [&](Index b, Index h, Index i) {
      if (std::count(visible.row(b, h, i), visible.row(b, h, i) + p.k.rows(), 1) < kFewestKeys) return;
      rows.push_back({b, h, i, first + row++ % count});
      p.q(b, h, i, rows.back()[3]) = inputs.gain / 4;
    });
    const std::optional<Tensor<float>> weights =
        rows.empty() ? std::nullopt : read_weights(runner, inputs.c, p, 1);
    if (!weights) return std::nullopt;
    for (const Shape& at : rows) {
      // The factor under which that channel of K accounts for the row's weights.
      const auto factor_with = [&](Index channel) -> std::optional<double> {
        std::vector<std::pair<double, double>> steps;
        for (Index n = 0; n < p.k.rows(); ++n) {
          if (visible(at[0], at[1], at[2], n) != 0)
            steps.emplace_back(p.scale * inputs.gain / 4 * p.k(at[0], at[1] / p.group(), n, channel),
                               std::log((*weights)(at[0], at[1], at[2], n)));
        }
        const auto [x0, y0] = std::ranges::max(steps, {}, &std::pair<double, double>::second);
        std::erase_if(steps,
                      [&](const auto& step) { return step.second < (p.dtype == DType::kFp16 ? -9 : -60); });
        LeastSquares fit;
        for (const auto& [x, y] : steps) fit.add(y - y0, x - x0, 1);
        for (const auto& [x, y] : steps) {
          if (!(std::abs(y - y0 - fit.multiple() * (x - x0)) <= 3 * noise)) return std::nullopt;
        }
        return fit.length > 0 ? std::optional(fit.multiple()) : std::nullopt;
      };
      Index channel = at[3];
      for (Index other = 0; other < p.k.columns() && !factor_with(channel); ++other) {
        if (std::abs(factor_with(other).value_or(0) - 1) < 0.1) channel = other;
      }
      const std::optional<double> factor = factor_with(channel);
      if (!factor) return std::nullopt;
      partners.readings.push_back({{{0, 0, 0, at[3]}}, static_cast<double>(channel), 0});
      factors.readings.push_back({{{0, 0, 0, at[3]}}, *factor, 6 * noise * std::max(1.0, std::abs(*factor))});
    }
  }
  return std::pair(std::move(partners), std::move(factors));
}

}  // namespace

Statement trace_mask(Runner& runner, std::span<const AttentionEvidence> pieces) {
  if (pieces.empty() || pieces.front().subject.mask == Mask::kNone || pieces.front().subject.shared_rows)
    return {};
  return traced("mask", pieces, [&](const AttentionEvidence& piece) {
    return BitTrace(piece, BitTrace::Input::kMask).read(runner);
  });
}

Diagnosis trace_inputs(Runner& runner, std::span<const AttentionEvidence> pieces) {
  constexpr Index kFewestChannels = 6;
  const auto by_bits = [&](const char* name, BitTrace::Input input) {
    return traced(name, pieces,
                  [&](const AttentionEvidence& piece) { return BitTrace(piece, input).read(runner); });
  };
  if (pieces.empty()) return {};
  const Case& c = pieces.front().subject;
  const auto in_values = [&](std::optional<Quantity> (*trace)(Runner&, const AttentionEvidence&)) {
    return traced("v-or-out", pieces.first(std::min<size_t>(pieces.size(), 6)),
                  [&](const AttentionEvidence& piece) { return trace(runner, piece); });
  };
  // The other traces read their weights through V's channels.
  if (const Statement channels = in_values(trace_value_channels)) {
    const Statement elements = in_values(trace_value_elements);
    return elements ? elements : channels;
  }
  if (c.bias != Bias::kNone && !c.shared_rows) {
    if (const Statement bias = by_bits("bias", BitTrace::Input::kBias)) return bias;
  }
  if (c.v_in_k && c.v_head_dim == c.head_dim) return {};
  const Statement values =
      c.v_in_k || c.v_head_dim < kFewestChannels
          ? Statement()
          : traced("v", pieces, [&](const AttentionEvidence& piece) { return trace_values(runner, piece); });
  // The trace of V relies on a right K, so without one it takes equal scores to tell that V is right.
  const bool is_k_alone =
      values || passes_after(runner, pieces.first(1), [](AttentionProblem& p) { p = with_equal_scores(p); });
  // K is read back through V and out, so a fault in those would show in it too.
  const Statement keys = !is_k_alone && has_right_lse(runner, pieces.first(1))
                             ? Statement()
                             : by_bits(is_k_alone ? "k" : "key-met", BitTrace::Input::kK);
  if (!values && !keys) {
    const Statement queries = by_bits("q-or-out", BitTrace::Input::kQ);
    return queries || c.v_in_k ? queries : in_values(trace_value_elements);
  }
  // A query that gets another's Q finds that one's key, and so its V.
  if (const Statement queries = values && !keys ? by_bits("q-or-out", BitTrace::Input::kQ) : Statement())
    return queries;
  if (!values || !keys) return values ? values : keys;
  // Both show where a key's K goes with another's V. Equal scores tell whether the rows of V are the right
  // ones.
  const std::optional<ObservedMask> mask = observe_mask(runner, pieces.front());
  if (!mask || mask->visible != visibility(pieces.front().problem)) return values;
  Diagnosis found = keys;
  found.lines = {{"either"_id, keys}, {"or"_id, values}};
  return found;
}

Statement trace_channels(Runner& runner, std::span<const AttentionEvidence> pieces) {
  std::vector<Quantity> partners, factors;
  for (const AttentionEvidence& piece : pieces) {
    auto read = read_channels(runner, piece);
    if (!read) continue;
    partners.push_back(std::move(read->first));
    factors.push_back(std::move(read->second));
  }
  if (2 * partners.size() <= pieces.size()) {
    return pieces.empty() || pieces.front().subject.v_in_k
               ? Statement()
               : traced("k-in-dot", pieces.first(std::min<size_t>(pieces.size(), 6)),
                        [&](const AttentionEvidence& piece) {
                          return BitTrace(piece, BitTrace::Input::kElementOfK).read(runner);
                        });
  }
  Statement found = difference_of_offsets("k-in-dot", partners);
  if (!found) found = difference("channel-product", factors);
  return found && pieces.front().subject.v_in_k ? Statement("beyond-v"_id, found) : found;
}

}  // namespace attncheck
