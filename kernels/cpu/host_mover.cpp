#include "kernels/cpu/host_mover.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/common/views.hpp"
#include "kernels/cpu/elements.hpp"

namespace attncheck::kernels {
namespace {

// Calls move(offset in `to`, offset in `from`) for each element, or once for each row when `by_rows`.
template <class Move>
void for_each_offset(const attncheck_tensor& to, const attncheck_tensor& from, bool by_rows,
                     const Move& move) {
  const attncheck_tensor target = with_four_axes(to);
  const attncheck_tensor source = with_four_axes(from);
  for (int64_t b = 0; b < target.shape[0]; ++b) {
    for (int64_t h = 0; h < target.shape[1]; ++h) {
      for (int64_t i = 0; i < target.shape[2]; ++i) {
        const int64_t to_row = row_start(target, b, h, i);
        const int64_t from_row = row_start(source, b, h, i);
        for (int64_t c = 0; c < (by_rows ? 1 : target.shape[3]); ++c)
          move(to_row + c * target.stride[3], from_row + c * source.stride[3]);
      }
    }
  }
}

}  // namespace

void HostMover::copy(const attncheck_tensor& to, const attncheck_tensor& from, void* /*stream*/) const {
  if (to.dtype != from.dtype) {
    return for_each_offset(to, from, false, [&](int64_t target, int64_t source) {
      store_element(to, target, load_element(from, source));
    });
  }
  const int last = to.rank - 1;
  const bool by_rows = to.stride[last] == 1 && from.stride[last] == 1;
  const int64_t size = element_bytes(to.dtype);
  const auto bytes = static_cast<size_t>(by_rows ? size * to.shape[last] : size);
  for_each_offset(to, from, by_rows, [&](int64_t target, int64_t source) {
    std::memcpy(static_cast<char*>(to.data) + target * size,
                static_cast<const char*>(from.data) + source * size, bytes);
  });
}

void HostMover::add(const attncheck_tensor& to, const attncheck_tensor& from, void* /*stream*/) const {
  for_each_offset(to, from, false, [&](int64_t target, int64_t source) {
    static_cast<float*>(to.data)[target] += load_element(from, source);
  });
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
