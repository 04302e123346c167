// The matrix products of attention on one tile. Rows that `keys` leaves out are never read, so they may be
// NaN.
#pragma once

#include "kernels/cpu/vector/panel.hpp"

namespace attncheck::kernels {

using Keys = std::span<const int64_t>;

// to = by_key[keys] * right
void multiply(Panel& to, const Panel& by_key, Keys keys, const Panel& right);
// to += transpose(by_key[keys]) * right
void add_transposed_product(Panel& to, const Panel& by_key, Keys keys, const Panel& right);
// by_key[keys] += left * right
void add_product(Panel& by_key, Keys keys, const Panel& left, const Panel& right);

}  // namespace attncheck::kernels
