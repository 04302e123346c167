#include "reference/problem.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "reference/bad_input.hpp"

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

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

void validate_sample(const AttentionProblem& p) {
  const std::vector<Index>& rows = p.sampled_rows;
  if (rows.empty()) return;
  require(rows.front() >= 0 && rows.back() < p.q.rows() &&
              std::ranges::adjacent_find(rows, std::greater_equal{}) == rows.end(),
          "the sampled rows must be query rows, in ascending order");
  for_each_row(p.d_out.shape(), [&](Index b, Index h, Index i) {
    const std::span row(p.d_out.row(b, h, i), static_cast<size_t>(p.d_out.columns()));
    require(std::ranges::binary_search(rows, i) ||
                std::ranges::all_of(row, [](float value) { return value == 0; }),
            "d_out must be zero outside the sampled rows");
  });
}

}  // namespace

void validate(const AttentionProblem& p) {
  require(!p.q.empty() && !p.k.empty() && !p.v.empty(), "q, k and v must not be empty");
  require(p.q.heads() % p.k.heads() == 0, "q's heads must be a multiple of k's heads");
  const Index batch = p.q.batch();
  require_shape("k", p.k.shape(), {batch, p.k.heads(), p.k.rows(), p.q.columns()});
  require_shape("v", p.v.shape(), {batch, p.k.heads(), p.k.rows(), p.v.columns()});
  if (p.has_gradients()) require_shape("d_out", p.d_out.shape(), p.out_shape());
  if (!p.q_segments.empty() || !p.kv_segments.empty()) {
    require_shape("q_segments", p.q_segments.shape(), {batch, 1, 1, p.q.rows()});
    require_shape("kv_segments", p.kv_segments.shape(), {batch, 1, 1, p.k.rows()});
  }
  require_pair_shape("mask", p.mask, p);
  require_pair_shape("bias", p.bias, p);
  require_length("kv_lens", p.kv_lens.size(), batch);
  require_length("alibi_slopes", p.alibi_slopes.size(), p.q.heads());
  require_length("q_positions", p.q_positions.size(), p.q.rows());
  require_length("kv_positions", p.kv_positions.size(), p.k.rows());
  require(std::isfinite(p.scale), "scale must be finite");
  require(!p.softcap || (*p.softcap > 0 && std::isfinite(*p.softcap)), "softcap must be finite and above 0");
  require(all_finite(p.q.values()) && all_finite(p.d_out.values()) && all_finite(p.alibi_slopes),
          "q, d_out and alibi_slopes must be finite");
  require(std::ranges::all_of(p.bias.values(), [](float value) { return value < kInfinity; }),
          "bias must hold neither NaN nor +inf");
  validate_sample(p);
}

void validate(const RopeProblem& p) {
  require(!p.x.empty() && p.x.columns() % 2 == 0, "x must not be empty, and its head dim must be even");
  const Shape table{p.x.batch(), p.x.heads(), p.x.rows(), p.x.columns() / 2};
  require_shape("cos", p.cos.shape(), table);
  require_shape("sin", p.sin.shape(), table);
}

}  // namespace attncheck
