// Up to 32 queries of one KV head, one to a lane, and the keys that they see.
#pragma once

#include "kernels/cpu/flash.hpp"
#include "kernels/cpu/vector/products.hpp"

namespace attncheck::kernels {

class QueryBlock {
 public:
  static constexpr int64_t kMostQueries = 32, kMostKeys = 64;

  // Neighbouring queries, which must outlive their use here.
  void open(std::span<const Query> queries);

  std::span<const Query> queries() const { return queries_; }
  int64_t lanes() const { return round_up(std::ssize(queries_), kLanes); }
  // No query sees a key outside it.
  KeyTile key_range() const;

  // A row for each lane, with zeros past the last query.
  void load(const attncheck_tensor& tensor, Panel& rows) const;
  void store(const attncheck_tensor& tensor, const Panel& rows) const;

  // The keys of a tile that some query sees. They are the rows of what follows.
  Keys find_seen(KeyTile tile);
  LaneIntegers sees(int64_t row, int64_t lane) const { return addends_.at(row, lane) != kMinusInfinity; }
  // From q.k. Under a softcap, `slope` is multiplied by tanh's.
  Lanes scores(Lanes dots, int64_t row, int64_t lane, Lanes& slope) const {
    Lanes scaled = scale_ * dots;
    if (softcap_ != 0) {
      const Lanes capped = tanh_of(scaled / softcap_);
      slope *= 1 - capped * capped;
      scaled = softcap_ * capped;
    }
    return sees(row, lane) ? scaled + addends_.at(row, lane) : all_lanes(kMinusInfinity);
  }

 private:
  using PerQuery = std::array<LaneIntegers, kMostQueries / kLanes>;

  const Call& call() const { return queries_[0].call; }
  void load_bias_and_mask(KeyTile tile);
  void subtract_alibi(int64_t row, int32_t key_position);

  std::span<const Query> queries_;
  float scale_ = 0, softcap_ = 0;
  Interval reach_{};  // of them all
  PerQuery lowest_{}, highest_{}, segments_{};
  std::array<double, kMostQueries> positions_{};
  std::array<float, kMostQueries> slopes_{};
  std::array<int64_t, kMostKeys> seen_{};
  Panel by_query_;
  Panel addends_;  // bias and ALiBi, or -inf where a key is hidden
};

}  // namespace attncheck::kernels
