// The parts that make the reference fast, each against the plain way to do its job.
#include "reference/block.hpp"
#include "reference/exact.hpp"
#include "reference/parallel.hpp"
#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

TEST(Formats, EachQuantisedCodeIsItsOwnRounding) {
  for (const DType type : {DType::kE4m3, DType::kE5m2, DType::kInt8}) {
    float before = -1;
    for (int code = 0; code < 128; ++code) {
      float value = 0;
      auto bits = static_cast<uint8_t>(code);
      decode(type, &bits, {&value, 1});
      if (!std::isfinite(value)) continue;
      EXPECT_GT(value, before);
      if (code > 0) {
        EXPECT_EQ(round_to(type, (value + before) / 2), code % 2 == 0 ? value : before);
      }
      encode(type, {&value, 1}, &bits);
      EXPECT_EQ(bits, code);
      before = value;
    }
    EXPECT_EQ(before, largest_finite(type));
    EXPECT_EQ(round_to(type, -1e9F), -before);
  }
}

// Small multiples of 1/64, so that every order of summation is exact.
Grid grid_of(Index rows, Index columns, Index seed) {
  const Tensor<float> values = filled({1, 1, rows, columns}, seed);
  Grid grid;
  grid.reshape(rows, columns);
  for (Index r = 0; r < rows; ++r) std::copy_n(values.row(0, 0, r), columns, grid[r]);
  return grid;
}

double element(const Factor& b, Index n, Index c) {
  const double value = b.row(n)[c];
  if (b.form == Factor::Form::kPlain) return value;
  return b.form == Factor::Form::kSquare ? value * value : std::abs(value);
}

void check_products(Index rows, Index keys, Index channels, Factor::Form form) {
  SCOPED_TRACE(::testing::PrintToString(std::array{rows, keys, channels}));
  const Tensor<float> head = filled({1, 1, 2 * keys, channels}, 1);
  std::vector<Index> odd_keys, even_rows;
  for (Index n = 0; n < keys; ++n) odd_keys.push_back(2 * n + 1);
  for (Index r = 0; r < rows; ++r) even_rows.push_back(2 * r);
  const Factor b{head.values().data(), channels, odd_keys, form};
  const Grid by_key = grid_of(rows, keys, 2), by_channel = grid_of(rows, channels, 3);
  const Grid transposed = grid_of(keys, rows, 4);

  Grid plain, crossed;
  Tensor<double> sums({1, 1, 2 * rows, channels}, 1);
  multiply(plain, by_key, b);
  multiply_transposed(crossed, by_channel, b);
  add_transposed_product(sums.values().data(), even_rows, transposed, b);

  Tensor<double> expected_sums(sums.shape(), 1);
  for (Index r = 0; r < rows; ++r) {
    std::vector<double> expected_plain(channels), expected_crossed(keys);
    const double *const weights = by_key[r], *const factors = by_channel[r];
    double* const sum = expected_sums.row(0, 0, 2 * r);
    for (Index n = 0; n < keys; ++n) {
      const double share = transposed[n][r];
      for (Index c = 0; c < channels; ++c) {
        const double value = element(b, n, c);
        expected_plain[c] += weights[n] * value;
        expected_crossed[n] += factors[c] * value;
        sum[c] += share * value;
      }
    }
    ASSERT_EQ(std::vector(plain[r], plain[r] + channels), expected_plain);
    ASSERT_EQ(std::vector(crossed[r], crossed[r] + keys), expected_crossed);
  }
  EXPECT_TRUE(sums == expected_sums);
}

TEST(Products, MatchThreeLoopsAcrossPanels) {
  for (Index size = 1; size <= 41; ++size)
    check_products(1 + size % 13, 42 - size, size, static_cast<Factor::Form>(size % 3));
  check_products(200, 5, 35, Factor::Form::kMagnitude);
  check_products(7, 261, 33, Factor::Form::kSquare);
  check_products(7, 33, 261, Factor::Form::kPlain);
}

TEST(Blocks, LeaveOutEveryKeyThatNoRowSees) {
  AttentionProblem p = plain_problem(1, 1, 1, 1000, 1000, 1, 1, 0);
  p.causal = true;
  p.window_left = 2;
  p.mask = Tensor<uint8_t>({1, 1, 1000, 1000}, 1);
  p.mask(0, 0, 900, 899) = 0;
  KvHead head;
  head.load(p, 0, 0, {});
  const Model model;
  Block block(p, model, head);
  const std::vector<Index> rows{5, 6, 900};
  block.select(0, 0, rows);
  EXPECT_EQ(block.keys, (std::vector<Index>{3, 4, 5, 6, 898, 900}));
}

TEST(Exact, GivesTheSameValuesWithoutBounds) {
  for_all([] {
    const AttentionProblem p = any_problem();
    const auto bounded = expect_attention(p);
    const auto alone = exact_attention(p);
    RC_ASSERT(alone.out == bounded.out.exact && alone.lse == bounded.lse.exact &&
              alone.dq == bounded.dq.exact && close(alone.dk, bounded.dk.exact) &&
              close(alone.dv, bounded.dv.exact));
  });
}

TEST(Parallel, ThreadsThatShareOneHeadChangeNoBit) {
  AttentionProblem p = plain_problem(1, 1, 2, 700, 600, 8, 8, 0);
  p.d_out = {};
  p.causal = true;
  const auto one = expect_attention(p, {}, 1);
  const auto three = expect_attention(p, {}, 3);
  EXPECT_TRUE(one.out.exact == three.out.exact && one.out.bound == three.out.bound);
}

TEST(Parallel, ThreadsThatShareOneBlockChangeNoBit) {
  const AttentionProblem p = plain_problem(1, 1, 2, 70, 33000, 2, 2, 0);
  const auto one = expect_attention(p, {}, 1);
  const auto three = expect_attention(p, {}, 3);
  for (size_t output = 0; output < kOutputs.size(); ++output) {
    EXPECT_TRUE(each_output(one)[output]->exact == each_output(three)[output]->exact) << output;
    EXPECT_TRUE(each_output(one)[output]->bound == each_output(three)[output]->bound) << output;
  }
  // A mask that hides nothing gives the same problem low blocks, and a thread for each.
  AttentionProblem masked = p;
  masked.mask = Tensor<uint8_t>({1, 1, 70, 33000}, 1);
  const auto apart = expect_attention(masked, {}, 3);
  for (size_t output = 0; output <= kDvIndex; ++output) {
    EXPECT_TRUE(close(each_output(one)[output]->exact, each_output(apart)[output]->exact)) << output;
    EXPECT_TRUE(close(each_output(one)[output]->bound, each_output(apart)[output]->bound)) << output;
  }
}

TEST(Products, RowsWithOneChannelGiveWhatDenseOnesDo) {
  for (const auto tensor :
       {&AttentionProblem::q, &AttentionProblem::k, &AttentionProblem::v, &AttentionProblem::d_out}) {
    AttentionProblem sparse = plain_problem(1, 1, 2, 50, 1600, 16, 24, 0), dense = sparse;
    for_each_row((sparse.*tensor).shape(), [&](Index b, Index h, Index i) {
      for (Index c = 0; c < (sparse.*tensor).columns(); ++c) {
        if (c == 7 * i % 29) continue;
        (sparse.*tensor)(b, h, i, c) = 0;
        (dense.*tensor)(b, h, i, c) = 1e-30F;
      }
    });
    const auto one = expect_attention(sparse), other = expect_attention(dense);
    for (size_t output = 0; output <= kDvIndex; ++output) {
      const Expected &own = *each_output(one)[output], &wanted = *each_output(other)[output];
      EXPECT_TRUE(close(own.exact, wanted.exact)) << output;
      // Zeros in Q and dO spare a sum some of its roundings.
      if (tensor == &AttentionProblem::k || tensor == &AttentionProblem::v) {
        EXPECT_TRUE(close(own.bound, wanted.bound)) << output;
      }
    }
  }
}

TEST(Parallel, VisitsEachRowOnceAndPassesAnExceptionOn) {
  const ThreadAllowance allowance(3);
  Tensor<int> visits({3, 5, 7, 1});
  const Shape wide{3, 5, 7, 300000};
  parallel_rows(wide, [&](Index b, Index h, Index i) { ++visits(b, h, i, 0); });
  EXPECT_TRUE(visits == Tensor<int>(visits.shape(), 1));
  EXPECT_THROW(parallel_rows(wide, [](Index, Index, Index) { throw std::bad_alloc(); }), std::bad_alloc);
}

}  // namespace
}  // namespace attncheck::testing
