#include "reference/roundings.hpp"
#include "reference/shards.hpp"
#include "reference/tests/problems.hpp"

namespace attncheck::testing {
namespace {

// The tensor with more rows and columns, which hold `fill`.
template <class T>
Tensor<T> extended(const Tensor<T>& tensor, Index rows, Index columns, T fill) {
  if (tensor.empty()) return {};
  Tensor<T> larger({tensor.batch(), tensor.heads(), tensor.rows() + rows, tensor.columns() + columns}, fill);
  for_each_row(tensor.shape(), [&](Index b, Index h, Index i) {
    std::copy_n(tensor.row(b, h, i), tensor.columns(), larger.row(b, h, i));
  });
  return larger;
}

TEST(Laws, PaddingChangesNothing) {
  for_all([] {
    const AttentionProblem p = any_problem();
    const Index pad = pick(1, 9);
    AttentionProblem padded = p;
    padded.k = extended(p.k, pad, 0, NAN);
    padded.v = extended(p.v, pad, 0, 6e4F);
    padded.kv_segments = extended(p.kv_segments, 0, pad, 0);
    padded.mask = extended<uint8_t>(p.mask, 0, pad, 1);
    padded.bias = extended(p.bias, 0, pad, 9.0F);
    if (p.kv_lens.empty())
      padded.kv_lens.assign(static_cast<size_t>(p.q.batch()), static_cast<int32_t>(p.k.rows()));

    const auto plain = expect_attention(p);
    const auto longer = expect_attention(padded);
    RC_ASSERT(close(longer.out.exact, plain.out.exact) && close(longer.lse.exact, plain.lse.exact));
    RC_ASSERT(close(longer.out.bound, plain.out.bound) && close(longer.dq.bound, plain.dq.bound));
    RC_ASSERT(close(longer.dq.exact, plain.dq.exact));
    RC_ASSERT(close(longer.dk.exact, extended(plain.dk.exact, pad, 0, 0.0)));
    RC_ASSERT(close(longer.dv.exact, extended(plain.dv.exact, pad, 0, 0.0)));
  });
}

TEST(Laws, SegmentsEqualSeparateRuns) {
  for_all([] {
    const std::vector lengths{pick(1, 40), pick(1, 40), pick(1, 40)};
    const std::array<int32_t, 3> ids{INT32_MAX, -1, 7};
    const Index total = lengths[0] + lengths[1] + lengths[2];
    AttentionProblem packed = plain_problem(1, 1, 2, total, total, 3, 2, pick(0, 99));
    packed.causal = pick(0, 1) == 1;
    packed.q_segments = Tensor<int32_t>({1, 1, 1, total});
    int32_t* next = packed.q_segments.row(0, 0, 0);
    for (size_t n = 0; n < ids.size(); ++n) next = std::fill_n(next, lengths[n], ids[n]);
    packed.kv_segments = packed.q_segments;
    const auto together = expect_attention(packed);

    Index first = 0;
    for (const Index length : lengths) {
      AttentionProblem one = packed;
      one.q_segments = one.kv_segments = {};
      for (Tensor<float>* tensor : {&one.q, &one.k, &one.v, &one.d_out})
        *tensor = rows_of(*tensor, first, length);
      const auto alone = expect_attention(one);
      for (const auto output :
           {&PerOutput<Expected>::out, &PerOutput<Expected>::lse, &PerOutput<Expected>::dq,
            &PerOutput<Expected>::dk, &PerOutput<Expected>::dv}) {
        RC_ASSERT(close(rows_of((together.*output).exact, first, length), (alone.*output).exact));
      }
      first += length;
    }
  });
}

TEST(Laws, AnyMeshEqualsNoMesh) {
  for_all([] {
    const AttentionProblem p = any_problem();
    const Index mesh = pick(1, 16);
    const auto order = static_cast<ShardOrder>(pick(0, 2));
    const ShardPlan queries(p.q.rows(), mesh, pick(1, 6), order);
    const ShardPlan keys(p.k.rows(), mesh, pick(1, 3), order);

    using Doubles = Tensor<double>;
    PerOutput<Doubles> merged{Doubles(p.out_shape()), Doubles(p.lse_shape()), Doubles(p.q.shape()),
                              Doubles(p.k.shape()), Doubles(p.v.shape())};
    for (Index rank = 0; rank < mesh; ++rank) {
      const AttentionProblem shard = rank_problem(p, queries, keys, rank);
      const auto part = expect_attention(shard);
      merge_rows(merged.out, part.out.exact, shard.q_positions);
      merge_rows(merged.lse, part.lse.exact, shard.q_positions);
      merge_rows(merged.dq, part.dq.exact, shard.q_positions);
      merge_rows(merged.dk, part.dk.exact, shard.kv_positions);
      merge_rows(merged.dv, part.dv.exact, shard.kv_positions);
    }
    const auto whole = expect_attention(p);
    RC_ASSERT(close(merged.out, whole.out.exact) && close(merged.lse, whole.lse.exact));
    RC_ASSERT(close(merged.dq, whole.dq.exact) && close(merged.dk, whole.dk.exact) &&
              close(merged.dv, whole.dv.exact));
  });
}

TEST(Laws, SampledRowsEqualTheSameRowsOfAFullRun) {
  for_all([] {
    AttentionProblem p = any_problem();
    const Index row = pick(0, p.q.rows() - 1);
    for_each_row(p.d_out.shape(), [&](Index b, Index h, Index i) {
      if (i != row) std::fill_n(p.d_out.row(b, h, i), p.d_out.columns(), 0.0F);
    });
    const auto full = expect_attention(p);
    p.sampled_rows = {row};
    const auto sampled = expect_attention(p);
    RC_ASSERT(close(sampled.out.exact, rows_of(full.out.exact, row, 1)) &&
              close(sampled.dq.exact, rows_of(full.dq.exact, row, 1)));
    RC_ASSERT(close(sampled.dk.exact, full.dk.exact) && close(sampled.dv.exact, full.dv.exact));
  });
}

TEST(Laws, ThreadsChangeNoBit) {
  for_all([] {
    const AttentionProblem p = any_problem();
    const auto one = expect_attention(p, {}, 1);
    const auto three = expect_attention(p, {}, 3);
    RC_ASSERT(one.out.exact == three.out.exact && one.dk.exact == three.dk.exact &&
              one.dk.bound == three.dk.bound);
  });
}

TEST(Laws, DeclaringARoundingNeverNarrowsABound) {
  for_all([] {
    AttentionProblem p = any_problem();
    p.dtype = static_cast<DType>(pick(0, 2));
    Model looser;
    const std::array roundings{&Precision::q_scaled, &Precision::k_scaled,    &Precision::scores,
                               &Precision::dp,       &Precision::partials,    &Precision::tf32,
                               &Precision::delta,    &Precision::out_partials};
    looser.precision.*roundings[pick(0, 7)] = true;
    // Coarse roundings get a finer analysis, which may win back a little. So both sides must have it.
    Model tighter;
    tighter.precision.row_sum = looser.precision.row_sum = Roundings(p, looser.precision).coarse;
    const auto plain = expect_attention(p, tighter);
    const auto declared = expect_attention(p, looser);
    for (const auto output : {&PerOutput<Expected>::out, &PerOutput<Expected>::dq, &PerOutput<Expected>::dk,
                              &PerOutput<Expected>::dv}) {
      const auto no_wider = [](double a, double b) { return a >= 0 && a <= b * (1 + 1e-9); };
      RC_ASSERT(
          std::ranges::equal((plain.*output).bound.values(), (declared.*output).bound.values(), no_wider));
    }
  });
}

}  // namespace
}  // namespace attncheck::testing
