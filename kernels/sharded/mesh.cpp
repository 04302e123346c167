#include "kernels/sharded/mesh.hpp"

#include "kernels/sharded/exchange.hpp"

namespace attncheck::kernels {
namespace {

std::unique_ptr<Exchange> lay_out(const Mesh& mesh, const attncheck_attention& call, Arena& arena) {
  if (call.exchange == ATTNCHECK_EXCHANGE_RING) return ring(mesh, call, arena);
  if (call.exchange == ATTNCHECK_EXCHANGE_ULYSSES) return ulysses(mesh, call, arena);
  return all_gather(mesh, call, arena);
}

}  // namespace

std::string Mesh::refusal(const attncheck_attention& call) const {
  if (call.mesh <= 1) return local_->refusal(call);
  Arena arena;
  return lay_out(*this, call, arena)->refusal();
}

size_t Mesh::workspace_bytes(const attncheck_attention& call) const {
  if (call.mesh <= 1) return local_->workspace_bytes(call);
  Arena arena;
  lay_out(*this, call, arena);
  return arena.used();
}

void Mesh::forward(const attncheck_attention& call, attncheck_context& context) const {
  if (call.mesh <= 1) return local_->forward(call, context);
  Arena arena(context);
  lay_out(*this, call, arena)->forward(context);
}

void Mesh::backward(const attncheck_attention& call, attncheck_context& context) const {
  if (call.mesh <= 1) return local_->backward(call, context);
  Arena arena(context);
  lay_out(*this, call, arena)->backward(context);
}

int64_t Mesh::mesh_padded_length(int64_t length, int64_t chunks) const { return round_up(length, chunks); }

int64_t Mesh::valid_length(int64_t length, int64_t /*mesh_padded*/) const { return length; }

int64_t Mesh::mask_rows(int64_t local_length, int64_t /*global_length*/, int64_t block) const {
  return round_up(local_length, block);
}

int64_t Mesh::token_in(const Slot& slot) const {
  if (slot.order == ATTNCHECK_ORDER_STRIPED) return slot.index * slot.ranks + slot.rank;
  if (slot.order != ATTNCHECK_ORDER_ZIGZAG) return slot.rank * slot.local_length + slot.index;
  // The second half of a zigzag shard lies as far from the sequence's end as the first does from its start.
  const int64_t margin = slot.rank * slot.local_length / 2;
  if (2 * slot.index < slot.local_length) return margin + slot.index;
  return slot.ranks * slot.local_length - margin - (slot.local_length - slot.index);
}

int64_t Mesh::visitor(int64_t rank, int64_t step, int64_t ranks) const {
  return (rank + ranks - step) % ranks;
}

// After the last step the gradients are one rank short of home.
bool Mesh::travels(Cargo cargo, bool last_step) const { return !last_step || cargo == Cargo::kGradients; }

bool Mesh::meets(const attncheck_attention& call, const ShardExtent& queries, const ShardExtent& keys) const {
  if (queries.valid == 0 || keys.valid == 0) return false;
  if (call.per_sequence != 0) return true;  // the lengths are on the device
  return call.causal == 0 || keys.lowest <= queries.highest + call.q_offset || keys.lowest < call.prefix;
}

int64_t Mesh::heads_per_rank(int64_t heads, int64_t ranks) const { return ceil_div(heads, ranks); }

int64_t Mesh::kv_head_of(const attncheck_attention& call, int64_t head) const {
  return head / (call.q.shape[1] / call.k.shape[1]);
}

attncheck_tensor Mesh::heads_of(const attncheck_tensor& tensor, int axis, int64_t first,
                                int64_t count) const {
  return present(tensor) && tensor.shape[axis] > 1 ? slice(tensor, axis, first, count) : tensor;
}

}  // namespace attncheck::kernels
