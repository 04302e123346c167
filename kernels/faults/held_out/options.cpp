// Held-out faults in options and masks.
#include <algorithm>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

struct PrefixJoinedByAnd : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    if (query.call.causal != 0 && query.call.prefix > 0)
      keys.highest = std::min({keys.highest, query.position, query.call.prefix - 1});
    return keys;
  }
};

// The launcher was meant to fold 1 / softcap into the scale.
struct SoftcapArgumentNotDivided : Launcher {
  Call arguments(Call call) const override {
    if (call.softcap > 0) call.scale *= call.softcap;
    return call;
  }
};

// Padding on the right is taken to lie in every query's future.
struct CausalDropsKvLens : Launcher {
  Call arguments(Call call) const override {
    if (call.causal != 0) call.kv_lens = {};
    return call;
  }
};

// One flag turns on the tests of both sides.
struct OpenRightWindowUsedAsNumber : Flash {
  Interval reach(const Query& query) const override {
    const Call& call = query.call;
    Interval keys = Flash::reach(query);
    if (call.causal == 0 && call.window_left >= 0)
      keys.highest = std::min(keys.highest, query.position + call.window_right);
    return keys;
  }
};

}  // namespace

void add_held_out_option_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<PrefixJoinedByAnd>(
      "prefix-joined-by-and",
      "the prefix is joined to the causal mask with and and not or, so a query sees only the keys that are "
      "both in the prefix and not after it, in both passes"));
  catalogue.add(cpu_listing<SoftcapArgumentNotDivided>(
      "softcap-argument-not-divided",
      "the score is not divided by the softcap before the tanh, so it is softcap * tanh(scale * q.k), in "
      "both passes and with the derivative of that"));
  catalogue.add(cpu_listing<CausalDropsKvLens>(
      "causal-drops-kv-lens",
      "a causal call loses its kv_lens, in both passes, so a query that stands past its batch row's last "
      "key, or has a prefix that does, sees padding keys"));
  catalogue.add(cpu_listing<OpenRightWindowUsedAsNumber>(
      "open-right-window-used-as-number",
      "with a left window and without a causal mask, the -1 of an open right side is used as its size, so a "
      "query sees only keys up to p - 1, in both passes"));
}

}  // namespace attncheck::kernels
