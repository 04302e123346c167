// Held-out faults in options and masks.
#include <vector>

#include "kernels/faults/rare/rare.hpp"

namespace attncheck::kernels {
namespace {

// ALiBi is added before the last multiplication, whose factor under a softcap is the cap and not the scale.
struct SlopesDividedByWrongFactor : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const Call& call = query.call;
    const float term = Flash::alibi(query, n);
    return call.softcap > 0 && call.scale != 0 ? term / call.scale * call.softcap : term;
  }
};

// The local branch expects the caller to have closed the window's right side.
struct LeftWindowDisplacesCausal : Launcher {
  Call arguments(Call call) const override {
    if (!present(call.q_positions) && call.window_left >= 0 && call.window_right < 0) call.causal = 0;
    return call;
  }
};

// A way to avoid NaN that is harmless only while such rows are padding.
struct HiddenMaskRowsOpened : Flash {
  Query load_query(const Call& call, int64_t b, int64_t h, int64_t i) const override {
    Query query = Flash::load_query(call, b, h, i);
    bool is_hidden = present(call.mask) && !present(call.q_positions);
    for (int64_t n = 0; is_hidden && n < call.k.shape[2]; ++n) is_hidden = !Flash::mask_allows(query, n);
    opened.resize(static_cast<size_t>(call.q.shape[2]));
    opened[i] = is_hidden;
    return query;
  }
  bool mask_allows(const Query& query, int64_t n) const override {
    return opened[query.i] || Flash::mask_allows(query, n);
  }
  mutable std::vector<bool> opened;  // by query, for the current head
};

struct KvLensOfFirstRow : Flash {
  Interval reach(const Query& query) const override {
    return Flash::reach({query.call, 0, query.h, query.i, query.position});
  }
};

}  // namespace

void add_rare_option_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<SlopesDividedByWrongFactor>(
      "alibi-divided-by-scale-under-softcap",
      "with a softcap and a scale other than 0, ALiBi's term is divided by the scale and added to the "
      "tanh, which is then multiplied by the softcap, so the slopes count softcap / scale times their "
      "value, in both passes; the bias is right"));
  catalogue.add(cpu_listing<LeftWindowDisplacesCausal>(
      "left-window-displaces-causal",
      "on one device, a call with a left window and an open right side takes a branch that has no "
      "causal mask, in both passes, so a causal query also sees all later keys"));
  catalogue.add(cpu_listing<HiddenMaskRowsOpened>(
      "hidden-mask-rows-opened",
      "on one device, a row of the mask that hides every key is replaced by one that hides none, in "
      "both passes, so that query is not empty and sees all the keys that the other conditions allow"));
  catalogue.add(cpu_listing<KvLensOfFirstRow>(
      "kv-lens-of-first-batch-row",
      "kv_lens is read without the batch row's index, in both passes, so every batch row has the first "
      "one's length, and loses its last keys or sees padding"));
}

}  // namespace attncheck::kernels
