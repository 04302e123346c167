// The shard plan of context parallelism: which token each slot of each rank holds. It needs only the C++17
// standard library. Bad arguments throw std::invalid_argument, with a message that names them.
#ifndef ATTNCHECK_SHARD_PLAN_HPP
#define ATTNCHECK_SHARD_PLAN_HPP

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace attncheck::sharding {

enum class Order : std::uint8_t {
  kContiguous,  // rank r holds chunk r of n
  kZigzag,      // rank r holds chunks r and 2n - 1 - r of 2n
  kStriped      // rank r holds tokens r, r + n, r + 2n, ...
};

// The values are those of ATTNCHECK_BLOCK_ in plugin.h.
enum class BlockClass : std::uint8_t { kEmpty, kPartial, kFull };

// The position of a slot that holds no token.
inline constexpr std::int32_t kPadding = -1;

// Where a token lies: its rank, and its local position there.
struct Place {
  std::int64_t rank, slot;
};

namespace detail {

inline std::int64_t in_range(const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return value;
  throw std::invalid_argument(std::string(name) + " must be from " + std::to_string(least) + " to " +
                              std::to_string(most) + ", not " + std::to_string(value));
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace detail

// One sequence, padded to the mesh and dealt out, with each shard then padded to whole blocks.
// In every order a shard's positions rise, so its tokens come first and its padding last.
class Plan {
 public:
  Plan(std::int64_t length, std::int64_t mesh, std::int64_t block = 1, Order order = Order::kContiguous)
      : length_(detail::in_range("length", length, 1, INT32_MAX)),
        mesh_(detail::in_range("mesh", mesh, 1, INT32_MAX)),
        block_(detail::in_range("block", block, 1, INT32_MAX)),
        order_(order) {
    if (order > Order::kStriped) throw std::invalid_argument("order must be contiguous, zigzag or striped");
  }

  std::int64_t length() const { return length_; }
  std::int64_t mesh() const { return mesh_; }
  std::int64_t block() const { return block_; }
  Order order() const { return order_; }

  // The whole sequence, once it divides into equal chunks.
  std::int64_t padded_length() const {
    return detail::round_up(length_, order_ == Order::kZigzag ? 2 * mesh_ : mesh_);
  }
  // One shard, before and after it is padded to blocks.
  std::int64_t local_length() const { return padded_length() / mesh_; }
  std::int64_t block_padded_length() const { return detail::round_up(local_length(), block_); }

  // For each slot of the rank's block-padded shard, the token that it holds, or kPadding.
  std::vector<std::int32_t> positions(std::int64_t rank) const {
    std::vector<std::int32_t> slots(static_cast<std::size_t>(block_padded_length()), kPadding);
    const std::int64_t valid = valid_length(rank);
    for (std::int64_t slot = 0; slot < valid; ++slot)
      slots[static_cast<std::size_t>(slot)] = static_cast<std::int32_t>(token_at(rank, slot));
    return slots;
  }

  // All ranks' positions, one after another, as an all-gather leaves them.
  std::vector<std::int32_t> gathered_positions() const {
    std::vector<std::int32_t> all;
    for (std::int64_t rank = 0; rank < mesh_; ++rank) {
      const std::vector<std::int32_t> own = positions(rank);
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

  // How many of the rank's slots hold a token. It may be 0.
  std::int64_t valid_length(std::int64_t rank) const {
    detail::in_range("rank", rank, 0, mesh_ - 1);
    std::int64_t valid = 0;
    for (std::int64_t padding = local_length(); valid < padding;) {
      const std::int64_t middle = (valid + padding) / 2;
      if (token_at(rank, middle) < length_) {
        valid = middle + 1;
      } else {
        padding = middle;
      }
    }
    return valid;
  }

  // The inverse of `positions`.
  Place locate(std::int64_t token) const {
    detail::in_range("token", token, 0, length_ - 1);
    const std::int64_t local = local_length();
    if (order_ == Order::kContiguous) return {token / local, token % local};
    if (order_ == Order::kStriped) return {token % mesh_, token / mesh_};
    const std::int64_t half = local / 2;
    const std::int64_t chunk = token / half;
    return chunk < mesh_ ? Place{chunk, token % half} : Place{2 * mesh_ - 1 - chunk, half + token % half};
  }

 private:
  // In the padded sequence.
  std::int64_t token_at(std::int64_t rank, std::int64_t slot) const {
    const std::int64_t local = local_length();
    if (order_ == Order::kContiguous) return rank * local + slot;
    if (order_ == Order::kStriped) return rank + slot * mesh_;
    const std::int64_t half = local / 2;
    return slot < half ? rank * half + slot : (2 * mesh_ - 1 - rank) * half + slot - half;
  }

  std::int64_t length_, mesh_, block_;
  Order order_;
};

struct BlockMap {
  std::int64_t rows = 0, columns = 0;
  std::vector<BlockClass> classes;  // row by row

  BlockClass at(std::int64_t row, std::int64_t column) const {
    return classes[static_cast<std::size_t>(detail::in_range("row", row, 0, rows - 1) * columns +
                                            detail::in_range("column", column, 0, columns - 1))];
  }
};

// The class of each block of a matrix of whole blocks, whose entries are visible(row, column).
template <class Visible>
BlockMap classify_blocks(std::int64_t rows, std::int64_t columns, std::int64_t block_q, std::int64_t block_kv,
                         const Visible& visible) {
  if (detail::in_range("rows", rows, 1, INT32_MAX) % detail::in_range("block_q", block_q, 1, INT32_MAX) !=
          0 ||
      detail::in_range("columns", columns, 1, INT32_MAX) %
              detail::in_range("block_kv", block_kv, 1, INT32_MAX) !=
          0) {
    throw std::invalid_argument("the mask must be padded to whole blocks");
  }
  BlockMap map{rows / block_q, columns / block_kv, {}};
  for (std::int64_t top = 0; top < rows; top += block_q) {
    for (std::int64_t left = 0; left < columns; left += block_kv) {
      std::int64_t seen = 0;
      for (std::int64_t i = top; i < top + block_q; ++i) {
        for (std::int64_t n = left; n < left + block_kv; ++n) seen += visible(i, n) ? 1 : 0;
      }
      map.classes.push_back(seen == 0                    ? BlockClass::kEmpty
                            : seen == block_q * block_kv ? BlockClass::kFull
                                                         : BlockClass::kPartial);
    }
  }
  return map;
}

// One rank's queries against the gathered keys, under a mask visible(query, key) of global positions.
// Padding is hidden. A ring step's map is one rank's share of the columns.
template <class Visible>
BlockMap block_map(const Plan& queries, const Plan& keys, std::int64_t rank, const Visible& visible) {
  if (queries.mesh() != keys.mesh()) throw std::invalid_argument("queries and keys must have the same mesh");
  const std::vector<std::int32_t> rows = queries.positions(rank);
  const std::vector<std::int32_t> columns = keys.gathered_positions();
  return classify_blocks(queries.block_padded_length(), keys.mesh() * keys.block_padded_length(),
                         queries.block(), keys.block(), [&](std::int64_t i, std::int64_t n) {
                           const std::int32_t query = rows[static_cast<std::size_t>(i)];
                           const std::int32_t key = columns[static_cast<std::size_t>(n)];
                           return query != kPadding && key != kPadding && visible(query, key);
                         });
}

}  // namespace attncheck::sharding

#endif
