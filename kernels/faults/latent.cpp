// Multi-head latent attention, where V is K's first channels.
#include <algorithm>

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

struct DefaultScaleFromLatentDim : Launcher {
  Call arguments(Call call) const override {
    const auto default_of = [](const attncheck_tensor& tensor) {
      return 1 / std::sqrt(static_cast<float>(tensor.shape[3]));
    };
    if (std::abs(call.scale / default_of(call.q) - 1) < 1e-6F) call.scale = default_of(call.v);
    return call;
  }
};

// They have a load of their own, from the time when they were kept in BF16.
struct RotaryChannelsWithoutScale : Serving {
  using Serving::Serving;
  void load_cached(const Call& call, Place place, int64_t h, std::span<float> k,
                   std::span<float> v) const override {
    load_token(call.k, {}, place, h, k);
    Serving::load_cached(call, place, h, k.first(v.size()), v);
  }
};

struct RotaryInBothHalves : Flash {
  void attend_tile(const Query& query, const KvHead& head, KeyTile tile, std::vector<float>& scores,
                   Running& running) const override {
    const size_t latent = running.out.size(), half = latent / 2;
    scores.clear();
    for (int64_t n = tile.first; n < tile.end; ++n) {
      const auto part = [&](size_t first, size_t end) {
        return dot(std::span(query.q).subspan(first, end - first), head.k[n].subspan(first, end - first));
      };
      const float rotary = part(latent, query.q.size());
      const float product = (part(0, half) + rotary) + (part(half, latent) + rotary);
      scores.push_back(sees(query, n) ? score(query, n, product) : hidden_score());
    }
    raise_max(running, std::ranges::max(scores));
    accumulate(query, head, tile, scores, running);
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
  catalogue.add(cache_listing<DefaultScaleFromLatentDim>(
      "mla-scale-from-latent-dim",
      "the default scale is 1 / sqrt(Dv), without the rotary channels, and not 1 / sqrt(D)",
      ATTNCHECK_V_IN_K));
  catalogue.add(with_quantised_inputs(cache_listing<RotaryChannelsWithoutScale>(
      "mla-rotary-without-scale", "in a quantised cache, K's channels beyond V's do not get K's scale",
      ATTNCHECK_V_IN_K)));
  catalogue.add(
      cache_listing<RotaryInBothHalves>("mla-rotary-in-both-halves",
                                        "two warps each take half of the latent channels of q.k, and both "
                                        "add the product over the rotary ones, which so counts twice",
                                        ATTNCHECK_V_IN_K));
}

}  // namespace attncheck::kernels
