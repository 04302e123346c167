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

    const attncheck_tensor one_row{nullptr, ATTNCHECK_INT32, 2, {1, 1}, {}};
    kv_positions_ = by_key(one_row);
    travellers_ = {{Cargo::kKeys, &k_, by_key(whole.k)},
                   {Cargo::kValues, &v_, by_key(whole.v)},
                   {Cargo::kSegments, &kv_segments_, by_key(whole.kv_segments)},
                   {Cargo::kPositions, &kv_positions_, by_key(one_row)},
                   {Cargo::kGradients, &dk_sum_, by_key(as_float32(whole.dk))},
                   {Cargo::kGradients, &dv_sum_, by_key(as_float32(whole.dv))}};
    take_shard_pairs(arena, keys_.slots());
    take_scratch(arena, {step_of(Direction::kForward, 0, 0), step_of(Direction::kBackward, 0, 0)});

    // The ranks that hold queries come first, in every order.
    while (busy_ < ranks_ && queries_.extent(busy_).valid > 0) ++busy_;
  }

 private:
  struct Traveller {
    Cargo cargo;
    ShardedTensor* held;
    ShardedTensor arriving;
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

  void deal_positions() const { mover_.copy(flattened(kv_positions_.all()), keys_.positions(), stream()); }

  Call step_of(Direction direction, int64_t rank, int64_t visitor) const {
    Call call = call_of(rank);
    call.k = k_.of(rank);
    call.v = v_.of(rank);
    call.kv_segments = as_segments(kv_segments_.of(rank));
    call.kv_positions = flattened(kv_positions_.of(rank));
    call.kv_valid = keys_.extent(visitor).valid;
    call.dq = step_dq_.of(rank);
    call.dk = step_dk_.of(rank);
    call.dv = step_dv_.of(rank);
    if (direction == Direction::kForward) {
      call.out = step_out_.of(rank);
      call.lse = as_lse(step_lse_.of(rank));
    }
    return with_pairs(call);
  }

  void take_turns(Direction direction, int64_t step) const {
    for (int64_t rank = 0; rank < busy_; ++rank) {
      const int64_t visitor = mesh_.visitor(rank, step, ranks_);
      if (!mesh_.meets(whole_, queries_.extent(rank), keys_.extent(visitor))) continue;
      const Call call = step_of(direction, rank, visitor);
      deal_pairs(call, whole_.mask, whole_.bias, queries_.part(queries_.tokens(), rank),
                 keys_.part(keys_.tokens(), visitor));
      run(direction == Direction::kForward ? &AttentionKernel::forward : &AttentionKernel::backward, call);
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

  ShardedTensor kv_positions_;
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
