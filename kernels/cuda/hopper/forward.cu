// The Hopper forward pass. Each step starts Q @ K' for its own tile and P @ V for the tile before, and takes
// the softmax while P @ V runs. The steps of successive items form one stream, so nothing drains between
// them.
#include "kernels/cuda/hopper/consumer.cuh"
#include "kernels/cuda/hopper/roles.cuh"
#include "kernels/cuda/hopper/score_rules.cuh"
#include "kernels/cuda/hopper/softmax.cuh"

namespace attncheck::kernels::cuda::hopper {
namespace {

template <class C>
class Forward {
 public:
  __device__ Forward(const Launch& launch, Shared<C>& shared, int warpgroup)
      : launch_(launch),
        shared_(shared),
        pipe_(shared, warpgroup),
        rules_(launch, shared),
        softmax_(rules_.pending_scale()) {}

  __device__ __forceinline__ void run() {
    out_.clear();
    Place slot;
    if (C::kRagged && (pipe_.await_step(slot) & kStop) != 0) return;  // the host could not count the items
    first_step(slot);
    slot = slot.next();
    for (unsigned flags = pipe_.await_step(slot); (flags & kStop) == 0; slot = slot.next())
      flags = step(slot, flags);
    last_step(slot.previous());
  }

 private:
  using Pipe = Consumer<C>;
  using Place = typename Pipe::Place;
  using Scores = typename Pipe::Scores;
  static constexpr int kKeys = 0;
  static constexpr int kValues = 1;

  __device__ __forceinline__ void first_step(Place slot) {
    const unsigned flags = pipe_.await_step(slot);
    Scores scores;
    pipe_.await_rows_if_first(flags);
    pipe_.take_turn();
    pipe_.start_dots(scores, kKeys, slot);
    pipe_.pass_turn();
    begin_item(slot);
    rules_.prepare(slot.stage(), flags);
    wait_for_products<0>();
    float shrink[2];
    softmax_step(scores, slot, flags, shrink);
    weights_.round_from(scores);
  }

  // Returns the next step's flags.
  __device__ __forceinline__ unsigned step(Place slot, unsigned flags) {
    Scores scores;
    pipe_.await_rows_if_first(flags);
    pipe_.take_turn();
    pipe_.start_dots(scores, kKeys, slot);
    pipe_.await(kValues, slot.previous());
    pipe_.start_weighted_sum(out_, weights_, kValues, slot.previous());
    pipe_.pass_turn();

    const bool new_item = (flags & kFirstOfItem) != 0;
    const Item previous_item = item_;
    const int previous_end_row = end_row_;
    float normaliser[2];
    if (new_item) {
      finish_rows(normaliser);
      begin_item(slot);
    }
    rules_.prepare(slot.stage(), flags);
    wait_for_products<1>();
    float shrink[2];
    const bool shrinks = softmax_step(scores, slot, flags, shrink);
    // This wait is a loop, which also keeps the assembler from lifting the next wait above the exponentials.
    const unsigned next_flags = pipe_.await_step(slot.next());

    wait_for_products<0>();
    pin(out_.values);
    pipe_.release(kValues, slot.previous());
    weights_.round_from(scores);
    if (new_item) {
      store_rows<C>(out_, normaliser, launch_.call.out, previous_item, previous_end_row);
    } else if (shrinks) {
      out_.for_each([&](float& sum, int r, int) { sum *= shrink[r]; });
    }
    return next_flags;
  }

  __device__ __forceinline__ void last_step(Place slot) {
    pipe_.await(kValues, slot);
    pipe_.start_weighted_sum(out_, weights_, kValues, slot);
    float normaliser[2];
    finish_rows(normaliser);
    wait_for_products<0>();
    pin(out_.values);
    store_rows<C>(out_, normaliser, launch_.call.out, item_, end_row_);
  }

  __device__ __forceinline__ void begin_item(Place slot) {
    item_ = shared_.steps[slot.stage()].item;
    if constexpr (C::kRagged) end_row_ = shared_.ragged_steps[slot.stage()].end_row;
    rules_.begin_item(item_);
  }

  // From finished dot products to weights.
  __device__ __forceinline__ bool softmax_step(Scores& scores, Place slot, unsigned flags,
                                               float (&shrink)[2]) {
    pin(scores.values);
    pipe_.release_rows_if_last(flags);
    rules_.apply(scores, slot.stage(), flags, [](int, int, float) {});
    pipe_.release(kKeys, slot);
    return softmax_.absorb(scores, shrink);
  }

  __device__ __forceinline__ void finish_rows(float (&normaliser)[2]) {
    OnlineSoftmax::Totals totals = softmax_.finish();
    if (C::kRagged && launch_.call.sinks.rank > 0)
      softmax_.add_sink(totals, element<float>(launch_.call.sinks, item_.head),
                        launch_.call.sink_in_lse != 0);
    const Axis& rows = launch_.rows;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      normaliser[r] = totals.normaliser[r];
      const int row = item_.first_row + own_row(r);
      if (launch_.call.lse.rank == 0 || row >= min(rows.length, end_row_) || own_first_column() != 0)
        continue;
      element<float>(launch_.call.lse, (int64_t{item_.batch} * rows.heads + item_.head) * rows.length + row) =
          totals.lse[r];
    }
  }

  const Launch& launch_;
  const Shared<C>& shared_;
  Pipe pipe_;
  ScoreRules<C> rules_;
  OnlineSoftmax softmax_;
  Item item_;
  int end_row_ = INT_MAX;
  typename Pipe::Weights weights_;
  typename Pipe::Sums out_;
};

}  // namespace

void launch_forward(const Launch& launch, const Target& target) {
  with_head_dim(target.head_dim,
                [&]<int kHeadDim>() { launch_variant<Forward, Pass::kForward, kHeadDim>(launch, target); });
}

}  // namespace attncheck::kernels::cuda::hopper
