#include "reference/blocking.hpp"

namespace attncheck {

// With a block for each thread, such rows would take gigabytes.
bool Blocking::shares_blocks() const {
  return keys >= 32768 && queries * (joins_heads ? group : 1) >= 64 && !may_be_sparse;
}

// Tall blocks read long keys less often. Low ones follow a mask's edge more closely, and take less memory.
Index Blocking::block_queries() const {
  const Index heads = joins_heads ? group : 1;
  if (!shares_blocks()) return ceil_div(keys > 512 && keys <= 65536 ? 96 : 48, heads);
  const Index most = ceil_div(std::clamp<Index>((Index{36} << 20) / keys, 48, 288), heads);
  return ceil_div(queries, ceil_div(queries, most));
}

// One thread adds up a KV head's gradients, so that their order is fixed. Without them it can be shared.
Index Blocking::parts(int threads) const {
  if (gradients || threads <= 1 || shares_blocks()) return 1;
  return std::min(ceil_div(4 * Index{threads}, kv_heads), ceil_div(queries, block_queries()));
}

// Each walk has some grids of a block's rows and the sums of one head's dK and dV, and each thread a few
// rows.
double Blocking::working_bytes(int threads) const {
  const auto real = [](Index count) { return static_cast<double>(count); };
  const double walks = shares_blocks() ? 1 : std::min<double>(threads, real(kv_heads) * real(parts(threads)));
  const double rows = real(std::min(queries, block_queries())) * real(joins_heads ? group : 1);
  const double grids = (gradients ? 11 : 5) + (softcap ? 4 : 1);
  const double sums = gradients ? 2 * real(channels) * (group > 1 ? 2 : 1) : 0;
  return (walks * (rows * grids + sums) + 12 * real(threads)) * real(keys) * sizeof(double);
}

}  // namespace attncheck
