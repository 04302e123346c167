// Lets the NumPy tests call the public shard plan.
#include <algorithm>
#include <attncheck/shard_plan.hpp>

namespace {

using attncheck::sharding::Order;
using attncheck::sharding::Plan;

// Length, mesh, block and order.
Plan plan_of(const int64_t* arguments) {
  return {arguments[0], arguments[1], arguments[2], static_cast<Order>(arguments[3])};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The padded, local and block-padded lengths, and then each rank's valid length.
void attncheck_shard_lengths(const int64_t* arguments, int64_t* lengths) {
  const Plan plan = plan_of(arguments);
  lengths = std::ranges::copy(std::initializer_list<int64_t>{plan.padded_length(), plan.local_length(),
                                                             plan.block_padded_length()},
                              lengths)
                .out;
  for (int64_t rank = 0; rank < plan.mesh(); ++rank) lengths[rank] = plan.valid_length(rank);
}

void attncheck_shard_positions(const int64_t* arguments, int64_t* positions) {
  std::ranges::copy(plan_of(arguments).gathered_positions(), positions);
}

// Each token's rank and slot.
void attncheck_shard_places(const int64_t* arguments, int64_t* places) {
  const Plan plan = plan_of(arguments);
  for (int64_t token = 0; token < plan.length(); ++token) {
    places[2 * token] = plan.locate(token).rank;
    places[2 * token + 1] = plan.locate(token).slot;
  }
}

// Each rank's block map.
void attncheck_shard_block_maps(const int64_t* queries, const int64_t* keys, const int64_t* mask,
                                int64_t* maps) {
  const auto visible = [&](int64_t query, int64_t key) { return mask[query * keys[0] + key] != 0; };
  for (int64_t rank = 0; rank < queries[1]; ++rank) {
    for (const auto kind : block_map(plan_of(queries), plan_of(keys), rank, visible).classes)
      *maps++ = static_cast<int64_t>(kind);
  }
}
}
#pragma GCC visibility pop
