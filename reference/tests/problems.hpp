// Small random problems, for the laws that the reference must obey.
#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cmath>
#include <random>

#include "reference/attention.hpp"

namespace attncheck::testing {

inline void for_all(const std::function<void()>& property) {
  rc::detail::TestParams parameters;
  parameters.seed = 1;
  parameters.maxSuccess = 150;
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{}, parameters);
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

// Inside a property: a number from `first` to `last`.
inline Index pick(Index first, Index last) {
  return *rc::gen::resize(100, rc::gen::inRange<Index>(first, last + 1));
}

template <class T = float>
Tensor<T> filled(const Shape& shape, Index seed, int levels = 0) {
  std::mt19937_64 engine(seed);
  Tensor<T> tensor(shape);
  for (T& value : tensor.values()) {
    value = levels > 0 ? static_cast<T>(engine() % levels)
                       : static_cast<T>(static_cast<double>(engine() % 257) / 64 - 2);
  }
  return tensor;
}

inline AttentionProblem plain_problem(Index batch, Index kv_heads, Index group, Index queries, Index keys,
                                      Index dim, Index v_dim, Index seed) {
  AttentionProblem p;
  p.q = filled({batch, kv_heads * group, queries, dim}, seed);
  p.k = filled({batch, kv_heads, keys, dim}, seed + 1);
  p.v = filled({batch, kv_heads, keys, v_dim}, seed + 2);
  p.d_out = filled(p.out_shape(), seed + 3);
  p.scale = 0.5F;
  return p;
}

// Inside a property: any mix of features, with more queries than one block holds.
inline AttentionProblem any_problem() {
  const Index seed = pick(0, 1000);
  const std::array sizes{pick(1, 2),  pick(1, 2), pick(1, 2), pick(1, 70),
                         pick(1, 20), pick(1, 4), pick(1, 4)};
  const auto [batch, kv_heads, group, queries, keys, dim, v_dim] = sizes;
  AttentionProblem p = plain_problem(batch, kv_heads, group, queries, keys, dim, v_dim, seed);
  const auto wanted = [] { return pick(0, 2) == 2; };
  p.causal = wanted();
  if (wanted()) p.q_offset = keys - queries;
  if (wanted()) p.prefix = pick(0, keys);
  if (wanted()) p.window_left = pick(0, 30);
  if (wanted()) p.window_right = pick(0, 30);
  if (wanted()) p.softcap = 2;
  if (wanted()) p.mask = filled<uint8_t>({batch, 1, queries, keys}, seed + 4, 2);
  if (wanted()) p.bias = filled({1, kv_heads * group, queries, keys}, seed + 5);
  if (wanted()) p.alibi_slopes.assign(static_cast<size_t>(kv_heads * group), 0.25F);
  if (wanted()) p.kv_lens.assign(static_cast<size_t>(batch), static_cast<int32_t>(pick(0, keys)));
  if (wanted()) {
    p.q_segments = filled<int32_t>({batch, 1, 1, queries}, seed + 6, 2);
    p.kv_segments = filled<int32_t>({batch, 1, 1, keys}, seed + 7, 2);
  }
  return p;
}

// Equal up to float64 rounding.
inline bool close(const Tensor<double>& a, const Tensor<double>& b) {
  return a.shape() == b.shape() && std::ranges::equal(a.values(), b.values(), [](double x, double y) {
           return x == y || std::abs(x - y) <= 1e-11;
         });
}

template <class T>
Tensor<T> rows_of(const Tensor<T>& tensor, Index first, Index count) {
  Tensor<T> part({tensor.batch(), tensor.heads(), count, tensor.columns()});
  for_each_row(part.shape(), [&](Index b, Index h, Index i) {
    std::copy_n(tensor.row(b, h, first + i), part.columns(), part.row(b, h, i));
  });
  return part;
}

}  // namespace attncheck::testing
