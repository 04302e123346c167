// A ragged batch, as the host describes it. Only the device reads lengths and tables, so a CUDA graph may
// replay a call on other ones.
#pragma once

#include <cstdint>

namespace attncheck::kernels::cuda::hopper {

// Of the queries, or of the keys.
struct Lengths {
  const int32_t* starts;  // null unless the tokens are packed
  const int32_t* counts;  // null where the starts, or the limit, give them
  int limit;
};

struct Sequences {
  int count;
  Lengths queries, keys;
  bool alike;          // whether the limits are the lengths
  bool per_sequence;   // whether the last query stands at the last key
  int decode_queries;  // decode takes the sequences with up to this many queries, and prefill the others
};

struct Paging {
  const int32_t* table;  // null unless the tokens are paged
  int table_width, page_size;
  int box_tokens;  // that the copy engine moves at a time; 0 where the pages do not suit it
};

// One sequence's queries or keys. In a paged cache, `batch` is its row of the table.
struct Span {
  int batch, first, count;
};

struct Sequence {
  Span queries, keys;
  int shift;  // query i stands at i + shift + q_offset
};

}  // namespace attncheck::kernels::cuda::hopper
