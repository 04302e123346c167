// From a tile of dot products to a tile of scores: the softcap, the bias, ALiBi and the masks.
#pragma once

#include "kernels/cuda/hopper/softmax.cuh"
#include "kernels/cuda/hopper/visibility.cuh"

namespace attncheck::kernels::cuda::hopper {

template <class C>
class ScoreRules {
 public:
  using Scores = Accumulator<C::kColumns>;

  __device__ ScoreRules(const Launch& launch, const Shared<C>& shared)
      : launch_(launch), call_(launch.call), shared_(shared) {}

  // What the tile must still be multiplied by. It is positive, and folds into the exponential's argument.
  __device__ float pending_scale() const { return scales_first() ? 1.0F : call_.scale; }

  __device__ void begin_item(const Item& item) {
    if constexpr (C::kGeneral) {
      const int64_t first = surveyed_tile(launch_, launch_.rows, item.batch, 0) * C::kRows + item.first_row;
      for (int r = 0; r < 2; ++r) rows_[r] = launch_.rows.tokens[first + own_row(r)];
    }
  }

  // The part of the masking that needs no score, and so can run under the product.
  __device__ void prepare(uint32_t stage, unsigned flags) {
    shown_[0] = shown_[1] = ~0U;
    if ((flags & kPartial) == 0) return;
    const Step& step = shared_.steps[stage];
    if (!has_positions()) show_by_index(step, C::kRagged ? shared_.ragged_steps[stage].shift : 0);
    if (C::kGeneral && call_.mask.rank > 0) show_by_mask(step);
  }

  // Hidden pairs become -inf. Under a softcap, on_capped(r, c, slope) gets the cap's derivative.
  template <class OnCapped>
  __device__ void apply(Scores& scores, uint32_t stage, unsigned flags, const OnCapped& on_capped) const {
    const Step& step = shared_.steps[stage];
    if (C::kRagged && scales_first()) scale_and_cap(scores, call_.scale, call_.softcap);
    if constexpr (C::kGeneral) {
      const Token* columns = &shared_.tokens[stage][own_first_column()];
      if (scales_first()) {
        scale(scores, on_capped);
        if (call_.bias.rank > 0) add_bias(scores, step);
      }
      if (call_.alibi_slopes.rank > 0) add_alibi(scores, step, columns);
      if ((flags & kPartial) == 0) return;
      if (has_positions()) hide_by_position(scores, step, columns);
      if (call_.q_segments.rank > 0) hide_by_segment(scores, columns);
    }
    if ((flags & kPartial) != 0) hide_unshown(scores);
  }

 private:
  static constexpr int kRowAxis = C::kRowsAreQueries ? 2 : 3;
  static constexpr int kColumnAxis = C::kRowsAreQueries ? 3 : 2;

  static_assert(Scores::kOwnColumns <= 32, "a row's columns are the bits of one word");

  __device__ bool scales_first() const { return (C::kGeneral || C::kRagged) && launch_.scales_first; }
  __device__ bool has_positions() const {
    return C::kGeneral && (call_.q_positions.rank > 0 || call_.kv_positions.rank > 0);
  }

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
    const float slope = step.alibi_slope;
    const int shift = static_cast<int>(C::kRowsAreQueries ? call_.q_offset : -call_.q_offset);
    scores.for_each([&](float& score, int r, int c) {
      const int distance = rows_[r].position + shift - columns[column_step(c)].position;
      score = fmaf(-slope, fabsf(static_cast<float>(distance)), score);
    });
  }

  // The bits of this thread's columns that lie fewer than `steps` beyond its first.
  __device__ static uint32_t columns_within(int steps) {
    steps = max(steps, 0);
    const int count = steps / 8 * 2 + min(steps % 8, 2);
    return count >= 32 ? ~0U : (1U << count) - 1;
  }

  __device__ void show_by_index(const Step& step, int shift) {
    const int first_column = step.first_column + own_first_column();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Interval seen =
          visible_positions<C::kRowsAreQueries>(call_, step.item.first_row + own_row(r) + shift, step.kv_len);
      const int end = min(seen.last + 1, launch_.columns.length);
      shown_[r] = columns_within(end - first_column) & ~columns_within(seen.first - first_column);
    }
  }

  __device__ void show_by_mask(const Step& step) {
    const attncheck_tensor& mask = call_.mask;
    const int64_t rows[2] = {row_offset(mask, step, 0), row_offset(mask, step, 1)};
    const int first_column = step.first_column + own_first_column();
#pragma unroll 4
    for (int c = 0; c < Scores::kOwnColumns; ++c) {
      for (int r = 0; r < 2; ++r) {
        const bool hidden = element<uint8_t>(mask, rows[r] + column_offset(mask, first_column, c)) == 0;
        shown_[r] &= ~(uint32_t{hidden} << c);
      }
    }
  }

  // Row by row, so that the compiler moves the bits into predicates several at a time.
  __device__ void hide_unshown(Scores& scores) const {
    constexpr uint32_t kAllColumns = ~0U >> (32 - Scores::kOwnColumns);
    if (__all_sync(kAllLanes, (shown_[0] & shown_[1] & kAllColumns) == kAllColumns) != 0) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int c = 0; c < Scores::kOwnColumns; ++c) {
        if ((shown_[r] & 1U << c) == 0) scores.at(r, c) = -INFINITY;
      }
    }
  }

  __device__ void hide_by_position(Scores& scores, const Step& step, const Token* columns) const {
    Interval seen[2];
    for (int r = 0; r < 2; ++r) {
      seen[r] = visible_positions<C::kRowsAreQueries>(call_, rows_[r].position, step.kv_len);
      if (rows_[r].position < 0) seen[r].last = -1;
    }
    scores.for_each([&](float& score, int r, int c) {
      const int position = columns[column_step(c)].position;
      if (position < seen[r].first || position > seen[r].last) score = -INFINITY;
    });
  }

  __device__ void hide_by_segment(Scores& scores, const Token* columns) const {
    scores.for_each([&](float& score, int r, int c) {
      if (columns[column_step(c)].segment != rows_[r].segment) score = -INFINITY;
    });
  }

  const Launch& launch_;
  const attncheck_attention& call_;
  const Shared<C>& shared_;
  Token rows_[2];
  uint32_t shown_[2];  // for each row, a bit for each of this thread's columns
};

}  // namespace attncheck::kernels::cuda::hopper
