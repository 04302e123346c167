// The same roundings as the CPU kernel, in another order.
#include <algorithm>
#include <numbers>

#include "kernels/variants/row_by_row.hpp"
#include "kernels/variants/variants.hpp"

namespace attncheck::kernels {
namespace {

using std::numbers::ln2_v;
using std::numbers::log2e_v;

template <int64_t kQueries, int64_t kKeys>
struct Tiles : Flash {
  int64_t query_tile() const override { return kQueries; }
  int64_t key_tile() const override { return kKeys; }
};

struct ReversedKeys : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    std::ranges::reverse(tiles);
    return tiles;
  }
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    for (int64_t n = tile.end - 1; n >= tile.first; --n)
      Flash::accumulate(query, head, {n, n + 1}, scores.subspan(n - tile.first, 1), running);
  }
};

struct Scalar : Tiles<1, 1> {
  float dot(std::span<const float> a, std::span<const float> b) const override {
    float sum = 0;
    for (size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
    return sum;
  }
};

// Weights may grow to 256 before the sums are rescaled, which every input type can hold.
struct LazyRescale : Tiles<32, 16> {
  void raise_max(Running& running, float tile_max) const override {
    if (tile_max - running.max > 8 * ln2_v<float>) Flash::raise_max(running, tile_max);
  }
};

struct LateExp2 : Flash {
  float exponential(float x) const override { return std::exp2(x * log2e_v<float>); }
};

// Scores are in units of log(2). A bias near the lowest float would overflow in those, so with a bias the
// change of base waits until the maximum has been subtracted.
struct FoldedExp2 : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    return present(call.bias) ? with_bias.forward(call, context) : Flash::forward(call, context);
  }
  void backward(const Call& call, attncheck_context& context) const override {
    return present(call.bias) ? with_bias.backward(call, context) : Flash::backward(call, context);
  }
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    const bool capped = call.softcap > 0;
    const float factor = log2e_v<float> * (capped ? call.softcap : call.scale);
    const float value = factor * (capped ? std::tanh(dot * (call.scale / call.softcap)) : dot);
    return present(call.alibi_slopes) ? value - log2e_v<float> * alibi(query, n) : value;
  }
  float sink(const Query& query) const override { return log2e_v<float> * Flash::sink(query); }
  float exponential(float x) const override { return std::exp2(x); }
  float log_sum_exp(const Running& running) const override {
    return (running.max + std::log2(running.sum)) * ln2_v<float>;
  }
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    gradient.lse *= log2e_v<float>;
    return gradient;
  }

  LateExp2 with_bias;
};

}  // namespace

void add_schedule_variants(Catalogue& catalogue) {
  catalogue.add(attention_variant<Flash>("stepwise", "one key at a time: the kernel that the faults change"));
  catalogue.add(attention_variant<Tiles<7, 5>>("small-tiles", "tiles of 7 queries and 5 keys"));
  catalogue.add(attention_variant<Tiles<128, 176>>("large-tiles", "tiles of 128 queries and 176 keys"));
  catalogue.add(
      attention_variant<SplitKv>("split-kv", "up to four splits of the keys, merged by LSE in float32"));
  catalogue.add(attention_variant<ReversedKeys>("reversed-keys", "the keys are visited from last to first"));
  catalogue.add(
      attention_variant<Scalar>("scalar", "one key at a time, and one channel at a time without FMA"));
  catalogue.add(attention_variant<LazyRescale>("lazy-rescale",
                                               "the sums are rescaled only once a weight would pass 256"));
  catalogue.add(attention_variant<FoldedExp2>("exp2", "exp2, with log2(e) folded into the scale"));
}

}  // namespace attncheck::kernels
