// All-gather: each rank attends from its own queries to every rank's keys. dK and dV come back by a
// reduce-scatter.
#include "kernels/sharded/exchange.hpp"

namespace attncheck::kernels {
namespace {

class AllGather : public Exchange {
 public:
  AllGather(const Mesh& mesh, const Call& whole, Arena& arena)
      : Exchange(mesh, whole, {.of_shard = whole.block_q}, {.of_shard = whole.block_kv}, arena) {
    const auto joined = [&](const attncheck_tensor& like) {
      return take_like(arena, like, as_token_rows(like).shape[1], keys_.joined_slots());
    };
    all_k_ = joined(whole.k);
    all_v_ = joined(whole.v);
    all_segments_ = joined(whole.kv_segments);
    all_dk_ = joined(whole.dk);
    all_dv_ = joined(whole.dv);
    take_shard_pairs(arena, keys_.joined_slots());
    take_scratch(arena, {turn_of(0)});
  }

 private:
  void attend() override {
    gather_keys();
    for (int64_t rank = 0; rank < ranks_; ++rank) take_turn(&AttentionKernel::forward, rank);
  }

  void differentiate() override {
    gather_keys();
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const Call call = take_turn(&AttentionKernel::backward, rank);
      add_d_sinks(call);
      add_d_bias(call, d_bias_sum_, queries_.part(queries_.tokens(), rank), keys_.tokens());
      mover_.add(dk_sum_.by_rank(), dk_sum_.places_in(all_dk_), stream());
      mover_.add(dv_sum_.by_rank(), dv_sum_.places_in(all_dv_), stream());
    }
  }

  // Every rank would receive the same bytes, so one copy serves each in its turn.
  void gather_keys() const {
    join(all_k_, k_);
    join(all_v_, v_);
    join(all_segments_, kv_segments_);
  }

  Call turn_of(int64_t rank) const {
    Call call = call_of(rank);
    call.k = all_k_;
    call.v = all_v_;
    call.kv_segments = as_segments(all_segments_);
    call.kv_positions = keys_.positions();
    call.kv_valid = keys_.valid();
    call.dk = all_dk_;
    call.dv = all_dv_;
    return with_pairs(call);
  }

  Call take_turn(Pass pass, int64_t rank) const {
    const Call call = turn_of(rank);
    deal_pairs(call, whole_.mask, whole_.bias, queries_.part(queries_.tokens(), rank), keys_.tokens());
    run(pass, call);
    return call;
  }

  attncheck_tensor all_k_{}, all_v_{}, all_segments_{}, all_dk_{}, all_dv_{};
};

}  // namespace

std::unique_ptr<Exchange> all_gather(const Mesh& mesh, const attncheck_attention& whole, Arena& arena) {
  return std::make_unique<AllGather>(mesh, whole, arena);
}

}  // namespace attncheck::kernels
