// Attention's equations in float64, for one block of query rows against all the keys that they see.
#pragma once

#include <Eigen/Core>

#include "reference/attention.hpp"
#include "reference/masks.hpp"

namespace attncheck {

using Grid = Eigen::Array<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Column = Eigen::ArrayXd;  // one entry for each row of a Grid

// The keys and values of one KV head.
struct KvHead {
  KvHead(const AttentionProblem& problem, Index b, Index kv_head);

  Grid k, v;
  std::vector<Index> non_finite_keys;  // zeroed in k and v; no query may see them
};

struct RowBlock {
  Index b, h;
  std::span<const Index> rows;
};

// Grids over pairs have a column for each key in `keys`.
struct Forward {
  KeyRange keys;
  Grid q;
  Column visible;  // how many keys each row sees
  Grid dot;        // scale * q.k
  Grid tanh;       // tanh(dot / softcap), when there is a softcap
  Grid scores;     // -inf where hidden
  Column max, lse;
  Grid p, out;
};

struct Backward {
  Grid d_out;
  Grid dp;
  Column delta;
  Grid gain;        // the derivative of a score by its dot, over the scale
  Grid dq, dk, dv;  // dk and dv are this block's share, with a row for each key in `keys`
};

Forward attend(const AttentionProblem& problem, EmptyRows empty_rows, const KvHead& head,
               const RowBlock& block);
Backward differentiate(const AttentionProblem& problem, const KvHead& head, const RowBlock& block,
                       const Forward& forward);

// The matrix products a b, a b' and a' b. They are compiled once, since Eigen's product is slow to build.
Grid times(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b);
Grid times_transposed(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b);
Grid transposed_times(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b);

inline auto key_rows(const Grid& grid, const KeyRange& keys) {
  return grid.middleRows(keys.first, keys.size());
}

}  // namespace attncheck
