// Ring: the queries stay, while K and V go round with their segment ids, positions and gradients. A rank's
// partial results stay in float32, so that O and dQ are rounded once, as on one device.
#include <limits>
#include <utility>

#include "kernels/sharded/exchange.hpp"

namespace attncheck::kernels {
namespace {

enum class Direction : uint8_t { kForward, kBackward };

constexpr float kEmptyLse = -std::numeric_limits<float>::infinity();

class Ring : public Exchange {
 public:
  Ring(const Mesh& mesh, const Call& whole, Arena& arena)
      : Exchange(mesh, whole, {.of_shard = whole.block_q}, {.of_shard = whole.block_kv}, arena) {
    const auto by_query = [&](const attncheck_tensor& like) {
      return ShardedTensor(arena, as_float32(like), ranks_, queries_.slots());
    };
    const auto by_key = [&](const attncheck_tensor& like) {
      return ShardedTensor(arena, like, ranks_, keys_.slots());
    };
    const attncheck_tensor one_channel = slice(whole.q, 3, 0, 1);
    if (!lse_) lse_ = by_query(one_channel);
    step_lse_ = by_query(one_channel);
    step_out_ = by_query(whole.out);
    merged_out_ = by_query(whole.out);
    step_dq_ = by_query(whole.dq);
    dq_sum_ = by_query(whole.dq);
    step_dk_ = by_key(whole.dk);
    step_dv_ = by_key(whole.dv);

    const attncheck_tensor by_batch{nullptr, ATTNCHECK_INT32, 2, {batch(), 1}, {}};
    q_positions_ = ShardedTensor(arena, by_batch, ranks_, queries_.slots());
    kv_positions_ = by_key(by_batch);
    if (present(whole.q_lens)) q_lens_ = ShardedTensor(arena, by_batch, ranks_, 1);
    if (present(whole.kv_lens)) kv_lens_ = ShardedTensor(arena, by_batch, ranks_, 1);
    travellers_ = {{Cargo::kKeys, &k_, by_key(whole.k)},
                   {Cargo::kValues, &v_, by_key(whole.v)},
                   {Cargo::kSegments, &kv_segments_, by_key(whole.kv_segments)},
                   {Cargo::kPositions, &kv_positions_, by_key(by_batch)},
                   {Cargo::kGradients, &dk_sum_, by_key(as_float32(whole.dk))},
                   {Cargo::kGradients, &dv_sum_, by_key(as_float32(whole.dv))}};

    // The ranks that hold queries come first, in every order.
    while (busy_ < ranks_ && queries_.extent(busy_).valid > 0) ++busy_;
    take_shard_pairs(arena, keys_.slots(), ranks_);
    std::vector<Call> samples;
    for (const bool with_sinks : {false, true}) {
      if (with_sinks && !present(whole.sinks)) continue;
      const Turn widest{0, 0, mesh.local().takes_positions_by_batch() ? ranks_ : 1, with_sinks};
      samples.push_back(step_of(Direction::kForward, widest));
      samples.push_back(step_of(Direction::kBackward, widest));
    }
    take_scratch(arena, std::move(samples));
  }

 private:
  struct Traveller {
    Cargo cargo;
    ShardedTensor* held;
    ShardedTensor arriving;
  };

  // Consecutive ranks, which hold the keys of consecutive visitors.
  struct Turn {
    int64_t rank, visitor, count;
    bool with_sinks;
  };

  void attend() override {
    deal_positions();
    mover_.zero(merged_out_.all(), stream());
    mover_.fill(lse_.all(), kEmptyLse, stream());
    for (int64_t step = 0; step < ranks_; ++step) {
      mover_.fill(busy(step_lse_), kEmptyLse, stream());
      take_turns(Direction::kForward, step);
      mover_.merge({busy(merged_out_), busy(lse_)}, {busy(step_out_), busy(step_lse_)}, stream());
      pass_on(step, false);
    }
    mover_.copy(out_.all(), merged_out_.all(), stream());
  }

  // Each step sees the final O and LSE, so its gradients are plain terms of the sums.
  void differentiate() override {
    deal_positions();
    mover_.zero(dq_sum_.all(), stream());
    for (int64_t step = 0; step < ranks_; ++step) {
      for (const ShardedTensor* term : {&step_dq_, &step_dk_, &step_dv_}) mover_.zero(busy(*term), stream());
      take_turns(Direction::kBackward, step);
      mover_.add(busy(dq_sum_), busy(step_dq_), stream());
      mover_.add(busy(dk_sum_), busy(step_dk_), stream());
      mover_.add(busy(dv_sum_), busy(step_dv_), stream());
      pass_on(step, true);
    }
    mover_.copy(dq_.all(), dq_sum_.all(), stream());
  }

  attncheck_tensor busy(const ShardedTensor& tensor) const { return tensor.of(0, busy_); }

  int64_t batch() const { return whole_.q.shape[0]; }

  // Each batch row of each rank gets its own, so that ranks can be stacked.
  void deal_positions() const {
    const auto repeat = [&](const ShardedTensor& shards, attncheck_tensor from, int64_t rank_stride,
                            int64_t batch_stride) {
      const attncheck_tensor to = shards.by_rank();
      from = {from.data, from.dtype, 4, {ranks_, batch(), 1, to.shape[3]}, {rank_stride, batch_stride, 0, 1}};
      mover_.copy(to, from, stream());
    };
    repeat(q_positions_, queries_.positions(), queries_.slots(), 0);
    repeat(kv_positions_, keys_.positions(), keys_.slots(), 0);
    if (q_lens_) repeat(q_lens_, whole_.q_lens, 0, 1);
    if (kv_lens_) repeat(kv_lens_, whole_.kv_lens, 0, 1);
  }

  Call step_of(Direction direction, const Turn& turn) const {
    const auto own = [&](const ShardedTensor& shards) { return shards.of(turn.rank, turn.count); };
    const auto positions = [&](const ShardedTensor& shards) {
      return turn.count > 1 ? as_segments(own(shards)) : flattened(slice(own(shards), 0, 0, 1));
    };
    Call call = with_pairs(call_of(turn.rank, turn.count));
    for (attncheck_tensor* pairs : {&call.mask, &call.block_map, &call.bias, &call.d_bias}) {
      if (present(*pairs)) *pairs = slice(*pairs, 0, turn.rank * batch(), turn.count * batch());
    }
    call.k = own(k_);
    call.v = own(v_);
    call.kv_segments = as_segments(own(kv_segments_));
    call.q_positions = positions(q_positions_);
    call.kv_positions = positions(kv_positions_);
    call.kv_valid = keys_.extent(turn.visitor).valid;
    if (q_lens_) call.q_lens = flattened(own(q_lens_));
    if (kv_lens_) call.kv_lens = flattened(own(kv_lens_));
    call.dq = own(step_dq_);
    call.dk = own(step_dk_);
    call.dv = own(step_dv_);
    if (!turn.with_sinks) call.sinks = call.d_sinks = {};
    if (direction == Direction::kForward) {
      call.out = own(step_out_);
      call.lse = as_lse(own(step_lse_));
    }
    return call;
  }

  std::vector<Turn> turns_at(int64_t step) const {
    std::vector<Turn> turns;
    const bool with_sinks = present(whole_.sinks) && mesh_.takes_sinks(step);
    for (int64_t rank = 0; rank < busy_; ++rank) {
      const int64_t visitor = mesh_.visitor(rank, step, ranks_);
      if (!with_sinks && !mesh_.meets(whole_, queries_.extent(rank), keys_.extent(visitor))) continue;
      const bool follows = !turns.empty() && rank == turns.back().rank + turns.back().count &&
                           visitor == turns.back().visitor + turns.back().count;
      if (!follows) turns.push_back({rank, visitor, 0, with_sinks});
      ++turns.back().count;
    }
    return turns;
  }

  // A launch for each rank at each step would keep a GPU waiting on the host.
  void take_turns(Direction direction, int64_t step) const {
    const Pass pass =
        direction == Direction::kForward ? &AttentionKernel::forward : &AttentionKernel::backward;
    for (const Turn& turn : turns_at(step)) {
      const Call stacked = step_of(direction, turn);
      const attncheck_tensor rows = queries_.parts(queries_.tokens(), turn.rank, turn.count);
      const attncheck_tensor columns = keys_.parts(keys_.tokens(), turn.visitor, turn.count);
      deal_pairs(stacked, whole_.mask, whole_.bias, rows, columns);
      const int64_t at_once = mesh_.local().takes_positions_by_batch() ? turn.count : 1;
      for (int64_t n = 0; n < turn.count; n += at_once) {
        const Call call = step_of(direction, {turn.rank + n, turn.visitor + n, at_once, turn.with_sinks});
        run(pass, call);
        if (direction == Direction::kBackward) add_d_sinks(call);
      }
      if (direction == Direction::kBackward) add_d_bias(stacked, d_bias_sum_, rows, columns);
    }
  }

  // Each rank sends what it holds to the next, and the last to the first.
  void pass_on(int64_t step, bool with_gradients) {
    const int64_t last = ranks_ - 1;
    for (auto& [cargo, held, arriving] : travellers_) {
      if (!*held || (cargo == Cargo::kGradients && !with_gradients) || !mesh_.travels(cargo, step == last))
        continue;
      mover_.copy(flattened(arriving.of(1, last)), flattened(held->of(0, last)), stream());
      mover_.copy(flattened(arriving.of(0)), flattened(held->of(last)), stream());
      std::swap(*held, arriving);
    }
  }

  ShardedTensor q_positions_, kv_positions_, q_lens_, kv_lens_;
  ShardedTensor step_out_, step_lse_, step_dq_, step_dk_, step_dv_;
  ShardedTensor merged_out_, dq_sum_;
  std::vector<Traveller> travellers_;
  int64_t busy_ = 0;
};

}  // namespace

std::unique_ptr<Exchange> ring(const Mesh& mesh, const attncheck_attention& whole, Arena& arena) {
  return std::make_unique<Ring>(mesh, whole, arena);
}

}  // namespace attncheck::kernels
