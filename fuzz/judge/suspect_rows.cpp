#include "fuzz/judge/suspect_rows.hpp"

#include <cmath>
#include <numeric>
#include <set>

#include "reference/masks.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// These figures decide which rows get exact values, and never what fails.
// Of each kind of suspicion, so that rows which are rightly zero cannot crowd out a NaN.
constexpr size_t kMostSuspects = 4;
// A jump from one row to the next is suspect if it is this many times the mean one among so many rows.
constexpr float kSuspectJump = 5;
constexpr Index kNeighbours = 64;
constexpr size_t kMostJumps = 2;  // a single wrong row makes two
// Rounding alone makes jumps of this share of O, and of this size in LSE.
constexpr float kRoundingJump = 0x1p-7F;

enum Suspicion : uint8_t { kCleared, kNotFinite, kOutOfRange, kUnwritten, kStrayDq, kSuspicions };

// NaN counts as the largest. The bits of magnitudes are in their order, and compilers vectorise those.
template <class Element>
float largest_magnitude(Index count, const Element& element) {
  int32_t largest = 0;
  for (Index n = 0; n < count; ++n) largest = std::max(largest, std::bit_cast<int32_t>(std::abs(element(n))));
  return std::bit_cast<float>(largest);
}

float largest_in_row(const Tensor<float>& tensor, Index b, Index h, Index i) {
  return largest_magnitude(tensor.columns(), [row = tensor.row(b, h, i)](Index c) { return row[c]; });
}

// For each KV head, what no mean of its values can exceed. Keys that hold NaN are seen by no query.
Tensor<float> largest_values(const Tensor<float>& v) {
  Tensor<float> largest({v.batch(), v.heads(), 1, 1});
  in_stretches(v.batch() * v.heads(), v.rows() * v.columns(), [&](Index first, Index end) {
    for_rows(v.shape(), first * v.rows(), end * v.rows(), [&](Index b, Index h, Index n) {
      largest(b, h, 0, 0) = std::max(largest(b, h, 0, 0), largest_in_row(v, b, h, n));
    });
  });
  return largest;
}

// How far a row of a result lies from the one before it, and how far rounding alone would put it.
struct Jump {
  float size = 0, of_rounding = 0;
};

Jump jump_to(const Tensor<float>& result, Index b, Index h, Index i, float magnitude) {
  const float *const row = result.row(b, h, i), *const before = result.row(b, h, std::max<Index>(i - 1, 0));
  const float size = largest_magnitude(result.columns(), [=](Index c) { return row[c] - before[c]; });
  return std::isfinite(size) ? Jump{size, kRoundingJump * magnitude} : Jump{};
}

// What one pass over the results shows of each row.
struct Screen {
  Tensor<uint8_t> suspicions;
  Tensor<Jump> out_jumps, lse_jumps;
};

Screen screen_rows(const AttentionProblem& p, const Results& results) {
  const Tensor<float> largest_v = largest_values(p.v);
  const Shape shape = p.lse_shape();
  Screen screen{Tensor<uint8_t>(shape), Tensor<Jump>(shape), Tensor<Jump>(results.lse.shape())};
  in_stretches(element_count(shape), p.v.columns(), [&](Index first, Index end) {
    std::vector<uint8_t> visible(static_cast<size_t>(p.k.rows()));
    for_rows(shape, first, end, [&](Index b, Index h, Index i) {
      const auto sees_a_key = [&] {
        return visible_keys(p, b, h, i, visible, keys_in_reach(p, b, i)).size() > 0;
      };
      const float out = largest_in_row(results.out, b, h, i);
      const float lse = results.lse.empty() ? 1 : results.lse(b, h, i, 0);
      screen.out_jumps(b, h, i, 0) = jump_to(results.out, b, h, i, out);
      if (!results.lse.empty()) screen.lse_jumps(b, h, i, 0) = jump_to(results.lse, b, h, i, 1);

      uint8_t& suspicion = screen.suspicions(b, h, i, 0);
      if (!std::isfinite(out) || std::isnan(lse) || (std::isinf(lse) && sees_a_key())) {
        suspicion = kNotFinite;
      } else if (out > (1 + kRoundingJump) * largest_v(b, h / p.group(), 0, 0)) {
        suspicion = kOutOfRange;
      } else if (!results.dq.empty() && largest_in_row(results.dq, b, h, i) != 0) {
        suspicion = kStrayDq;
      } else if ((out == 0 || lse == 0) && sees_a_key()) {
        suspicion = kUnwritten;  // where outputs start at zero
      }
    });
  });
  return screen;
}

void add_suspicious(const Tensor<uint8_t>& suspicions, std::set<Index>& rows) {
  std::array<std::set<Index>, kSuspicions> suspects;
  for_each_row(suspicions.shape(), [&](Index b, Index h, Index i) {
    const uint8_t suspicion = suspicions(b, h, i, 0);
    if (suspicion != kCleared && !rows.contains(i)) suspects[suspicion].insert(i);
  });
  for (const std::set<Index>& kind : suspects) {
    // Spread evenly, since neighbours are likely to share a reason.
    const std::vector<Index> listed(kind.begin(), kind.end());
    const size_t count = std::min(listed.size(), kMostSuspects);
    for (size_t n = 0; n < count; ++n)
      rows.insert(listed[(listed.size() - 1) * n / std::max<size_t>(1, count - 1)]);
  }
}

// Either side of a jump may be the wrong one.
void add_largest_jumps(const Tensor<Jump>& jumps, std::set<Index>& rows) {
  std::vector<std::pair<float, Index>> suspects;
  for_each_row({jumps.batch(), jumps.heads(), ceil_div(jumps.rows(), kNeighbours), 1},
               [&](Index b, Index h, Index block) {
                 // The last block overlaps the one before it.
                 const Index first = block * kNeighbours, end = std::min(first + kNeighbours, jumps.rows());
                 const Index count = std::min(kNeighbours, end);
                 const Jump* const head = jumps.row(b, h, 0);
                 const float mean = std::transform_reduce(head + end - count, head + end, 0.0F, std::plus{},
                                                          [](Jump jump) { return jump.size; }) /
                                    static_cast<float>(count);
                 for (Index i = first; i < end; ++i) {
                   const float usual = mean + head[i].of_rounding;
                   if (head[i].size > kSuspectJump * usual && !(rows.contains(i) && rows.contains(i - 1)))
                     suspects.emplace_back(head[i].size / usual, i);
                 }
               });
  const auto largest_end = suspects.begin() + static_cast<Index>(std::min(suspects.size(), kMostJumps));
  std::ranges::partial_sort(suspects, largest_end, std::greater{});
  for (const auto& [ratio, i] : std::span(suspects.begin(), largest_end)) rows.insert({i - 1, i});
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

  const Screen screen = screen_rows(problem, results);
  std::set<Index> rows(problem.sampled_rows.begin(), problem.sampled_rows.end());
  add_suspicious(screen.suspicions, rows);
  add_largest_jumps(screen.out_jumps, rows);
  add_largest_jumps(screen.lse_jumps, rows);
  problem.sampled_rows.assign(rows.begin(), rows.end());
}

}  // namespace attncheck
