// The Hopper backward pass, in two arrangements whose bits both repeat.
//
// In the first, one launch gives dQ, and another dK and dV. Each computes P and dS for itself, which costs
// seven products where five would do, but no gradient leaves registers before it is complete. In the second,
// the fused pass, the launch over keys also adds its shares to dQ (dq_sums.cuh).
//
//   rows      resident   streamed   dots          sums
//   queries   Q, dO      K, V       S, dP         dQ += dS @ K
//   keys      K, V       Q, dO      S', dP'       dK += dS' @ Q, dV += P' @ dO
#include "kernels/cuda/hopper/consumer.cuh"
#include "kernels/cuda/hopper/roles.cuh"
#include "kernels/cuda/hopper/score_rules.cuh"

namespace attncheck::kernels::cuda::hopper {
namespace {

template <class C>
class Backward {
 public:
  __device__ Backward(const Launch& launch, Shared<C>& shared, int warpgroup)
      : launch_(launch),
        shared_(shared),
        pipe_(shared, warpgroup),
        dq_shares_(shared, warpgroup),
        rules_(launch, shared) {}

  __device__ __forceinline__ void run() {
    gradient_.clear();
    dv_.clear();
    Place slot;
    for (unsigned flags = pipe_.await_step(slot); (flags & kStop) == 0; slot = slot.next())
      flags = step(slot, flags);
    if constexpr (C::kFused) dq_shares_.stop(slot);
  }

 private:
  using Pipe = Consumer<C>;
  using Place = typename Pipe::Place;
  using Scores = typename Pipe::Scores;
  using Weights = typename Pipe::Weights;
  // The operands, named for the dot products that they enter.
  static constexpr int kOfScores = 0;
  static constexpr int kOfDp = 1;
  // Reading the LSE early hides its latency, where there are registers to hold it.
  static constexpr bool kEarlyLse = !C::kGeneral && C::kColumns <= 96;
  // So does starting dV before dS is made.
  static constexpr bool kEarlyDv = C::kFused && C::kColumns <= 64;
  // A statistic for each of this thread's rows, or for each of its columns.
  static constexpr int kOwnQueries = C::kRowsAreQueries ? 2 : Scores::kOwnColumns;

  // Returns the next step's flags.
  __device__ __forceinline__ unsigned step(Place slot, unsigned flags) {
    const uint32_t stage = slot.stage();
    if ((flags & kFirstOfItem) != 0) begin_item(shared_.steps[stage].item);
    pipe_.await_rows_if_first(flags);
    Scores p;
    Scores d_p;
    start_dots(p, d_p, slot);
    rules_.prepare(stage, flags);
    if constexpr (kEarlyLse && !C::kFused) read_columns(lse_, shared_.lse[stage]);

    // P. A softcap's derivative goes into dP as the scores are made.
    wait_for_products<C::kComputesDs && !C::kGeneral ? 1 : 0>();
    pin(p.values);
    if constexpr (C::kComputesDs && C::kGeneral) pin(d_p.values);
    rules_.apply(p, stage, flags, [&](int r, int c, float slope) {
      if constexpr (C::kComputesDs) d_p.at(r, c) *= slope;
    });
    if constexpr (!kEarlyLse) read_columns(lse_, shared_.lse[stage]);
    p.for_each([&](float& score, int r, int c) { score = probability(score, lse_[query_at(r, c)]); });

    // dS, and the sums.
    Weights rounded_p;
    Weights rounded_ds;
    if constexpr (kEarlyDv) {
      rounded_p.round_from(p);
      pipe_.start_weighted_sum(dv_, rounded_p, kOfDp, slot);
    }
    wait_for_products<kEarlyDv ? 1 : 0>();
    if constexpr (!C::kFused) pipe_.release_rows_if_last(flags);
    if constexpr (!C::kComputesDv) pipe_.release(kOfDp, slot);
    if constexpr (C::kComputesDs) {
      pin(d_p.values);
      d_p.for_each([&](float& value, int r, int c) { value *= p.at(r, c); });
      rounded_ds.round_from(d_p);
    }
    if constexpr (C::kComputesDv && !kEarlyDv) {
      rounded_p.round_from(p);
      pipe_.start_weighted_sum(dv_, rounded_p, kOfDp, slot);
    }
    if constexpr (C::kFused) dq_shares_.offer_ds(rounded_ds, slot);
    if constexpr (C::kComputesDs) pipe_.start_weighted_sum(gradient_, rounded_ds, kOfScores, slot);

    const Item item = shared_.steps[stage].item;
    if constexpr (!C::kComputesDs) pipe_.release(kOfScores, slot);
    unsigned next_flags = 0;
    if constexpr (C::kFused) {  // under the products, which hide these slow reads of shared memory
      dq_shares_.note_step(slot);
      next_flags = pipe_.await_step(slot.next());
    }
    wait_for_products<0>();
    if constexpr (C::kComputesDv) pipe_.release(kOfDp, slot);
    if constexpr (C::kComputesDs) pipe_.release(kOfScores, slot);
    if constexpr (C::kFused) {
      dq_shares_.multiply_if_own(slot);
      pipe_.release_rows_if_last(flags);
    }
    if ((flags & kLastOfItem) != 0) store(item);
    return C::kFused ? next_flags : pipe_.await_step(slot.next());
  }

  // dP starts from -delta, so that its product leaves dP - delta. The fused pass reads delta under S.
  __device__ __forceinline__ void start_dots(Scores& scores, Scores& d_p, Place slot) {
    if constexpr (C::kFused) {
      if constexpr (kEarlyLse) read_columns(lse_, shared_.lse[slot.stage()]);
      pipe_.start_dots(scores, kOfScores, slot);
    }
    pipe_.await(kOfDp, slot);
    if constexpr (C::kComputesDs) {
      read_columns(minus_delta_, shared_.minus_delta[slot.stage()]);
      d_p.for_each([&](float& value, int r, int c) { value = minus_delta_[query_at(r, c)]; });
      pin(d_p.values);
    }
    pipe_.take_turn();
    if constexpr (!C::kFused) pipe_.start_dots(scores, kOfScores, slot);
    if constexpr (C::kComputesDs) pipe_.start_dots(d_p, kOfDp, slot, true);
    pipe_.pass_turn();
  }

  __device__ __forceinline__ void begin_item(const Item& item) {
    rules_.begin_item(item);
    if constexpr (C::kRowsAreQueries) {
      const Statistics& statistics = launch_.statistics;
      const int64_t first =
          (int64_t{item.batch} * launch_.rows.heads + item.head) * statistics.pitch + item.first_row;
      for (int r = 0; r < 2; ++r) {
        lse_[r] = statistics.lse[first + own_row(r)];
        minus_delta_[r] = statistics.minus_delta[first + own_row(r)];
      }
    }
  }

  __device__ static int query_at(int r, int c) { return C::kRowsAreQueries ? r : c; }

  // Where the columns are queries, their statistics change with each step.
  __device__ static void read_columns(float (&own)[kOwnQueries], const float* tile) {
    if constexpr (!C::kRowsAreQueries) {
#pragma unroll
      for (int c = 0; c < kOwnQueries; ++c) own[c] = tile[own_first_column() + column_step(c)];
    }
  }

  // The clamp keeps P finite where scores are so large that the LSE's rounding exceeds them by far.
  __device__ float probability(float score, float lse) const {
    const float exponent = C::kGeneral ? fmaf(score, rules_.pending_scale(), -lse) * kLog2E
                                       : fmaf(score, rules_.pending_scale() * kLog2E, -lse);
    return fast_exp2(fminf(exponent, 0.0F));
  }

  __device__ __forceinline__ void store(const Item& item) {
    const attncheck_attention& call = launch_.call;
    if constexpr (C::kComputesDs) {
      pin(gradient_.values);
      store_rows<C>(gradient_, {call.scale, call.scale}, C::kRowsAreQueries ? call.dq : call.dk, item);
    }
    if constexpr (C::kComputesDv) {
      pin(dv_.values);
      store_rows<C>(dv_, {1.0F, 1.0F}, call.dv, item);
    }
  }

  const Launch& launch_;
  const Shared<C>& shared_;
  Pipe pipe_;
  DqShares<C> dq_shares_;
  ScoreRules<C> rules_;
  float lse_[kOwnQueries], minus_delta_[kOwnQueries];
  typename Pipe::Sums gradient_;  // dQ or dK
  typename Pipe::Sums dv_;
};

template <int kHeadDim>
void launch_at_head_dim(const Launch& launch, const Target& target) {
  if (target.pass == Pass::kDq) return launch_variant<Backward, Pass::kDq, kHeadDim>(launch, target);
  if constexpr (fuses_dk_dv(kHeadDim)) {
    if (target.pass == Pass::kFused) return launch_variant<Backward, Pass::kFused, kHeadDim>(launch, target);
    launch_variant<Backward, Pass::kDkDv, kHeadDim>(launch, target);
  } else if (target.pass == Pass::kDk) {
    launch_variant<Backward, Pass::kDk, kHeadDim>(launch, target);
  } else {
    launch_variant<Backward, Pass::kDv, kHeadDim>(launch, target);
  }
}

}  // namespace

void launch_backward(const Launch& launch, const Target& target) {
  with_head_dim(target.head_dim, [&]<int kHeadDim>() { launch_at_head_dim<kHeadDim>(launch, target); });
}

}  // namespace attncheck::kernels::cuda::hopper
