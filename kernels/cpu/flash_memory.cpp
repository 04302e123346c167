// How the work is cut up, and how rows are loaded and stored.
#include <algorithm>

#include "kernels/cpu/flash.hpp"

namespace attncheck::kernels {
namespace {

// Compiles `use` once for each type, so that its loop holds no choice and can be vectorised.
template <class Use>
[[gnu::flatten]] void with_fixed_type(const attncheck_tensor& tensor, const Use& use) {
  const auto as = [&](uint32_t dtype) { use({tensor.data, dtype, 4, {}, {0, 0, 0, tensor.stride[3]}}); };
  if (tensor.dtype == ATTNCHECK_BF16) return as(ATTNCHECK_BF16);
  return tensor.dtype == ATTNCHECK_FP16 ? as(ATTNCHECK_FP16) : as(ATTNCHECK_FP32);
}

}  // namespace

std::vector<KeyTile> Flash::key_tiles(const Call& call) const {
  std::vector<KeyTile> tiles;
  const int64_t keys = call.k.shape[2];
  for (int64_t first = 0; first < keys; first += key_tile())
    tiles.push_back({first, std::min(keys, first + key_tile())});
  return tiles;
}

int64_t Flash::kv_head_of(const Call& call, int64_t h) const {
  return h / (call.q.shape[1] / call.k.shape[1]);
}

int64_t Flash::row_offset(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i) const {
  return row_start(tensor, b, h, i);
}

void Flash::load_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                     std::span<float> row) const {
  const int64_t start = row_offset(tensor, b, h, i);
  with_fixed_type(tensor, [&](const attncheck_tensor& typed) {
    for (int64_t c = 0; c < std::ssize(row); ++c) row[c] = load_element(typed, start + c * typed.stride[3]);
  });
}

void Flash::store_row(const attncheck_tensor& tensor, int64_t b, int64_t h, int64_t i,
                      std::span<const float> row) const {
  const int64_t start = row_offset(tensor, b, h, i);
  const int64_t lanes = channel_lanes(std::ssize(row));
  with_fixed_type(tensor, [&](const attncheck_tensor& typed) {
    for (int64_t lane = 0; lane < lanes; ++lane)
      store_element(typed, start + lane * typed.stride[3], row[lane]);
  });
}

KvHead Flash::load_kv_head(const Call& call, int64_t b, int64_t kv_head) const {
  const int64_t keys = call.k.shape[2];
  KvHead head{Rows(keys, call.k.shape[3]), Rows(keys, call.v.shape[3])};
  for (int64_t n = 0; n < keys; ++n) {
    load_row(call.k, b, kv_head, n, head.k[n]);
    load_row(call.v, b, kv_head, n, head.v[n]);
  }
  return head;
}

Query Flash::place_query(const Call& call, int64_t b, int64_t h, int64_t i) const {
  Query query{call, b, h, i, query_position(call, i) + sequence_offset(call, b)};
  if (!is_padding_query(call, b, i)) query.reach = reach(query);
  return query;
}

Query Flash::load_query(const Call& call, int64_t b, int64_t h, int64_t i) const {
  Query query = place_query(call, b, h, i);
  query.q.resize(static_cast<size_t>(call.q.shape[3]));
  load_row(call.q, b, h, i, query.q);
  return query;
}

}  // namespace attncheck::kernels
