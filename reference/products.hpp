// Float64 matrix products whose right side is some rows of an input tensor.
#pragma once

#include "reference/grid.hpp"

namespace attncheck {

// Chosen rows of one head: the keys that a block of queries sees, or those queries.
struct Factor {
  enum class Form : uint8_t { kPlain, kMagnitude, kSquare };

  const float* head;
  Index columns;
  std::span<const Index> rows;
  Form form = Form::kPlain;

  Factor abs() const { return {head, columns, rows, Form::kMagnitude}; }
  Factor square() const { return {head, columns, rows, Form::kSquare}; }
  const float* row(Index n) const { return head + rows[n] * columns; }
};

void load(Grid& to, const Factor& from);

// product = a b
void multiply(Grid& product, const Grid& a, const Factor& b);
// product = a b'
void multiply_transposed(Grid& product, const Grid& a, const Factor& b);
// Adds row n of a' b to row `rows[n]` of the dense matrix at `sums`, for as many as `rows` names.
void add_transposed_product(double* sums, std::span<const Index> rows, const Grid& a, const Factor& b);

}  // namespace attncheck
