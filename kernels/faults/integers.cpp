// Integers that are too narrow, and launches that are too small.
#include <algorithm>

#include "kernels/faults/faults.hpp"

namespace attncheck::kernels {
namespace {

struct Offset32Bit : Flash {
  int64_t row_offset(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) const override {
    return static_cast<int32_t>(Flash::row_offset(tensor, b, h, i));
  }
};

struct UnsignedOffset32Bit : Flash {
  int64_t row_offset(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) const override {
    return static_cast<uint32_t>(Flash::row_offset(tensor, b, h, i));
  }
};

struct BiasOffset32Bit : Flash {
  float bias(const Query& query, int64_t n) const override {
    const attncheck_tensor& table = query.call.bias;
    return load_element(
        table, static_cast<int32_t>(row_start(table, query.b, query.h, query.i) + n * table.stride[3]));
  }
};

struct KeyPosition16Bit : Flash {
  int64_t key_position(const Call& call, int64_t n) const override {
    return static_cast<int16_t>(Flash::key_position(call, n));
  }
};

struct WindowEndOverflows : Flash {
  Interval reach(const Query& query) const override {
    Interval keys = Flash::reach(query);
    const int64_t right = query.call.window_right;
    if (right >= 0)
      keys.highest = std::min<int64_t>(keys.highest, static_cast<int32_t>(query.position + right));
    return keys;
  }
};

template <class Id>
struct SegmentIdsAs : Flash {
  bool same_segment(const Query& query, int64_t n) const override {
    const auto id = [&](const attncheck_tensor& ids, int64_t token) {
      return static_cast<Id>(integer_at(ids, query.b * ids.stride[0] + token));
    };
    return id(query.call.q_segments, query.i) == id(query.call.kv_segments, n);
  }
};

struct GridLimit : Flash {
  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    if (b * call.q.shape[1] + h < 65535) Flash::forward_head(call, b, h);
  }
};

struct TileBitmap : Flash {
  std::vector<KeyTile> key_tiles(const Call& call) const override {
    std::vector<KeyTile> tiles = Flash::key_tiles(call);
    tiles.resize(std::min<size_t>(tiles.size(), 64));
    return tiles;
  }
};

struct DeltaChannelCap : Flash {
  QueryGradient start_gradient(const Query& query) const override {
    QueryGradient gradient = Flash::start_gradient(query);
    std::vector<float> out(std::min<size_t>(gradient.d_out.size(), 256));
    load_row(query.call.out, query.b, query.h, query.i, out);
    gradient.delta = dot(out, gradient.d_out);
    return gradient;
  }
};

struct GqaGroupCap : Flash {
  void backward_head(const Call& call, int64_t b, int64_t h, const KvHead& head,
                     KvHead& sums) const override {
    if (h % (call.q.shape[1] / call.k.shape[1]) < 8) return Flash::backward_head(call, b, h, head, sums);
    KvHead unreduced = sums;
    Flash::backward_head(call, b, h, head, unreduced);
  }
};

struct GqaGroupByShift : Flash {
  int64_t kv_head_of(const Call& call, int64_t h) const override {
    const auto group = static_cast<uint64_t>(call.q.shape[1] / call.k.shape[1]);
    return h >> std::countr_zero(std::bit_ceil(group));
  }
};

// A wide head has two accumulators.
struct UpperChannelsNotRescaled : Flash {
  void raise_max(Running& running, float tile_max) const override {
    if (!(tile_max > running.max)) return;
    const float shrink = exponential(running.max - tile_max);
    running.max = tile_max;
    running.sum *= shrink;
    for (size_t c = 0; c < std::min<size_t>(running.out.size(), 128); ++c) running.out[c] *= shrink;
  }
};

}  // namespace

void add_integer_faults(Catalogue& catalogue) {
  catalogue.add(cpu_listing<Offset32Bit>(
      "offset-32-bit", "a row's offset is a signed 32-bit integer, and wraps at 2^31 elements"));
  catalogue.add(cpu_listing<BackwardOnly<UnsignedOffset32Bit>>(
      "backward-offset-32-bit",
      "in the backward pass a row's offset is an unsigned 32-bit integer, and wraps at 2^32 elements"));
  catalogue.add(cpu_listing<BiasOffset32Bit>("bias-offset-32-bit",
                                             "the offset into the bias is a signed 32-bit integer"));
  catalogue.add(cpu_listing<KeyPosition16Bit>(
      "key-position-16-bit", "key positions are 16-bit, so keys from 32,768 on are hidden or misplaced"));
  catalogue.add(cpu_listing<WindowEndOverflows>(
      "window-end-overflows",
      "position plus right window is a 32-bit sum, which a window near INT32_MAX turns negative"));
  catalogue.add(cpu_listing<SegmentIdsAs<int16_t>>("segment-ids-16-bit",
                                                   "only the low 16 bits of segment ids are compared"));
  catalogue.add(cpu_listing<SegmentIdsAs<float>>(
      "segment-ids-as-floats", "segment ids are compared as float32, which merges neighbours above 2^24"));
  catalogue.add(
      cpu_listing<GridLimit>("grid-limit", "batch times heads is one grid axis, cut off at 65,535"));
  catalogue.add(cpu_listing<TileBitmap>(
      "tile-bitmap-64", "the tiles to visit are a 64-bit set, so keys from 4,096 on are dropped"));
  catalogue.add(cpu_listing<DeltaChannelCap>("delta-channel-cap", "Delta sums at most 256 channels"));
  catalogue.add(cpu_listing<GqaGroupCap>("gqa-group-cap",
                                         "dK and dV are reduced over at most 8 query heads of a group"));
  catalogue.add(cpu_listing<GqaGroupByShift>(
      "gqa-group-by-shift",
      "the KV head comes from a shift, which is wrong unless the group is a power of two"));
  catalogue.add(cpu_listing<UpperChannelsNotRescaled>(
      "upper-channels-not-rescaled",
      "when the running maximum rises, O's channels from 128 on are not rescaled"));
}

}  // namespace attncheck::kernels
