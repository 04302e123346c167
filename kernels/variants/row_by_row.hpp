// Forward passes that need all of a query's keys in hand. Variants and planted faults both build on them.
#pragma once

#include <algorithm>

#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {

class RowByRow : public Flash {
 protected:
  virtual Running attend_row(const Query& query, const KvHead& head) const = 0;

  Running attend_keys(const Query& query, const KvHead& head, KeyTile keys) const {
    Running running = start(query.call);
    std::vector<float> scores;
    for (int64_t first = keys.first; first < keys.end; first += key_tile()) {
      const KeyTile tile{first, std::min(keys.end, first + key_tile())};
      if (!skips(query, tile)) attend_tile(query, head, tile, scores, running);
    }
    return running;
  }

  void forward_head(const Call& call, int64_t b, int64_t h) const override {
    const KvHead head = load_kv_head(call, b, kv_head_of(call, h));
    for (int64_t i = 0; i < call.q.shape[2]; ++i) {
      const Query query = load_query(call, b, h, i);
      Running running = attend_row(query, head);
      finish(query, running);
    }
  }
};

// Each split of the keys gives a normalised result and its LSE; a second step merges them.
class SplitKv : public RowByRow {
 protected:
  struct Partial {
    std::vector<float> out;
    float lse;
  };

  virtual int64_t split_length(int64_t keys) const { return round_up(ceil_div(keys, 4), 16); }

  virtual Partial attend_split(const Query& query, const KvHead& head, KeyTile split) const {
    Running running = attend_keys(query, head, split);
    if (running.sum != 0) {
      for (float& value : running.out) value /= running.sum;
    }
    const float lse = log_sum_exp(running);
    return {std::move(running.out), lse};
  }

  virtual void merge(const Partial& partial, Running& merged) const {
    if (partial.lse == kMinusInfinity) return;
    raise_max(merged, partial.lse);
    const float weight = exponential(partial.lse - merged.max);
    merged.sum += weight;
    add_scaled(merged.out, weight, partial.out);
  }

  Running attend_row(const Query& query, const KvHead& head) const override {
    const int64_t keys = query.call.k.shape[2];
    const int64_t length = split_length(keys);
    Running merged = start(query.call);
    for (int64_t first = 0; first < keys; first += length)
      merge(attend_split(query, head, {first, std::min(keys, first + length)}), merged);
    return merged;
  }
};

}  // namespace attncheck::kernels
