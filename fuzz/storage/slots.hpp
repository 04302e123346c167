// Where each token of each sequence lies in a stored tensor.
#pragma once

#include "fuzz/case/features/page_table.hpp"

namespace attncheck {

// A slot is a place on axes 0 and 2, counted in that order: in a pool, page * page_size + the place on it.
struct Slots {
  Index outer = 0, inner = 0;
  std::vector<std::vector<Index>> of;  // by sequence and token

  Index count() const { return outer * inner; }
  template <class Values>
  auto* row(Values& stored, Index slot, Index h) const {
    return stored.row(slot / inner, h, slot % inner);
  }
};

Slots dense_slots(std::span<const Index> lengths, Index padded_length);
// With room for `tokens` in all.
Slots packed_slots(std::span<const Index> lengths, Index tokens);

// The pages that have values. Where a table reaches far, those are only the ones in use and a few more.
struct PagePool {
  std::vector<Index> ids;  // ascending; the last is the pool's last
  PageTable table;         // of places in `ids`
  std::vector<Index> free;

  PagePool() = default;
  // A pool of at least `least_pages` has values on all of them.
  PagePool(const PageTable& ids_by_sequence, Index least_pages);

  bool is_sparse() const { return !ids.empty() && ids.back() >= std::ssize(ids); }
  // Moves all pages but the last to the front, with `gap` pages without values after them.
  void compact(Index gap);
  Slots slots(std::span<const Sequence> sequences, Index page_size) const;
};

}  // namespace attncheck
