// Which pages of a pool each sequence has. Like a case's values, these never change.
#pragma once

#include "fuzz/case/case.hpp"

namespace attncheck {

struct Sequence {
  Index queries, keys;
  Index cached;  // the keys that are in the cache before the call
  Index paged;   // those that have a slot there
};

std::vector<Sequence> sequences_of(const Case& c, std::span<const Index> q_lens,
                                   std::span<const Index> kv_lens);
std::vector<Sequence> sequences_of(const Case& c);

// What the case's recipe gives, or the rows that it lists, cut or lengthened to suit the sequences.
PageTable page_table_for(const Case& c, std::span<const Sequence> sequences);

// The recipe that comes nearest to a listed table.
Pages nearest_recipe(const Case& c, const PageTable& table);

}  // namespace attncheck
