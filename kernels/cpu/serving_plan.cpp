// Which tokens belong to each sequence, and where they are.
#include "kernels/cpu/serving.hpp"

namespace attncheck::kernels {
namespace {

int64_t length_from(const attncheck_tensor& lengths, const attncheck_tensor& starts, int64_t b,
                    int64_t whole) {
  if (present(lengths)) return integer_at(lengths, b);
  return present(starts) ? integer_at(starts, b + 1) - integer_at(starts, b) : whole;
}

Place first_token(const attncheck_tensor& starts, int64_t b) {
  return present(starts) ? Place{0, integer_at(starts, b)} : Place{b, 0};
}

}  // namespace

Place Serving::first_query(const Call& call, int64_t b) const { return first_token(call.cu_seqlens_q, b); }

int64_t Serving::q_len(const Call& call, int64_t b) const {
  return length_from(call.q_lens, call.cu_seqlens_q, b, call.q.shape[2]);
}

int64_t Serving::kv_len(const Call& call, int64_t b) const {
  return length_from(call.kv_lens, call.cu_seqlens_k, b, call.k.shape[2]);
}

int64_t Serving::first_key(const Call& call, int64_t b) const {
  if (call.window_left < 0) return 0;
  const int64_t first_position = call.per_sequence != 0 ? kv_len(call, b) - q_len(call, b) : call.q_offset;
  return std::max(first_position, call.window_left) - call.window_left;
}

int64_t Serving::page_at(const Call& call, int64_t b, int64_t entry) const {
  return integer_at(call.page_table, b * call.page_table.shape[1] + entry);
}

Place Serving::key_place(const Call& call, int64_t b, int64_t n) const {
  if (!is_paged(call)) return first_token(call.cu_seqlens_k, b) + n;
  const int64_t page_size = call.k.shape[2];
  return {page_at(call, b, n / page_size), n % page_size};
}

Sequence Serving::sequence(const Call& call, int64_t b) const {
  Sequence found{first_query(call, b), q_len(call, b), kv_len(call, b), {}};
  const int64_t cached = std::max<int64_t>(0, found.kv_len - (present(call.k_new) ? found.q_len : 0));
  found.cached.resize(static_cast<size_t>(cached));
  for (int64_t n = first_key(call, b); n < cached; ++n) found.cached[n] = key_place(call, b, n);
  return found;
}

std::span<const int32_t> Serving::index_list(const Call& call, int64_t b, int64_t i) const {
  const Place query = first_query(call, b) + i;
  const int64_t width = call.key_indices.shape[1];
  const int64_t token = query.page * call.q.shape[2] + query.slot;
  return {static_cast<const int32_t*>(call.key_indices.data) + token * width, static_cast<size_t>(width)};
}

std::vector<int64_t> Serving::listed_slots(const Call& call, int64_t b, int64_t i) const {
  std::vector<int64_t> slots;
  for (const int32_t slot : index_list(call, b, i)) {
    if (slot >= 0) slots.push_back(slot);
  }
  return slots;
}

std::vector<Sequence> Serving::plan(const Call& call) const {
  std::vector<Sequence> sequences;
  const int64_t page_size = call.k.shape[2];
  for (int64_t b = 0; b < sequence_count(call); ++b) {
    if (!present(call.key_indices)) {
      sequences.push_back(sequence(call, b));
      continue;
    }
    for (int64_t i = 0; i < q_len(call, b); ++i) {
      const std::vector<int64_t> slots = listed_slots(call, b, i);
      Sequence own{first_query(call, b) + i, 1, std::ssize(slots), {}};
      for (const int64_t slot : slots) own.cached.emplace_back(Place{slot / page_size, slot % page_size});
      sequences.push_back(std::move(own));
    }
  }
  return sequences;
}

}  // namespace attncheck::kernels
