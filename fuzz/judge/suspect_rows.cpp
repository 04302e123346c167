#include "fuzz/judge/suspect_rows.hpp"

#include <cmath>
#include <set>

#include "reference/masks.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Of each kind of suspicion, so that rows which are rightly zero cannot crowd out a NaN.
constexpr size_t kMostSuspects = 8;

enum Suspicion : uint8_t { kCleared, kOutOfRange, kUnwritten, kMisplacedLse, kStrayDq, kSuspicions };

// NaN counts as the largest. The bits of magnitudes are in their order, and compilers vectorise those.
float largest_magnitude(const float* values, Index count) {
  int32_t largest = 0;
  for (Index n = 0; n < count; ++n) largest = std::max(largest, std::bit_cast<int32_t>(std::abs(values[n])));
  return std::bit_cast<float>(largest);
}

// For each KV head, what no mean of its values can exceed. Keys that hold NaN are seen by no query.
Tensor<float> largest_values(const Tensor<float>& v) {
  Tensor<float> largest({v.batch(), v.heads(), 1, 1});
  in_stretches(v.batch() * v.heads(), v.rows() * v.columns(), [&](Index first, Index end) {
    for_rows(v.shape(), first * v.rows(), end * v.rows(), [&](Index b, Index h, Index n) {
      largest(b, h, 0, 0) = std::fmax(largest(b, h, 0, 0), largest_magnitude(v.row(b, h, n), v.columns()));
    });
  });
  return largest;
}

Tensor<uint8_t> suspicions(const AttentionProblem& p, const Results& results) {
  const Tensor<float> largest_v = largest_values(p.v);
  Tensor<uint8_t> found(p.lse_shape());
  const Index rows = element_count(found.shape());
  in_stretches(rows, p.v.columns(), [&](Index first, Index end) {
    std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
    for_rows(found.shape(), first, end, [&](Index b, Index h, Index i) {
      const auto sees_a_key = [&] {
        return visible_keys(p, b, h, i, visible, keys_in_reach(p, b, i)).size() > 0;
      };
      const float out = largest_magnitude(results.out.row(b, h, i), p.v.columns());
      const float lse = results.lse.empty() ? 1 : results.lse(b, h, i, 0);
      uint8_t& suspicion = found(b, h, i, 0);
      if (!(out <= largest_v(b, h / p.group(), 0, 0))) {
        suspicion = kOutOfRange;
      } else if (std::isnan(lse) || (std::isinf(lse) && sees_a_key())) {
        suspicion = kMisplacedLse;
      } else if (!results.dq.empty() && largest_magnitude(results.dq.row(b, h, i), p.q.columns()) != 0) {
        suspicion = kStrayDq;
      } else if ((out == 0 || lse == 0) && sees_a_key()) {
        suspicion = kUnwritten;  // where outputs start at zero
      }
    });
  });
  return found;
}

}  // namespace

void add_suspect_rows(AttentionProblem& problem, const Results& results) {
  const auto has_shape = [](const Tensor<float>& result, const Shape& shape) {
    return result.empty() || result.shape() == shape;
  };
  // A wrong shape is for the comparison to report.
  if (problem.sampled_rows.empty() || results.out.shape() != problem.out_shape() ||
      !has_shape(results.lse, problem.lse_shape()) || !has_shape(results.dq, problem.q.shape()))
    return;

  std::vector<Index>& sample = problem.sampled_rows;
  const Tensor<uint8_t> found = suspicions(problem, results);
  std::array<std::set<Index>, kSuspicions> suspects;
  for_each_row(found.shape(), [&](Index b, Index h, Index i) {
    const uint8_t suspicion = found(b, h, i, 0);
    if (suspicion == kCleared || std::ranges::binary_search(sample, i)) return;
    suspects[suspicion].insert(i);
  });
  std::set<Index> rows(sample.begin(), sample.end());
  for (const std::set<Index>& kind : suspects) {
    // Spread evenly, since neighbours are likely to share a reason.
    const std::vector<Index> listed(kind.begin(), kind.end());
    const size_t count = std::min(listed.size(), kMostSuspects);
    for (size_t n = 0; n < count; ++n)
      rows.insert(listed[(listed.size() - 1) * n / std::max<size_t>(1, count - 1)]);
  }
  sample.assign(rows.begin(), rows.end());
}

}  // namespace attncheck
