// The slots of a packed or paged cache that each query really used.
#pragma once

#include <deque>
#include <set>

#include "fuzz/probe/evidence.hpp"
#include "fuzz/protocol/picture.hpp"
#include "fuzz/runner/runner.hpp"
#include "fuzz/storage/stored.hpp"

namespace attncheck {

using SlotSet = std::set<Index>;

// Of one query of one head.
struct SlotRow {
  Index b, h, i;
  SlotSet wanted, used;
  SlotSet repeated{};  // of the used ones

  SlotSet extra() const { return without(used, wanted); }
  SlotSet missing() const { return without(wanted, used); }

  static SlotSet without(SlotSet slots, const SlotSet& others) {
    std::erase_if(slots, [&](Index slot) { return others.contains(slot); });
    return slots;
  }
};

struct SlotReading {
  // With equal scores and a V that is one-hot by slot, O holds each slot's weight.
  SlotReading(Runner& runner, const AttentionEvidence& evidence);

  Index slot_count() const { return stored.key_slots().count(); }
  bool owns(Index b, Index slot) const { return std::ranges::count(stored.key_slots().of[b], slot) > 0; }
  Index id_of(Index slot) const { return stored.pool().ids[slot / c.page_size]; }
  // One of the stored tensors of int32.
  std::pair<const int32_t*, Index> with_width(std::string_view name) const;

  // Of the first wrong row.
  Statement example() const;
  std::vector<Picture> pictures() const;

  const Case c;
  AttentionProblem problem;
  const StoredAttention stored;
  Tensor<float> weights;  // [B, H, Sq, slots]
  std::vector<SlotRow> rows, wrong;

 private:
  SlotSet wanted_slots(Index b, Index h, Index i) const;
  Statements named(const SlotSet& slots) const;
  std::string table_text(Index b) const;
};

// The first kind of mistake that accounts for every row of them all. Each has some wrong row.
Statement slot_rule(const std::deque<SlotReading>& readings);

}  // namespace attncheck
