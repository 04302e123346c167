#include "kernels/cpu/vector_flash.hpp"

#include <algorithm>

#include "kernels/cpu/lanes.hpp"

namespace attncheck::kernels {
namespace {

constexpr int64_t kMostKeys = 64;  // Flash's key tile

// A number for each key that a query sees in one tile.
struct PerKey {
  float& operator[](int64_t n) { return values[n]; }
  float operator[](int64_t n) const { return values[n]; }
  Lanes at(int64_t n) const { return load_lanes(values + n); }
  void set(int64_t n, Lanes lanes) { store_lanes(values + n, lanes); }

  alignas(sizeof(Lanes)) float values[kMostKeys];
};

using Keys = std::span<const int64_t>;

// The dot products of `vector` with the keys' rows, eight keys at a time.
void dots(std::span<const float> vector, const Rows& rows, Keys keys, PerKey& result) {
  const int64_t channels = std::ssize(vector);
  const int64_t whole = channels / kLanes * kLanes;
  for (int64_t n = 0; n < std::ssize(keys); n += kLanes) {
    const float* row[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) row[lane] = rows[keys.data()[n + lane]].data();
    Lanes parts[kLanes] = {};
    for (int64_t c = 0; c < whole; c += kLanes) {
      const Lanes factor = load_lanes(&vector[c]);
      for (int64_t lane = 0; lane < kLanes; ++lane) parts[lane] += factor * load_lanes(row[lane] + c);
    }
    Lanes sums = sums_of(parts);
    for (int64_t c = whole; c < channels; ++c) {
      sums += vector[c] *
              Lanes{row[0][c], row[1][c], row[2][c], row[3][c], row[4][c], row[5][c], row[6][c], row[7][c]};
    }
    result.set(n, sums);
  }
}

// Calls step.operator()<vectors>(c) on stretches of 64, 32, 16 and 8 channels, and returns how many are done.
template <class Step>
int64_t in_registers(int64_t channels, const Step& step) {
  int64_t c = 0;
  for (; c + 8 * kLanes <= channels; c += 8 * kLanes) step.template operator()<8>(c);
  for (; c + 4 * kLanes <= channels; c += 4 * kLanes) step.template operator()<4>(c);
  for (; c + 2 * kLanes <= channels; c += 2 * kLanes) step.template operator()<2>(c);
  for (; c + kLanes <= channels; c += kLanes) step.template operator()<1>(c);
  return c;
}

// sum += the keys' rows, each times its weight
void add_weighted_rows(std::span<float> sum, const PerKey& weights, const Rows& rows, Keys keys) {
  const int64_t done = in_registers(std::ssize(sum), [&]<int64_t kVectors>(int64_t c) {
    Lanes parts[kVectors] = {};
    for (int64_t n = 0; n < std::ssize(keys); ++n) {
      const float* const row = &rows[keys[n]][c];
      for (int64_t v = 0; v < kVectors; ++v) parts[v] += weights[n] * load_lanes(row + v * kLanes);
    }
    for (int64_t v = 0; v < kVectors; ++v)
      store_lanes(&sum[c + v * kLanes], load_lanes(&sum[c + v * kLanes]) + parts[v]);
  });
  for (int64_t c = done; c < std::ssize(sum); ++c) {
    float part = 0;
    for (int64_t n = 0; n < std::ssize(keys); ++n) part += weights[n] * rows[keys[n]][c];
    sum[c] += part;
  }
}

// Each key's row += its weight times `vector`
void add_to_rows(Rows& rows, Keys keys, const PerKey& weights, std::span<const float> vector) {
  float* const first = rows[0].data();
  const int64_t channels = std::ssize(vector);
  const int64_t done = in_registers(channels, [&]<int64_t kVectors>(int64_t c) {
    Lanes parts[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) parts[v] = load_lanes(&vector[c + v * kLanes]);
    for (int64_t n = 0, count = std::ssize(keys); n < count; ++n) {
      float* const row = first + keys[n] * channels + c;
      const float weight = weights[n];
      for (int64_t v = 0; v < kVectors; ++v)
        store_lanes(row + v * kLanes, load_lanes(row + v * kLanes) + weight * parts[v]);
    }
  });
  for (int64_t c = done; c < channels; ++c) {
    for (int64_t n = 0; n < std::ssize(keys); ++n) first[keys[n] * channels + c] += weights[n] * vector[c];
  }
}

// The keys of a tile that a query sees. The last one is repeated to fill a vector, with a score of -inf.
struct Seen {
  int64_t count = 0;
  int64_t list[kMostKeys];
  PerKey addends;  // bias and ALiBi

  Keys keys() const { return {list, static_cast<size_t>(count)}; }

  template <class Test>
  void keep_if(const Test& test) {
    int64_t kept = 0;
    for (const int64_t key : keys()) {
      list[kept] = key;
      kept += test(key, kept) ? 1 : 0;
    }
    count = kept;
  }

  // From q.k, for the keys from n on. Under a softcap, `slope` is multiplied by tanh's.
  Lanes scores(const Call& call, Lanes dots, int64_t n, Lanes& slope) const {
    if (call.softcap == 0) return call.scale * dots + addends.at(n);
    const Lanes capped = tanh_of(call.scale * dots / call.softcap);
    slope *= 1 - capped * capped;
    return call.softcap * capped + addends.at(n);
  }
};

void find_seen(const Query& query, KeyTile tile, Seen& seen) {
  const Call& call = query.call;
  const auto position = [&](int64_t key) {
    return present(call.kv_positions) ? integer_at(call.kv_positions, key) : key;
  };
  if (!present(call.kv_positions))
    tile = {std::max(tile.first, query.reach.lowest), std::min(tile.end, query.reach.highest + 1)};
  seen.count = std::max<int64_t>(0, tile.end - tile.first);
  for (int64_t n = 0; n < kMostKeys; ++n) seen.list[n] = tile.first + n;
  seen.addends = {};

  if (present(call.kv_positions)) {
    seen.keep_if([reach = query.reach, positions = call.kv_positions](int64_t key, int64_t) {
      const int64_t place = integer_at(positions, key);
      return (reach.lowest <= place) & (place <= reach.highest);
    });
  }
  if (present(call.q_segments)) {
    const int32_t own = integer_at(call.q_segments, query.b * call.q_segments.stride[0] + query.i);
    const int32_t* const ids =
        static_cast<const int32_t*>(call.kv_segments.data) + query.b * call.kv_segments.stride[0];
    seen.keep_if([=](int64_t key, int64_t) { return ids[key] == own; });
  }
  if (present(call.mask)) {
    const uint8_t* const row =
        static_cast<const uint8_t*>(call.mask.data) + row_start(call.mask, query.b, query.h, query.i);
    seen.keep_if(
        [row, stride = call.mask.stride[3]](int64_t key, int64_t) { return row[key * stride] != 0; });
  }
  if (present(call.bias)) {
    seen.keep_if([&, table = call.bias, row = row_start(call.bias, query.b, query.h, query.i)](int64_t key,
                                                                                               int64_t n) {
      seen.addends[n] = load_element(table, row + key * table.stride[3]);
      return seen.addends[n] != kMinusInfinity;
    });
  }
  if (present(call.alibi_slopes)) {
    const float slope = load_element(call.alibi_slopes, query.h);
    for (int64_t n = 0; n < seen.count; ++n)
      seen.addends[n] -= slope * static_cast<float>(std::abs(query.position - position(seen.list[n])));
  }
  for (int64_t n = seen.count; n % kLanes != 0; ++n) {
    seen.list[n] = seen.list[n - 1];
    seen.addends[n] = kMinusInfinity;
  }
}

}  // namespace

void VectorFlash::attend_tile(const Query& query, const KvHead& head, KeyTile tile,
                              std::vector<float>& /*scores*/, Running& running) const {
  const Call& call = query.call;
  Seen seen;
  find_seen(query, tile, seen);
  if (seen.count == 0) return;

  PerKey weights;
  dots(query.q, head.k, seen.keys(), weights);
  Lanes highest = all_lanes(kMinusInfinity), unused{};
  for (int64_t n = 0; n < seen.count; n += kLanes) {
    weights.set(n, seen.scores(call, weights.at(n), n, unused));
    highest = larger(highest, weights.at(n));
  }
  float max = kMinusInfinity;
  for (int64_t lane = 0; lane < kLanes; ++lane) max = std::max(max, highest[lane]);
  if (max == kMinusInfinity) return;
  raise_max(running, max);

  Lanes sum{};
  for (int64_t n = 0; n < seen.count; n += kLanes) {
    const Lanes weight = exp_of(weights.at(n) - running.max);
    sum += weight;
    weights.set(n, rounded(call.q.dtype, weight));
  }
  running.sum += sum_of(sum);
  add_weighted_rows(running.out, weights, head.v, seen.keys());
}

void VectorFlash::differentiate_tile(const Query& query, const KvHead& head, KeyTile tile,
                                     QueryGradient& gradient, KvHead& sums) const {
  const Call& call = query.call;
  if (gradient.lse == kMinusInfinity) return;
  Seen seen;
  find_seen(query, tile, seen);
  if (seen.count == 0) return;

  PerKey p, ds;
  dots(query.q, head.k, seen.keys(), p);
  dots(gradient.d_out, head.v, seen.keys(), ds);
  for (int64_t n = 0; n < seen.count; n += kLanes) {
    Lanes slope = all_lanes(call.scale);
    const Lanes weight = exp_of(seen.scores(call, p.at(n), n, slope) - gradient.lse);
    p.set(n, rounded(call.q.dtype, weight));
    ds.set(n, rounded(call.q.dtype, weight * (ds.at(n) - gradient.delta) * slope));
  }
  add_weighted_rows(gradient.dq, ds, head.k, seen.keys());
  add_to_rows(sums.k, seen.keys(), ds, query.q);
  add_to_rows(sums.v, seen.keys(), p, gradient.d_out);
}

}  // namespace attncheck::kernels
