// Multi-head latent attention, where V is K's first channels.
#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct RotaryChannelsLeftOut : Launcher {
  Call arguments(Call call) const override {
    call.q.shape[3] = call.k.shape[3] = call.v.shape[3];
    return call;
  }
};

struct ValuesFromLastChannels : ServingLauncher {
  using ServingLauncher::ServingLauncher;
  Call arguments(Call call) const override {
    call.v = slice(call.k, 3, call.k.shape[3] - call.v.shape[3], call.v.shape[3]);
    return call;
  }
};

// The channels past V's have a tile of their own, which is 64 wide.
struct RotaryTileOf64 : Launcher {
  Call arguments(Call call) const override {
    call.q.shape[3] = call.k.shape[3] = std::min(call.k.shape[3], call.v.shape[3] + 64);
    return call;
  }
};

}  // namespace

void add_latent_faults(Catalogue& catalogue) {
  catalogue.add(cache_listing<RotaryChannelsLeftOut>("mla-rotary-channels-left-out",
                                                     "q.k is over V's channels alone", ATTNCHECK_V_IN_K));
  catalogue.add(cache_listing<ValuesFromLastChannels>("mla-values-from-last-channels",
                                                      "V is taken to be K's last channels, and not its first",
                                                      ATTNCHECK_V_IN_K));
  catalogue.add(cache_listing<RotaryTileOf64>("mla-rotary-tile-of-64",
                                              "q.k takes at most 64 channels beyond V's", ATTNCHECK_V_IN_K));
}

}  // namespace attncheck::kernels
