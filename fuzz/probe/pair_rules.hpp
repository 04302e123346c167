// Finds the rule that picks out some pairs of a query and a key.
#pragma once

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/regions.hpp"

namespace attncheck {

struct MarkedPairs {
  const AttentionEvidence* evidence;
  Tensor<Mark> marks;  // [B, H, Sq, Sk]
};

struct PairRule {
  Statements clauses;     // which every wrong pair meets
  bool is_exact = false;  // whether no right one does
  Statement by_itself{};  // as in a Trait
};

// Some pair is wrong. `verb` is what a query does to such a key.
PairRule rule_for_pairs(std::span<const MarkedPairs> pieces, StatementId verb = "also-sees"_id);

}  // namespace attncheck
