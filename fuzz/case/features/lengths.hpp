// The lengths of a case's sequences, one for each batch row.
#pragma once

#include "fuzz/case/case.hpp"

namespace attncheck {

std::vector<Index> q_lengths(const Case& c);
std::vector<Index> kv_lengths(const Case& c);

// Whether the kernel is told each sequence's number of queries, and its number of keys.
inline bool has_both_lengths(const Case& c) {
  return (c.q_lens != QLens::kNone || c.q_storage == Storage::kPacked) &&
         (c.kv_lens != KvLens::kNone || c.kv_storage != Storage::kDense);
}

}  // namespace attncheck
