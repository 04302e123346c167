// The known-findings entries that a finding proposes. None excuses a case that lacks what made it fail.
#pragma once

#include <set>

#include "fuzz/findings/known.hpp"

namespace attncheck {

struct Finding;

// What a finding's examined failures had between them.
struct FailureSpread {
  Index count = 0;
  std::set<DType> dtypes{};
  std::set<Index> head_dims{};
  Symptoms symptoms{};

  void add(const Case& c, const Verdict& failure);
  void add(const FailureSpread& more);
};

// The entry, confined to how the finding's failures showed, and to the types and head dims that they had.
KnownEntry narrowed(KnownEntry entry, const Finding& finding);

// The entry for cases with the options of `c`, at least its sizes, and those of the rules that it obeys.
KnownEntry entry_for(const Case& c, const std::vector<std::string>& size_rules, const Verdict& verdict);

// The shrunk finding's entry, changed to cover `seen`, which may have another form of what that needs: a
// later choice, the window's other side, the view on another tensor. None if `seen` lacks it altogether.
std::optional<KnownEntry> entry_covering(const Case& seen, const Finding& shrunk);

// Makes `entries` cover what `more` does too, without dropping a condition. Entries of other kinds stay
// apart.
void widen(std::vector<KnownEntry>& entries, KnownEntry more);

// One entry for what either covers. It has conditions only on what both have them on. An entry has
// one kind, so `b` is left out if it has another.
KnownEntry joined(const KnownEntry& a, const KnownEntry& b);

}  // namespace attncheck
