// What a kernel's declared roundings do to q.k, and where they do nothing. docs/precision.md derives it.
#pragma once

#include "reference/block.hpp"
#include "reference/roundings.hpp"

namespace attncheck {

// The errors of Q and K themselves, if they are quantised or K is centred. The scale is not in them.
struct OperandErrors {
  Grid of_dots;
  Column shift;               // the most that centring K moves a row's dots by
  Eigen::ArrayX<bool> exact;  // for each row: it has neither
  Grid of_q;
};

// Raises `q_magnitude` to that of the rounded Q.
void bound_operands(const Block& block, const Roundings& roundings, Grid& q_magnitude, OperandErrors& errors);

// If query r has one channel, in which all the keys that it sees are 0 or have one magnitude, then its scores
// are 0 or plus or minus one product. This is the relative error of that product, over all the ways in which
// the declared roundings may meet it.
std::optional<double> error_of_single_products(const Block& block, const Roundings& roundings, Index r);

}  // namespace attncheck
