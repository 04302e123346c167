// Held-out faults in masks and options.
#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// Libraries disagree on what a true entry means.
struct MaskTrueHides : Flash {
  bool mask_allows(const Query& query, int64_t n) const override {
    const bool is_set = Flash::mask_allows(query, n);
    return present(query.call.block_map) ? is_set : !is_set;
  }
};

// The window's test is nested in the causal branch.
struct WindowOnlyWhenCausal : Launcher {
  Call arguments(Call call) const override {
    if (call.causal == 0) call.window_left = call.window_right = -1;
    return call;
  }
};

struct SlopesFromFormula : Flash {
  float alibi(const Query& query, int64_t n) const override {
    const float slope =
        std::exp2(-8 * static_cast<float>(query.h + 1) / static_cast<float>(query.call.q.shape[1]));
    return slope * static_cast<float>(std::abs(query.position - key_position(query.call, n)));
  }
};

struct SoftcapNotMultipliedBack : Flash {
  float score(const Query& query, int64_t n, float dot) const override {
    const Call& call = query.call;
    if (call.softcap == 0) return Flash::score(query, n, dot);
    const float capped = std::tanh(scale(call) * dot / call.softcap);
    return capped + (present(call.bias) ? bias(query, n) : 0) -
           (present(call.alibi_slopes) ? alibi(query, n) : 0);
  }
};

}  // namespace

void add_held_out_option_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<MaskTrueHides>("mask-true-hides",
                                           "on one device, the mask's 1 hides a key and its 0 shows one"));
  catalogue.add(cpu_listing<WindowOnlyWhenCausal>(
      "window-only-when-causal", "without a causal mask, both sides of the window are ignored"));
  catalogue.add(cpu_listing<SlopesFromFormula>(
      "slopes-from-formula",
      "ALiBi's slopes are not read, and head h of the H on a device gets 2^(-8 (h + 1) / H)"));
  catalogue.add(cpu_listing<ForwardOnly<SoftcapNotMultipliedBack>>(
      "softcap-not-multiplied-back",
      "the forward pass takes tanh(score / softcap) for the capped score, and does not multiply it by the "
      "softcap"));
}

}  // namespace attncheck::kernels
