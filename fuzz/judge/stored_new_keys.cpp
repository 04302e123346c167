#include "fuzz/judge/stored_new_keys.hpp"

#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// The keys that are in the cache are codes already, and stay as they are.
Tensor<float> as_cache_stores(Tensor<float> values, const Tensor<float>& scales, DType type) {
  parallel_rows(values.shape(), [&](Index b, Index h, Index n) {
    const float scale = scales.empty() ? 1 : scales(b, h, scales.rows() > 1 ? n : 0, 0);
    const std::span row(values.row(b, h, n), static_cast<size_t>(values.columns()));
    for (float& value : row) value /= scale;
    round_in_place(type, row);
    for (float& code : row) code *= scale;
  });
  return values;
}

// A row of `expected`, which may hold only a sample.
struct JudgedRow {
  Index b, h, r;
};

bool is_row_right(const AttentionProblem& p, const Results& results, const PerOutput<Expected>& expected,
                  JudgedRow row) {
  const auto [b, h, r] = row;
  const Index i = p.sampled_rows.empty() ? r : p.sampled_rows[r];
  for (const size_t output : {kOutIndex, kLseIndex}) {
    const Tensor<float>& got = *each_output(results)[output];
    const Expected& right = *each_output(expected)[output];
    for (Index c = 0; !got.empty() && c < got.columns(); ++c) {
      if (!within_bound(got(b, h, i, c), right.exact(b, h, r, c), right.bound(b, h, r, c))) return false;
    }
  }
  return true;
}

void take_judged_row(const PerOutput<Expected>& from, JudgedRow row, PerOutput<Expected>& to) {
  for (const size_t output : {kOutIndex, kLseIndex}) {
    for (const auto member : {&Expected::exact, &Expected::bound}) {
      const Tensor<double>& source = each_output(from)[output]->*member;
      std::copy_n(source.row(row.b, row.h, row.r), source.columns(),
                  (each_output(to)[output]->*member).row(row.b, row.h, row.r));
    }
  }
}

}  // namespace

void allow_stored_new_keys(const AttentionProblem& problem, const Results& results,
                           const std::function<PerOutput<Expected>(const AttentionProblem&)>& expect_of,
                           PerOutput<Expected>& expected) {
  // A wrong shape is for the comparison to report.
  if (!problem.kv_dtype || results.out.shape() != problem.out_shape() ||
      (!results.lse.empty() && results.lse.shape() != problem.lse_shape()))
    return;
  std::vector<JudgedRow> wrong;
  for_each_row(expected.out.exact.shape(), [&](Index b, Index h, Index r) {
    if (!is_row_right(problem, results, expected, {b, h, r})) wrong.push_back({b, h, r});
  });

  for (const auto& [of_k, of_v] : {std::pair{true, true}, std::pair{true, false}, std::pair{false, true}}) {
    if (wrong.empty()) return;
    AttentionProblem stored = problem;
    if (of_k) stored.k = as_cache_stores(std::move(stored.k), stored.k_scale, *problem.kv_dtype);
    if (of_v) stored.v = as_cache_stores(std::move(stored.v), stored.v_scale, *problem.kv_dtype);
    const PerOutput<Expected> other = expect_of(stored);
    std::erase_if(wrong, [&](JudgedRow row) {
      const bool is_right = is_row_right(problem, results, other, row);
      if (is_right) take_judged_row(other, row, expected);
      return is_right;
    });
  }
}

}  // namespace attncheck
