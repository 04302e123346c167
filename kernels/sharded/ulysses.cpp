// Ulysses: an all-to-all turns shards of the tokens into shards of the heads, and another turns them back.
// Where the heads do not divide, the last ranks get fewer or none. Where a group of query heads is cut, each
// part gets a copy of its KV head, and their gradients are added.
#include <algorithm>
#include <array>
#include <numeric>

#include "kernels/sharded/exchange.hpp"

namespace attncheck::kernels {
namespace {

constexpr int kHeadAxis = 2;  // of ShardedTensor::by_rank

class Ulysses : public Exchange {
 public:
  Ulysses(const Mesh& mesh, const Call& whole, Arena& arena)
      : Exchange(mesh, whole, {.of_joined = whole.block_q}, {.of_joined = whole.block_kv}, arena),
        heads_(whole.q.shape[1]),
        share_(mesh.heads_per_rank(heads_, ranks_)),
        group_(std::gcd(share_, heads_ / whole.k.shape[1])),
        busy_(std::min(ranks_, ceil_div(heads_, share_))),
        own_(whole) {
    const int64_t rows = queries_.joined_slots();
    const int64_t columns = keys_.joined_slots();
    for (const auto member : kByQuery) own_.*member = take_like(arena, whole.*member, share_, rows);
    for (const auto member : kByKey) own_.*member = take_like(arena, whole.*member, share_ / group_, columns);
    own_.q_segments = take_like(arena, whole.q_segments, 1, rows);
    own_.kv_segments = take_like(arena, whole.kv_segments, 1, columns);
    take_pairs(arena, {share_, rows, columns, rows});
    take_scratch(arena, {turn_of(0), turn_of(busy_ - 1)});
  }

 private:
  static constexpr std::array kByQuery{&Call::q,     &Call::out,   &Call::lse,
                                       &Call::d_out, &Call::d_lse, &Call::dq};
  static constexpr std::array kByKey{&Call::k, &Call::v, &Call::dk, &Call::dv};
  static constexpr std::array kByHead{&Call::alibi_slopes, &Call::sinks, &Call::d_sinks};

  void attend() override {
    gather_segments();
    for (int64_t rank = 0; rank < busy_; ++rank) {
      const Call call = receive_inputs(rank);
      run(&AttentionKernel::forward, call);
      send_heads(out_, call.out, rank);
      send_heads(lse_, call.lse, rank);
    }
  }

  void differentiate() override {
    gather_segments();
    for (int64_t rank = 0; rank < busy_; ++rank) {
      const Call call = receive_inputs(rank);
      receive_heads(call.out, out_, rank);
      receive_heads(call.lse, lse_, rank);
      receive_heads(call.d_out, d_out_, rank);
      if (d_lse_) receive_heads(call.d_lse, d_lse_, rank);
      run(&AttentionKernel::backward, call);
      send_heads(dq_, call.dq, rank);
      add_kv_heads(dk_sum_, call.dk, rank);
      add_kv_heads(dv_sum_, call.dv, rank);
      add_d_bias(call, pairs_of(d_bias_sum_, rank), queries_.tokens(), keys_.tokens());
    }
  }

  int64_t head_count(int64_t rank) const { return std::min(share_, heads_ - rank * share_); }

  Call turn_of(int64_t rank) const {
    const int64_t heads = head_count(rank);
    Call call = call_of(rank);
    for (const auto member : kByQuery) call.*member = dense_with_heads(own_.*member, heads);
    for (const auto member : kByKey) call.*member = dense_with_heads(own_.*member, heads / group_);
    call.lse = as_lse(call.lse);
    call.d_lse = as_lse(call.d_lse);
    call.q_segments = as_segments(own_.q_segments);
    call.kv_segments = as_segments(own_.kv_segments);
    call.q_positions = queries_.positions();
    call.kv_positions = keys_.positions();
    call.q_valid = queries_.valid();
    call.kv_valid = keys_.valid();
    for (const auto member : kByHead) call.*member = mesh_.heads_of(whole_.*member, 0, rank * share_, heads);
    return with_pairs(call);
  }

  void gather_segments() const {
    if (!q_segments_) return;
    mover_.zero(own_.q_segments, stream());
    mover_.zero(own_.kv_segments, stream());
    join(own_.q_segments, q_segments_);
    join(own_.kv_segments, kv_segments_);
  }

  attncheck_tensor pairs_of(const attncheck_tensor& whole, int64_t rank) const {
    return mesh_.heads_of(whole, 1, rank * share_, head_count(rank));
  }

  Call receive_inputs(int64_t rank) const {
    const Call call = turn_of(rank);
    receive_heads(call.q, q_, rank);
    receive_kv_heads(call.k, k_, rank);
    receive_kv_heads(call.v, v_, rank);
    deal_pairs(call, pairs_of(whole_.mask, rank), pairs_of(whole_.bias, rank), queries_.tokens(),
               keys_.tokens());
    return call;
  }

  // One rank's query heads, in every rank's shard.
  attncheck_tensor heads_in(const ShardedTensor& shards, int64_t rank) const {
    return slice(shards.by_rank(), kHeadAxis, rank * share_, head_count(rank));
  }

  void receive_heads(const attncheck_tensor& own, const ShardedTensor& shards, int64_t rank) const {
    mover_.zero(own, stream());
    mover_.copy(shards.places_in(own), heads_in(shards, rank), stream());
  }

  void send_heads(const ShardedTensor& shards, const attncheck_tensor& own, int64_t rank) const {
    if (shards) mover_.copy(heads_in(shards, rank), shards.places_in(own), stream());
  }

  // Calls move(own, in the shards) for each run of the rank's KV heads that follow each other in the shards.
  template <class Move>
  void for_kv_runs(const attncheck_tensor& own, const ShardedTensor& shards, int64_t rank,
                   const Move& move) const {
    const auto source = [&](int64_t n) { return mesh_.kv_head_of(whole_, rank * share_ + n * group_); };
    for (int64_t first = 0, count = 0; first < own.shape[1]; first += count) {
      for (count = 1; first + count < own.shape[1] && source(first + count) == source(first) + count;)
        ++count;
      move(slice(shards.places_in(own), kHeadAxis, first, count),
           slice(shards.by_rank(), kHeadAxis, source(first), count));
    }
  }

  void receive_kv_heads(const attncheck_tensor& own, const ShardedTensor& shards, int64_t rank) const {
    mover_.zero(own, stream());
    for_kv_runs(own, shards, rank,
                [&](const auto& to, const auto& from) { mover_.copy(to, from, stream()); });
  }

  void add_kv_heads(const ShardedTensor& sums, const attncheck_tensor& own, int64_t rank) const {
    for_kv_runs(own, sums, rank, [&](const auto& from, const auto& to) { mover_.add(to, from, stream()); });
  }

  const int64_t heads_;
  const int64_t share_;  // query heads of each rank but the last ones
  const int64_t group_;  // query heads for each of a rank's KV heads
  const int64_t busy_;   // ranks with any head
  Call own_;             // the buffers of the rank whose turn it is
};

}  // namespace

std::unique_ptr<Exchange> ulysses(const Mesh& mesh, const attncheck_attention& whole, Arena& arena) {
  return std::make_unique<Ulysses>(mesh, whole, arena);
}

}  // namespace attncheck::kernels
