#include "kernels/cpu/host_mover.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/common/views.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {
namespace {

// One row of a tensor.
struct Row {
  const attncheck_tensor& tensor;
  int64_t start;

  int64_t at(int64_t c) const { return start + c * tensor.stride[3]; }
  template <class Bits>
  Bits& bits(int64_t c) const {
    return static_cast<Bits*>(tensor.data)[at(c)];
  }
};

// Calls visit(b, h, i) for each row of a tensor with four axes.
template <class Visit>
void for_each_row(const attncheck_tensor& tensor, const Visit& visit) {
  for (int64_t b = 0; b < tensor.shape[0]; ++b) {
    for (int64_t h = 0; h < tensor.shape[1]; ++h) {
      for (int64_t i = 0; i < tensor.shape[2]; ++i) visit(b, h, i);
    }
  }
}

template <class Move>
void for_matching_rows(const attncheck_tensor& to, const attncheck_tensor& from, const Move& move) {
  const attncheck_tensor target = with_four_axes(to);
  const attncheck_tensor source = with_four_axes(from);
  for_each_row(target, [&](int64_t b, int64_t h, int64_t i) {
    move(Row{target, row_start(target, b, h, i)}, Row{source, row_start(source, b, h, i)});
  });
}

// to[c] = from[column(c)], unless that column is negative.
template <class Column>
void pick_columns(Row to, Row from, const Column& column) {
  const auto for_columns = [&](const auto& move) {
    for (int64_t c = 0; c < to.tensor.shape[3]; ++c) {
      if (column(c) >= 0) move(c, column(c));
    }
  };
  const auto move_bits = [&]<class Bits>(Bits) {
    for_columns([&](int64_t c, int64_t n) { to.bits<Bits>(c) = from.bits<Bits>(n); });
  };
  if (to.tensor.dtype != from.tensor.dtype) {
    return for_columns([&](int64_t c, int64_t n) {
      store_element(to.tensor, to.at(c), load_element(from.tensor, from.at(n)));
    });
  }
  const int64_t size = element_bytes(to.tensor.dtype);
  if (size == 1) return move_bits(uint8_t{});
  if (size == 2) return move_bits(uint16_t{});
  return to.tensor.dtype == ATTNCHECK_FP32 ? move_bits(float{}) : move_bits(int32_t{});
}

void copy_row(Row to, Row from) {
  if (to.tensor.dtype != from.tensor.dtype || to.tensor.stride[3] != 1 || from.tensor.stride[3] != 1)
    return pick_columns(to, from, [](int64_t c) { return c; });
  const int64_t size = element_bytes(to.tensor.dtype);
  std::memcpy(static_cast<char*>(to.tensor.data) + to.start * size,
              static_cast<const char*>(from.tensor.data) + from.start * size,
              static_cast<size_t>(size * to.tensor.shape[3]));
}

}  // namespace

void HostMover::copy(const attncheck_tensor& to, const attncheck_tensor& from, void* /*stream*/) const {
  for_matching_rows(to, from, copy_row);
}

void HostMover::add(const attncheck_tensor& to, const attncheck_tensor& from, void* /*stream*/) const {
  for_matching_rows(to, from, [](Row sums, Row terms) {
    for (int64_t c = 0; c < sums.tensor.shape[3]; ++c)
      sums.bits<float>(c) += load_element(terms.tensor, terms.at(c));
  });
}

void HostMover::gather(const attncheck_tensor& to, const attncheck_tensor& from, const attncheck_tensor& rows,
                       const attncheck_tensor& columns, void* /*stream*/) const {
  const int64_t batch = batch_of_rank(to, rows);
  for_each_row(to, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t rank = b / batch;
    const int64_t row = integer_at(rows, rank * to.shape[2] + i);
    if (row < 0) return;
    const Row target{to, row_start(to, b, h, i)};
    const Row source{from, row_start(from, b % batch, h, row)};
    if (!present(columns)) return copy_row(target, source);
    pick_columns(target, source, [&](int64_t c) { return integer_at(columns, rank * to.shape[3] + c); });
  });
}

void HostMover::scatter(const attncheck_tensor& to, const attncheck_tensor& from,
                        const attncheck_tensor& rows, void* /*stream*/) const {
  const int64_t batch = batch_of_rank(from, rows);
  for_each_row(from, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t row = integer_at(rows, b / batch * from.shape[2] + i);
    if (row >= 0) copy_row({to, row_start(to, b % batch, h, row)}, {from, row_start(from, b, h, i)});
  });
}

void HostMover::scatter_add(const attncheck_tensor& to, const attncheck_tensor& from,
                            const attncheck_tensor& rows, const attncheck_tensor& columns,
                            void* /*stream*/) const {
  const int64_t batch = batch_of_rank(from, rows);
  for_each_row(from, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t rank = b / batch;
    const int64_t row = integer_at(rows, rank * from.shape[2] + i);
    if (row < 0) return;
    const Row sums{to, row_start(to, b % batch, h, row)};
    const Row terms{from, row_start(from, b, h, i)};
    for (int64_t c = 0; c < from.shape[3]; ++c) {
      const int64_t column = integer_at(columns, rank * from.shape[3] + c);
      if (column >= 0) sums.bits<float>(column) += terms.bits<float>(c);
    }
  });
}

void HostMover::merge(const PartialAttention& merged, const PartialAttention& part, void* /*stream*/) const {
  const auto channels = static_cast<size_t>(merged.out.shape[3]);
  const auto floats = [](const attncheck_tensor& tensor) { return static_cast<float*>(tensor.data); };
  for (int64_t row = 0; row < element_count(merged.lse); ++row) {
    merge_row({floats(merged.out) + row * channels, channels}, floats(merged.lse)[row],
              {floats(part.out) + row * channels, channels}, floats(part.lse)[row]);
  }
}

void HostMover::merge_row(std::span<float> out, float& lse, std::span<const float> part,
                          float part_lse) const {
  if (part_lse == -std::numeric_limits<float>::infinity()) return;
  const float highest = std::max(lse, part_lse);
  const float own = std::exp(lse - highest);
  const float added = std::exp(part_lse - highest);
  const float own_share = own / (own + added);
  const float added_share = added / (own + added);
  for (size_t c = 0; c < out.size(); ++c) out[c] = own_share * out[c] + added_share * part[c];
  lse = highest + std::log1p(std::min(own, added));
}

void HostMover::fill(const attncheck_tensor& to, float value, void* /*stream*/) const {
  std::fill_n(static_cast<float*>(to.data), element_count(to), value);
}

void HostMover::zero(const attncheck_tensor& to, void* /*stream*/) const {
  std::memset(to.data, 0, static_cast<size_t>(element_count(to) * element_bytes(to.dtype)));
}

void HostMover::upload(const attncheck_tensor& to, std::span<const int32_t> values, void* /*stream*/) const {
  std::ranges::copy(values, static_cast<int32_t*>(to.data));
}

void HostMover::classify_blocks(const attncheck_tensor& block_map, const attncheck_tensor& mask,
                                int64_t block_q, int64_t block_kv, void* /*stream*/) const {
  const int64_t columns = block_map.shape[3];
  for (int64_t block = 0; block < element_count(block_map); ++block) {
    // Both are dense, so the rows of all heads and batches follow each other.
    const uint8_t* corner = static_cast<const uint8_t*>(mask.data) +
                            block / columns * block_q * mask.shape[3] + block % columns * block_kv;
    int64_t hidden = 0;
    for (int64_t i = 0; i < block_q; ++i, corner += mask.shape[3])
      hidden += std::count(corner, corner + block_kv, 0);
    static_cast<uint8_t*>(block_map.data)[block] = hidden == 0                    ? ATTNCHECK_BLOCK_FULL
                                                   : hidden == block_q * block_kv ? ATTNCHECK_BLOCK_EMPTY
                                                                                  : ATTNCHECK_BLOCK_PARTIAL;
  }
}

}  // namespace attncheck::kernels
