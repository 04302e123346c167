#include "reference/rope.hpp"

#include <cmath>

#include "reference/roundings.hpp"

namespace attncheck {
namespace {

// Calls visit(offset, own, partner, cos, sin) for each element, whose result is own * cos + partner * sin.
template <class Visit>
void for_each_element(const RopeProblem& p, const Visit& visit) {
  validate(p);
  const Index half = p.cos.columns();
  const bool split = p.pairing == Pairing::kSplit;
  for_each_row(p.x.shape(), [&](Index b, Index h, Index t) {
    const float* x = p.x.row(b, h, t);
    const Index offset = x - p.x.values().data();
    for (Index c = 0; c < half; ++c) {
      const Index first = split ? c : 2 * c;
      const Index second = split ? c + half : 2 * c + 1;
      const float cos = p.cos(b, h, t, c);
      const float sin = p.sin(b, h, t, c);
      visit(offset + first, x[first], -x[second], cos, sin);
      visit(offset + second, x[second], x[first], cos, sin);
    }
  });
}

// In float32, rounding the cosine product to x's type changes nothing.
bool rounds_cosine_product(const RopeProblem& p) {
  return p.rounding == Rounding::kOrdered && p.dtype != DType::kFp32;
}

// PyTorch promotes two types that differ to float32.
bool rounds_both_products(const RopeProblem& p) {
  return p.rounding == Rounding::kEager && p.table_dtype == p.dtype;
}

}  // namespace

std::vector<Fusion> allowed_fusions(const RopeProblem& problem) {
  if (problem.rounding == Rounding::kEager) return {Fusion::kNone};
  if (rounds_cosine_product(problem)) return {Fusion::kSine, Fusion::kNone};
  return {Fusion::kSine, Fusion::kNone, Fusion::kCosine};
}

Tensor<float> rotate(const RopeProblem& problem, Fusion fusion) {
  Tensor<float> result(problem.x.shape(), Unset{});
  const std::span out = result.values();
  for_each_element(problem, [&](Index at, float own, float /*partner*/, float cos, float /*sin*/) {
    out[at] = own * cos;
  });
  if (rounds_cosine_product(problem) || rounds_both_products(problem)) round_in_place(problem.dtype, out);
  for_each_element(problem, [&](Index at, float own, float partner, float cos, float sin) {
    switch (fusion) {
      case Fusion::kSine: out[at] = std::fma(partner, sin, out[at]); break;
      case Fusion::kNone:
        out[at] += rounds_both_products(problem) ? round_to(problem.dtype, partner * sin) : partner * sin;
        break;
      case Fusion::kCosine: out[at] = std::fma(own, cos, partner * sin); break;
    }
  });
  round_in_place(problem.dtype, out);
  return result;
}

std::vector<Index> zeros_of_either_sign(const RopeProblem& problem) {
  const Index half = problem.cos.columns();
  std::vector<Index> offsets;
  for_each_element(problem, [&](Index at, float /*own*/, float partner, float /*cos*/, float sin) {
    const bool subtracts = problem.pairing == Pairing::kSplit ? at % (2 * half) < half : at % 2 == 0;
    if (subtracts && partner * sin == 0) offsets.push_back(at);
  });
  return offsets;
}

Expected expect_rope(const RopeProblem& problem) {
  Expected expected{Tensor<double>(problem.x.shape()), Tensor<double>(problem.x.shape())};
  const DType type = problem.dtype;
  const auto product_error = [&](double factor, double table) {
    // The table may be cast to x's type first; the product is rounded to float32, then to x's type.
    const double cast =
        problem.table_dtype == type ? 0 : std::abs(factor) * rounding_error(type, std::abs(table));
    const double magnitude = std::abs(factor * table) + cast;
    return cast + kStep * magnitude + rounding_error(type, magnitude * (1 + kStep));
  };
  for_each_element(problem, [&](Index at, double own, double partner, double cos, double sin) {
    const double exact = own * cos + partner * sin;
    const double error = product_error(own, cos) + product_error(partner, sin);
    const double magnitude = std::abs(exact) + error;
    expected.exact.values()[at] = exact;
    expected.bound.values()[at] = error + kStep * magnitude + rounding_error(type, magnitude * (1 + kStep));
  });
  return expected;
}

}  // namespace attncheck
