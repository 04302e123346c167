#include "reference/problem.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "reference/bad_input.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

void require(bool holds, const char* message) {
  if (!holds) throw BadInput(message);
}

void require_shape(const char* name, const Shape& shape, const Shape& wanted) {
  if (shape == wanted) return;
  throw BadInput(fmt::format("{} has shape [{}], but must have [{}]", name, fmt::join(shape, ", "),
                             fmt::join(wanted, ", ")));
}

void require_length(const char* name, size_t length, Index wanted) {
  if (length == 0 || static_cast<Index>(length) == wanted) return;
  throw BadInput(fmt::format("{} has {} entries, but must have {}", name, length, wanted));
}

template <class T>
void require_pair_shape(const char* name, const Tensor<T>& pairs, const AttentionProblem& p) {
  if (pairs.empty()) return;
  require_shape(
      name, pairs.shape(),
      {pairs.batch() == 1 ? 1 : p.q.batch(), pairs.heads() == 1 ? 1 : p.q.heads(), p.q.rows(), p.k.rows()});
}

// It looks at every value, since a loop that may stop early is not vectorised.
template <class Test>
void require_each(std::span<const float> values, const Test& holds, const char* message) {
  parallel_parts(values, [&](std::span<const float> part) {
    int failures = 0;
    for (const float value : part) failures |= static_cast<int>(!holds(value));
    require(failures == 0, message);
  });
}

void validate_sample(const AttentionProblem& p) {
  const std::vector<Index>& rows = p.sampled_rows;
  if (rows.empty()) return;
  require(rows.front() >= 0 && rows.back() < p.q.rows() &&
              std::ranges::adjacent_find(rows, std::greater_equal{}) == rows.end(),
          "the sampled rows must be query rows, in ascending order");
  parallel_rows(p.d_out.shape(), [&](Index b, Index h, Index i) {
    if (std::ranges::binary_search(rows, i)) return;
    const float* const row = p.d_out.row(b, h, i);
    require(std::count(row, row + p.d_out.columns(), 0.0F) == p.d_out.columns() &&
                (p.d_lse.empty() || p.d_lse(b, h, i, 0) == 0),
            "d_out and d_lse must be zero outside the sampled rows");
  });
}

}  // namespace

std::vector<Index> shown(const Dims& dims, const Shape& shape) {
  std::vector<Index> entries;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] != Dim::kNone) entries.push_back(shape[axis]);
  }
  return entries;
}

void validate(const AttentionProblem& p) {
  require(!p.q.empty() && !p.k.empty() && !p.v.empty(), "q, k and v must not be empty");
  require(p.q.heads() % p.k.heads() == 0, "q's heads must be a multiple of k's heads");
  const Index batch = p.q.batch();
  require_shape("k", p.k.shape(), {batch, p.k.heads(), p.k.rows(), p.q.columns()});
  require_shape("v", p.v.shape(), {batch, p.k.heads(), p.k.rows(), p.v.columns()});
  if (p.has_gradients()) require_shape("d_out", p.d_out.shape(), p.out_shape());
  if (!p.d_lse.empty()) require_shape("d_lse", p.d_lse.shape(), p.lse_shape());
  if (!p.q_segments.empty() || !p.kv_segments.empty()) {
    require_shape("q_segments", p.q_segments.shape(), {batch, 1, 1, p.q.rows()});
    require_shape("kv_segments", p.kv_segments.shape(), {batch, 1, 1, p.k.rows()});
  }
  require_pair_shape("mask", p.mask, p);
  require_pair_shape("bias", p.bias, p);
  require_length("kv_lens", p.kv_lens.size(), batch);
  require_length("q_lens", p.q_lens.size(), batch);
  require_length("alibi_slopes", p.alibi_slopes.size(), p.q.heads());
  require_length("q_positions", p.q_positions.size(), p.q.rows());
  require_length("kv_positions", p.kv_positions.size(), p.k.rows());
  require(std::isfinite(p.scale), "scale must be finite");
  require(!p.softcap || (*p.softcap > 0 && std::isfinite(*p.softcap)), "softcap must be finite and above 0");
  for (const std::span<const float> values :
       {p.q.values(), p.d_out.values(), p.d_lse.values(), std::span(p.alibi_slopes)}) {
    require_each(
        values, [](float value) { return std::isfinite(value); },
        "q, d_out, d_lse and alibi_slopes must be finite");
  }
  require_each(
      p.bias.values(), [](float value) { return value < INFINITY; }, "bias must hold neither NaN nor +inf");
  validate_sample(p);
}

void validate(const RopeProblem& p) {
  require(!p.x.empty() && p.x.columns() % 2 == 0, "x must not be empty, and its head dim must be even");
  const Shape table{p.x.batch(), p.x.heads(), p.x.rows(), p.x.columns() / 2};
  require_shape("cos", p.cos.shape(), table);
  require_shape("sin", p.sin.shape(), table);
}

}  // namespace attncheck
