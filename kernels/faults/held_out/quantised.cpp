// Held-out faults in quantised inputs.
#include <cmath>
#include <vector>

#include "kernels/faults/held_out/held_out.hpp"

namespace attncheck::kernels {
namespace {

// The line that scales O's sums belongs after the loop. Its effect on each value is the same for all queries,
// since this loop visits all of a sequence's tiles.
struct ValueScaleInEveryTile : Serving {
  using Serving::Serving;
  void load_keys(const Call& call, const Sequence& sequence, const Call& dense, int64_t b) const override {
    Serving::load_keys(call, sequence, dense, b);
    if (!present(call.v_scale) || call.scales == ATTNCHECK_SCALES_TOKEN || present(call.k_new)) return;
    const int64_t keys = std::ssize(sequence.cached);
    std::vector<float> row(static_cast<size_t>(call.v.shape[3]));
    for (int64_t n = 0; n < keys; ++n) {
      const int64_t tiles_after = (keys - 1) / 64 - n / 64;
      const auto later_tiles = static_cast<float>(tiles_after);
      for (int64_t h = 0; h < call.v.shape[1] && sequence.cached[n]; ++h) {
        const float factor = std::pow(scale_at(call.v_scale, *sequence.cached[n], h), later_tiles);
        load_token(dense.v, {}, {b, n}, h, row);
        for (float& value : row) value *= factor;
        store_token(dense.v, {b, n}, h, row);
      }
    }
  }
};

// The append is left from when K and V had one scale.
struct AppendValuesWithKeyScale : Serving {
  using Serving::Serving;
  void append(const Call& call, int64_t b) const override {
    Call own = call;
    own.v_scale = call.k_scale;
    Serving::append(own, b);
  }
};

}  // namespace

void add_held_out_quantised_faults(Catalogue& catalogue) {
  catalogue.add(with_quantised_inputs(cache_listing<ValueScaleInEveryTile>(
      "v-scale-in-every-tile",
      "without new keys, O's sums are multiplied by V's per-tensor or per-head scale after each of a "
      "sequence's tiles of 64 keys, and not once at the end, so a value gets the scale once more for "
      "each later tile; LSE is right")));
  catalogue.add(with_quantised_inputs(cache_listing<AppendValuesWithKeyScale>(
      "append-values-with-k-scale",
      "new values are quantised for the cache with K's scales and not V's; the appended keys and O are "
      "right",
      ATTNCHECK_APPENDS)));
}

}  // namespace attncheck::kernels
