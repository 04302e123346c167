#include "kernels/sharded/split.hpp"

#include <algorithm>

namespace attncheck::kernels {
namespace {

int64_t local_length_of(const Mesh& mesh, const attncheck_attention& call, int64_t length) {
  const int64_t chunks = int64_t{call.mesh} * (call.shard_order == ATTNCHECK_ORDER_ZIGZAG ? 2 : 1);
  const int64_t padded = mesh.mesh_padded_length(length, chunks);
  if (padded % chunks != 0) {
    throw std::invalid_argument("cannot split an axis of size " + std::to_string(padded) + " evenly over " +
                                std::to_string(call.mesh) + " ranks");
  }
  return padded / call.mesh;
}

int32_t unless_padding(int64_t token, int64_t end) { return token < end ? static_cast<int32_t>(token) : -1; }

}  // namespace

Split::Split(const Mesh& mesh, const attncheck_attention& call, int64_t length, Blocks blocks, Arena& arena)
    : local_length_(local_length_of(mesh, call, length)),
      slots_(round_up(local_length_, blocks.of_shard)),
      joined_slots_(round_up(call.mesh * slots_, blocks.of_joined)),
      lists_(static_cast<size_t>(3 * joined_slots_), -1),
      on_device_(arena.take(ATTNCHECK_INT32, {3 * joined_slots_})) {
  const int64_t valid = mesh.valid_length(length, call.mesh * local_length_);
  for (int64_t rank = 0; rank < call.mesh; ++rank) {
    ShardExtent extent{rank};
    for (int64_t index = 0; index < local_length_; ++index) {
      const Slot slot{call.shard_order, call.mesh, local_length_, rank, index};
      const int64_t token = mesh.token_in(slot);
      const int64_t at = rank * slots_ + index;
      lists_[at] = unless_padding(token, length);
      lists_[2 * joined_slots_ + at] = unless_padding(mesh.destination_of(slot), length);
      if (token >= valid) continue;
      const int64_t position = mesh.position_of(slot);
      lists_[joined_slots_ + at] = static_cast<int32_t>(position);
      extent = {rank, extent.valid + 1, std::min(extent.lowest, position),
                std::max(extent.highest, position)};
    }
    extents_.push_back(extent);
  }
}

int64_t Split::valid() const {
  int64_t count = 0;
  for (const ShardExtent& extent : extents_) count += extent.valid;
  return count;
}

}  // namespace attncheck::kernels
