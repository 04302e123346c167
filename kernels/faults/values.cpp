// Too little range or precision.
#include <algorithm>

#include "kernels/faults/faults.hpp"
#include "kernels/variants/narrowing.hpp"
#include "kernels/variants/tf32.hpp"

namespace attncheck::kernels {
namespace {

struct Bf16Accumulator : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Flash::accumulate(query, head, tile, scores, running);
    if (query.call.q.dtype == ATTNCHECK_BF16) round_each(ATTNCHECK_BF16, running.out);
  }
};

struct NarrowRowSum : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    Flash::accumulate(query, head, tile, scores, running);
    running.sum = as_operand(query.call, running.sum);
  }
};

struct NarrowDqAccumulator : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    round_each(query.call.q.dtype, gradient.dq);
  }
};

float truncated_to_bf16(float value) {
  return from_bf16(static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16));
}

struct StoresTruncate : Flash {
  void store_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                 std::span<const float> row) const override {
    std::vector<float> converted(row.begin(), row.end());
    if (tensor.dtype == ATTNCHECK_BF16) std::ranges::transform(row, converted.begin(), truncated_to_bf16);
    Flash::store_row(tensor, b, h, i, converted);
  }
};

struct OperandsTruncated : Flash {
  float as_operand(const Call& call, float value) const override {
    return call.q.dtype == ATTNCHECK_BF16 ? truncated_to_bf16(value) : Flash::as_operand(call, value);
  }
};

struct Fp16SubnormalsFlushed : Flash {
  float as_operand(const Call& call, float value) const override {
    return call.q.dtype == ATTNCHECK_FP16 && std::abs(value) < 0x1p-14F ? 0 : Flash::as_operand(call, value);
  }
};

struct ScaleNarrowed : Flash {
  float scale(const Call& call) const override { return rounded(call.q.dtype, call.scale); }
};

struct LseNarrowedInBackward : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.lse = as_operand(query.call, gradient.lse);
    return gradient;
  }
};

struct AlibiDistanceNarrowed : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const auto distance = static_cast<float>(std::abs(query.position - key_position(call, n)));
    return load_element(call.alibi_slopes, query.h) * rounded(call.q.dtype, distance);
  }
};

struct ShortLog2e : Flash {
  float exponential(float x) const override { return std::exp2(x * 1.4426F); }
};

struct SumPlusEpsilon : Flash {
  void finish(const Query& query, Running& running) const override {
    running.sum += 1e-5F;
    Flash::finish(query, running);
  }
};

struct MaxStartsAtZero : Flash {
  Running start(const Call& call) const override {
    Running running = Flash::start(call);
    running.max = 0;
    return running;
  }
};

struct FiniteMaskValue : Flash {
  float hidden_score() const override { return -1e4F; }
  // A row that met no other score is still known to be empty.
  void finish(const Query& query, Running& running) const override {
    if (running.max == hidden_score()) running = start(query.call);
    Flash::finish(query, running);
  }
};

struct MaxBeforeScale : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    const Call& call = query.call;
    const bool plain = call.softcap == 0 && !present(call.bias) && !present(call.alibi_slopes);
    if (!plain) return Flash::attend_tile(query, head, tile, scores, running);
    float largest = kMinusInfinity;
    scores.assign(static_cast<size_t>(tile.end - tile.first), hidden_score());
    for (int64_t n = tile.first; n < tile.end; ++n) {
      if (!sees(query, n)) continue;
      const float product = dot(query.q, head.k[n]);
      largest = std::max(largest, product);
      scores[n - tile.first] = score(query, n, product);
    }
    if (largest != kMinusInfinity) raise_max(running, scale(call) * largest);
    accumulate(query, head, tile, scores, running);
  }
};

struct LazyRescaleOverflows : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (tile_max - running.max > 16) Flash::raise_max(running, tile_max);
  }
};

struct SmallRescaleSkipped : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (tile_max - running.max > 1.0F / 64) return Flash::raise_max(running, tile_max);
    running.max = std::max(running.max, tile_max);
  }
};

struct FaintTilesSkipped : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    if (std::ranges::max(scores) > running.max - 12) Flash::accumulate(query, head, tile, scores, running);
  }
};

struct TanhOverflows : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    if (call.softcap == 0) return Flash::score(query, n, dot);
    const float grown = std::expm1(2 * scale(call) * dot / call.softcap);
    float value = call.softcap * (grown / (grown + 2));
    if (present(call.bias)) value += bias(query, n);
    if (present(call.alibi_slopes)) value -= alibi(query, n);
    return value;
  }
};

// The zero keys that fill the last tile add 0 * dS to dQ, which does no harm while exp(-LSE) is finite.
struct PadKeysOverflowInBackward : Flash {
  void differentiate_tile(const Query& query, const KvHead& head, KeyTile tile, QueryGradient& gradient,
                          KvHead& sums) const override {
    Flash::differentiate_tile(query, head, tile, gradient, sums);
    if (tile.end - tile.first == key_tile() || gradient.lse == kMinusInfinity) return;
    const float ds = exponential(0 - gradient.lse) * (0 - gradient.delta);
    add_scaled(gradient.dq, ds, std::vector<float>(gradient.dq.size()));
  }
};

struct DeltaMissingFromDk : Flash {
  void add_pair(const Query& query, const KvHead& head, const Pair& pair, QueryGradient& gradient,
                KvHead& sums) const override {
    add_scaled(gradient.dq, score_gradient(query, gradient, pair), head.k[pair.n]);
    add_scaled(sums.k[pair.n], as_operand(query.call, pair.p * pair.dp * score_slope(query, pair.dot)),
               query.q);
    add_scaled(sums.v[pair.n], as_operand(query.call, pair.p), gradient.d_out);
  }
};

// The epilogue stages the accumulator in shared memory, and divides on the way out.
struct OutputNarrowedBeforeDivision : Flash {
  void finish(const Query& query, Running& running) const override {
    for (float& value : running.out) value = rounded(query.call.out.dtype, value);
    Flash::finish(query, running);
  }
};

// A persistent block clears its sums for the next queries, but not its maxima. Any maximum gives the same
// softmax until the weights underflow.
struct MaximumKeptBetweenBlocks : Flash {
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
    const std::vector<KeyTile> tiles = key_tiles(call);
    std::vector<float> maxima(static_cast<size_t>(query_tile()), kMinusInfinity), scores;
    for (int64_t i = 0; i < call.q.shape[2]; ++i) {
      const Query query = load_query(call, b, h, i);
      Running running = start(call);
      running.max = maxima[i % query_tile()];
      for (const KeyTile& tile : tiles) {
        if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
      }
      maxima[i % query_tile()] = running.max;
      finish(query, running);
    }
  }
};

}  // namespace

void add_value_faults(Catalogue& catalogue) {
  catalogue.add(
      cpu_listing<Bf16Accumulator>("bf16-accumulator", "with BF16 inputs, O is kept in BF16 between tiles"));
  catalogue.add(
      cpu_listing<NarrowRowSum>("narrow-row-sum", "the row sum is kept in the input type between tiles"));
  catalogue.add(cpu_listing<NarrowDqAccumulator>("narrow-dq-accumulator",
                                                 "dQ is kept in the input type between tiles"));
  catalogue.add(
      cpu_listing<ForwardOnly<StoresTruncate>>("output-truncated", "O is truncated to BF16, not rounded"));
  catalogue.add(cpu_listing<BackwardOnly<StoresTruncate>>(
      "gradients-truncated", "the gradients are truncated to BF16, not rounded"));
  catalogue.add(
      cpu_listing<ForwardOnly<OperandsTruncated>>("p-truncated", "P is truncated to BF16, not rounded"));
  catalogue.add(cpu_listing<Fp16SubnormalsFlushed>(
      "fp16-subnormals-flushed", "P and dS below FP16's smallest normal number become zero"));
  catalogue.add(cpu_listing<Tf32<rounded_to_tf32>>("undeclared-tf32",
                                                   "float32 products run in TF32, which is not declared"));
  catalogue.add(cpu_listing<ScaleNarrowed>("scale-narrowed", "the scale is converted to the input type"));
  catalogue.add(cpu_listing<LseNarrowedInBackward>("backward-lse-narrowed",
                                                   "the backward pass reads LSE through the input type"));
  catalogue.add(cpu_listing<AlibiDistanceNarrowed>(
      "alibi-distance-narrowed",
      "ALiBi's distance is converted to the input type, which is inexact for far keys"));
  catalogue.add(cpu_listing<ShortLog2e>("short-log2e", "exp2 is fed with log2(e) cut to 1.4426"));
  catalogue.add(cpu_listing<SumPlusEpsilon>("sum-plus-epsilon",
                                            "1e-5 is added to the row sum to avoid dividing by zero"));
  catalogue.add(cpu_listing<MaxStartsAtZero>(
      "max-starts-at-zero", "the running maximum starts at 0, so rows of very negative scores underflow"));
  catalogue.add(cpu_listing<FiniteMaskValue>(
      "finite-mask-value", "hidden keys get a score of -10,000, which outweighs visible scores below it"));
  catalogue.add(cpu_listing<MaxBeforeScale>(
      "max-before-scale", "the maximum is taken before scaling, so a negative scale makes it the minimum"));
  catalogue.add(cpu_listing<LazyRescaleOverflows>(
      "lazy-rescale-overflows", "weights may grow to exp(16) before a rescale, which FP16 cannot hold"));
  catalogue.add(cpu_listing<SmallRescaleSkipped>(
      "small-rescale-skipped",
      "a rise of the maximum by under 1/64 is recorded, but the sums are not rescaled"));
  catalogue.add(cpu_listing<FaintTilesSkipped>(
      "faint-tiles-skipped", "a tile whose scores are all 12 below the maximum is skipped"));
  catalogue.add(cpu_listing<TanhOverflows>(
      "tanh-overflows", "the softcap's tanh is a quotient of exponentials, which is NaN for large scores"));
  catalogue.add(cpu_listing<PadKeysOverflowInBackward>(
      "backward-pad-keys-overflow",
      "the last tile's zero keys get the weight exp(-LSE), which overflows and makes dQ NaN"));
  catalogue.add(cpu_listing<DeltaMissingFromDk>("delta-missing-from-dk", "dK's copy of dS lacks Delta"));
  catalogue.add(
      cpu_listing<OutputNarrowedBeforeDivision>("output-narrowed-before-division",
                                                "O's sums are converted to its type before the division by "
                                                "the row sum, which rounds twice and overflows in FP16"));
  catalogue.add(
      cpu_listing<MaximumKeptBetweenBlocks>("maximum-kept-between-blocks",
                                            "query i starts from the running maximum of query i - 32, so its "
                                            "weights underflow when its scores are far lower"));
}

}  // namespace attncheck::kernels
