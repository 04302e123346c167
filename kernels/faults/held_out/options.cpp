// Held-out faults in masks and options.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The distance is taken as key minus query, which a symmetric window does not show.
struct WindowSidesSwapped : Launcher {
  Call arguments(Call call) const override {
    if (call.causal == 0) std::swap(call.window_left, call.window_right);
    return call;
  }
};

struct CausalWithExceptions : Flash {
  virtual bool escapes(const Query& query) const = 0;

  Interval reach(const Query& query) const override {
    if (query.call.causal == 0 || !escapes(query)) return Flash::reach(query);
    Call open = query.call;
    open.causal = 0;
    return Flash::reach({open, query.b, query.h, query.i, query.position});
  }
};

struct PrefixTestedOnQuery : CausalWithExceptions {
  bool escapes(const Query& query) const override {
    return query.call.prefix > 0 && query.position < query.call.prefix;
  }
};

struct CausalCompareUnsigned : CausalWithExceptions {
  bool escapes(const Query& query) const override { return query.position < 0; }
};

// The mask is made from two ranges that take Q's type by default.
struct CausalCompareInQType : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    const Call& call = query.call;
    if (call.causal == 0) return keys;
    const auto narrowed = [&](int64_t position) {
      return rounded(call.q.dtype, static_cast<float>(position));
    };
    Call open = call;
    open.causal = 0;
    const int64_t limit = Flash::reach({open, query.b, query.h, query.i, query.position}).highest;
    // Past FP16's range every position is infinite.
    if (std::isinf(narrowed(query.position)) && query.position > 0) keys.highest = limit;
    while (keys.highest < limit && narrowed(keys.highest + 1) <= narrowed(query.position)) ++keys.highest;
    return keys;
  }
};

// The tiles that need no causal mask have a loop of their own, and the softcap was added only to the other.
struct UnmaskedLoopWithoutSoftcap : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    const int64_t first_position = query.position - query.i % query_tile();
    const bool is_plain = call.causal != 0 && !present(call.kv_positions);
    if (call.softcap == 0 || !is_plain || round_up(n + 1, key_tile()) > first_position)
      return Flash::score(query, n, dot);
    return scale(call) * dot + (present(call.bias) ? bias(query, n) : 0) -
           (present(call.alibi_slopes) ? alibi(query, n) : 0);
  }
};

struct ValuePointerStartsAtZero : Flash {
  void accumulate(const Query& query, const KvHead& head, KeyTile tile, std::span<const float> scores,
                  Running& running) const override {
    const Call& call = query.call;
    int64_t skipped = 0;
    if (call.window_left >= 0 && !present(call.kv_positions)) {
      const int64_t first_key = query.position - query.i % query_tile() - call.window_left;
      skipped = std::max<int64_t>(0, first_key) / key_tile() * key_tile();
    }
    Flash::accumulate(query, head, {tile.first - skipped, tile.end - skipped}, scores, running);
  }
};

}  // namespace

void add_held_out_option_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<WindowSidesSwapped>(
      "window-sides-swapped", "without a causal mask, the window's left and right sides are swapped"));
  catalogue.add(cpu_listing<PrefixTestedOnQuery>("prefix-tested-on-query",
                                                 "the prefix is compared with the query's position and not "
                                                 "the key's, so queries inside it see all later keys"));
  catalogue.add(cpu_listing<CausalCompareUnsigned>("causal-compare-unsigned",
                                                   "the causal mask compares unsigned positions, so queries "
                                                   "before the first key see every key, and not none"));
  catalogue.add(cpu_listing<CausalCompareInQType>(
      "causal-compare-in-q-type",
      "the causal mask compares positions in Q's type, so from 256 in BF16 and 2,048 in FP16 a query sees "
      "the later keys that round to its position"));
  catalogue.add(cpu_listing<ForwardOnly<UnmaskedLoopWithoutSoftcap>>(
      "unmasked-loop-without-softcap",
      "the causal forward pass leaves the softcap out in the tiles of 64 keys that lie wholly before a block "
      "of 32 queries"));
  catalogue.add(cpu_listing<ForwardOnly<ValuePointerStartsAtZero>>(
      "v-pointer-starts-at-zero",
      "when a left window skips tiles of 64 keys, the forward pass advances K's pointer but not V's, so "
      "weights meet the values of earlier keys"));
}

}  // namespace attncheck::kernels
