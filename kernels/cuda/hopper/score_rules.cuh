// From a tile of dot products to a tile of scores: the softcap, the bias, ALiBi and the masks.
#pragma once

#include "kernels/cuda/hopper/fragments.cuh"
#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class C>
class ScoreRules {
 public:
  using Scores = Accumulator<C::kColumns>;

  __device__ ScoreRules(const Launch& launch, const Shared<C>& shared)
      : launch_(launch), call_(launch.call), shared_(shared) {}

  // What the tile must still be multiplied by. It is positive, and folds into the exponential's argument.
  __device__ float pending_scale() const { return modifies() ? 1.0F : call_.scale; }

  __device__ void begin_item(const Item& item) {
    if constexpr (C::kGeneral) {
      const int64_t first = surveyed_tile(launch_, launch_.rows, item.batch, 0) * C::kRows + item.first_row;
      for (int r = 0; r < 2; ++r) rows_[r] = launch_.rows.tokens[first + own_row(r)];
    }
  }

  // Hidden pairs become -inf. Under a softcap, on_capped(r, c, slope) gets the cap's derivative.
  template <class OnCapped>
  __device__ void apply(Scores& scores, uint32_t stage, unsigned flags, const OnCapped& on_capped) const {
    const Step& step = shared_.steps[stage];
    if constexpr (C::kGeneral) {
      const Token* columns = &shared_.tokens[stage][own_first_column()];
      if (modifies()) {
        scale(scores, on_capped);
        if (call_.bias.rank > 0) add_bias(scores, step);
        if (call_.alibi_slopes.rank > 0) add_alibi(scores, step, columns);
      }
      if ((flags & kPartial) == 0) return;
      hide_by_token(scores, step, columns);
      if (call_.mask.rank > 0) hide_by_mask(scores, step);
    } else if ((flags & kPartial) != 0) {
      hide_by_index(scores, step);
    }
  }

 private:
  static constexpr int kRowAxis = C::kRowsAreQueries ? 2 : 3;
  static constexpr int kColumnAxis = C::kRowsAreQueries ? 3 : 2;

  __device__ bool modifies() const { return C::kGeneral && launch_.modifies_scores; }

  template <class OnCapped>
  __device__ void scale(Scores& scores, const OnCapped& on_capped) const {
    scores.for_each([&](float& score, int, int) { score *= call_.scale; });
    if (call_.softcap == 0.0F) return;
    scores.for_each([&](float& score, int r, int c) {
      const float capped = tanhf(score * launch_.inverse_softcap);
      score = call_.softcap * capped;
      on_capped(r, c, 1.0F - capped * capped);
    });
  }

  // Offsets into a mask or a bias. Past either end they repeat the last token, whose result is not used.
  __device__ int64_t row_offset(const attncheck_tensor& pairs, const Step& step, int r) const {
    const int row = min(step.item.first_row + own_row(r), launch_.rows.length - 1);
    return step.item.batch * pairs.stride[0] + step.query_head * pairs.stride[1] +
           row * pairs.stride[kRowAxis];
  }

  __device__ int64_t column_offset(const attncheck_tensor& pairs, int first_column, int c) const {
    return min(first_column + column_step(c), launch_.columns.length - 1) * pairs.stride[kColumnAxis];
  }

  // A real loop over parts of the tile: with all loads in flight at once, the registers would spill.
  __device__ void add_bias(Scores& scores, const Step& step) const {
    constexpr int kPartColumns = 4;
    const attncheck_tensor& bias = call_.bias;
    const int64_t rows[2] = {row_offset(bias, step, 0), row_offset(bias, step, 1)};
#pragma unroll 1
    for (int part = 0; part < Scores::kOwnColumns / kPartColumns; ++part) {
      const int first_column = step.first_column + own_first_column() + column_step(part * kPartColumns);
      Accumulator<kPartColumns * kQuad> loaded;
      with_element_type(bias.dtype, [&]<class Element>() {
        loaded.for_each([&](float& value, int r, int c) {
          value = static_cast<float>(element<Element>(bias, rows[r] + column_offset(bias, first_column, c)));
        });
      });
      scores.for_each([&](float& score, int r, int c) {
        if (c / kPartColumns == part) score += loaded.at(r, c % kPartColumns);
      });
    }
  }

  __device__ void add_alibi(Scores& scores, const Step& step, const Token* columns) const {
    const float slope = element<float>(call_.alibi_slopes, step.query_head);
    const int shift = static_cast<int>(C::kRowsAreQueries ? call_.q_offset : -call_.q_offset);
    scores.for_each([&](float& score, int r, int c) {
      const int distance = rows_[r].position + shift - columns[column_step(c)].position;
      score = fmaf(-slope, fabsf(static_cast<float>(distance)), score);
    });
  }

  __device__ void hide_by_index(Scores& scores, const Step& step) const {
    const int first_column = step.first_column + own_first_column();
    Interval steps[2];
    for (int r = 0; r < 2; ++r) {
      const Interval seen =
          visible_positions<C::kRowsAreQueries>(call_, step.item.first_row + own_row(r), step.kv_len);
      steps[r] = {seen.first - first_column, min(seen.last, launch_.columns.length - 1) - first_column};
    }
    scores.for_each([&](float& score, int r, int c) {
      if (column_step(c) < steps[r].first || column_step(c) > steps[r].last) score = -INFINITY;
    });
  }

  __device__ void hide_by_token(Scores& scores, const Step& step, const Token* columns) const {
    Interval seen[2];
    for (int r = 0; r < 2; ++r) {
      seen[r] = visible_positions<C::kRowsAreQueries>(call_, rows_[r].position, step.kv_len);
      if (rows_[r].position < 0) seen[r].last = -1;
    }
    scores.for_each([&](float& score, int r, int c) {
      const Token column = columns[column_step(c)];
      const bool visible = (column.position >= seen[r].first) & (column.position <= seen[r].last) &
                           (column.segment == rows_[r].segment);
      if (!visible) score = -INFINITY;
    });
  }

  __device__ void hide_by_mask(Scores& scores, const Step& step) const {
    static_assert(Scores::kOwnColumns <= 32);
    const attncheck_tensor& mask = call_.mask;
    const int64_t rows[2] = {row_offset(mask, step, 0), row_offset(mask, step, 1)};
    const int first_column = step.first_column + own_first_column();
    uint32_t hidden[2] = {};
#pragma unroll 4
    for (int c = 0; c < Scores::kOwnColumns; ++c) {
      for (int r = 0; r < 2; ++r) {
        hidden[r] |= uint32_t{element<uint8_t>(mask, rows[r] + column_offset(mask, first_column, c)) == 0}
                     << c;
      }
    }
    scores.for_each([&](float& score, int r, int c) {
      if ((hidden[r] >> c & 1U) != 0) score = -INFINITY;
    });
  }

  const Launch& launch_;
  const attncheck_attention& call_;
  const Shared<C>& shared_;
  Token rows_[2];
};

}  // namespace attncheck::kernels::cuda::hopper
