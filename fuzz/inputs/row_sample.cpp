// Which query rows a large case judges.
#include <set>

#include "fuzz/case/draws.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/inputs/parts.hpp"

namespace attncheck {
namespace {

// Query-key pairs times channels. It covers every row of 6,144 tokens with 32 heads of 128.
constexpr double kWorkBudget = 0x1p39;
constexpr Index kFewestRows = 16;

}  // namespace

Index judged_row_count(const Case& c) {
  // One row of dO repeated cannot be zero on some rows only.
  if (c.op != Op::kAttention || (c.backward && c.do_view == View::kBroadcastRows)) return c.q_len;
  if (c.judged_rows) return std::min(*c.judged_rows, c.q_len);
  const double row_work =
      static_cast<double>(c.batch * c.heads) * static_cast<double>(c.kv_len * (c.head_dim + c.v_head_dim));
  return std::min(c.q_len, std::max(kFewestRows, static_cast<Index>(kWorkBudget / row_work)));
}

std::vector<Index> sample_rows(const Case& c) {
  const Index count = judged_row_count(c);
  if (count == c.q_len) return {};

  std::set<Index> rows;
  const auto add = [&](Index row, Index limit) {
    if (row >= 0 && row < c.q_len && std::ssize(rows) < limit) rows.insert(row);
  };
  add(c.q_len - 1, count);
  add(0, count);

  // Up to three quarters go to both sides of edges: of the last tiles and of the shards, then of random
  // tiles.
  const Index edge_rows = count * 3 / 4;
  const auto add_edge = [&](Index first_row) {
    add(first_row, edge_rows);
    add(first_row - 1, edge_rows);
  };
  for (const Index tile : {128, 64}) add_edge((c.q_len - 1) / tile * tile);
  for (Index rank = 1; rank < c.mesh; ++rank) add_edge(rank * ceil_div(c.q_len, c.mesh));
  const Draw draw(c.seed, Stream::kRows);
  for (Index n = 0; n < edge_rows / 2; ++n) {
    const Index tile = Index{16} << (3 - n % 4);
    add_edge(draw[0][n].below(ceil_div(c.q_len, tile)) * tile);
  }
  for (Index n = 0; std::ssize(rows) < count; ++n) add(draw[1][n].below(c.q_len), count);
  return {rows.begin(), rows.end()};
}

}  // namespace attncheck
