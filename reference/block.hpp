// The unit of the reference's work: some query rows of one head or group, and the keys that they see.
#pragma once

#include "reference/attention.hpp"
#include "reference/masks.hpp"
#include "reference/parallel.hpp"
#include "reference/products.hpp"
#include "reference/summands.hpp"

namespace attncheck {

struct Magnitudes {
  double largest = 0;
  bool are_equal = true;  // those that are not zero
};

// The keys and values of one KV head.
class KvHead {
 public:
  void load(const AttentionProblem& problem, Index b, Index kv_head, const Precision& precision);

  const float *k = nullptr, *v = nullptr;  // with a last row of zeros, if blocks may have a null key
  Column k_sum, v_sum;                     // of each row's magnitudes
  double longest_v = 0;                    // of the rows' Euclidean norms, under `dp`
  std::vector<Index> non_finite_keys;      // zeroed in k and v; no query may see them

  // Only for a quantised head, or a kernel that declares a rounding.
  Magnitudes k_magnitudes, v_magnitudes;
  Column v_largest;                   // in each row, the null key's too
  Grid::Row k_mean;                   // under `k-centred`: its magnitude, over all keys or the sequence's own
  double most_values_in_channel = 0;  // under `fp8-sums`: of V, that are not zero

 private:
  void survey(const AttentionProblem& problem, Index b, const Precision& precision);

  std::vector<float> own_k_, own_v_;
};

// Whether a block may have the heads of a whole group, which then reads its keys once. The others have sums
// or scalars for each head.
bool can_join_heads(const AttentionProblem& problem, const Precision& precision);

// Grids over a block's pairs have a column for each of its `keys`, so a key that no row sees costs nothing.
// The last may be a null key: every row sees it, its K and V are zero, and its score is given.
class Block {
 public:
  Block(const AttentionProblem& whole, const Model& model, const KvHead& kv_head)
      : problem(whole), head(kv_head), model_(model) {}

  // With `part`, the block is as if the other keys were hidden.
  void select(Index batch, Index query_head, std::span<const Index> query_rows,
              std::optional<KeyRange> part = {});
  // The same queries of each head that shares the KV head, head after head. See `can_join_heads`.
  void select_group(Index batch, Index kv_head, std::span<const Index> query_rows);

  Index row_count() const { return std::ssize(rows); }
  Index key_count() const { return std::ssize(keys); }
  std::span<const Index> real_keys() const { return {keys.begin(), keys.end() - (null_score ? 1 : 0)}; }

  Factor q() const { return {problem.q.row(b, h, 0), problem.q.columns(), rows_from_h_}; }
  Factor d_out() const { return {problem.d_out.row(b, h, 0), problem.d_out.columns(), rows_from_h_}; }
  double d_lse(Index r) const { return problem.d_lse.empty() ? 0 : problem.d_lse(b, heads[r], rows[r], 0); }
  Factor k() const { return {head.k, problem.k.columns(), keys}; }
  Factor v() const { return {head.v, problem.v.columns(), keys}; }

  // A flag for each key of the problem, of which those in `keys` are set to whether row r sees it.
  const uint8_t* seen(Index r) const { return seen_.data() + r * problem.k.rows(); }

  // What row r sums over: the keys that it sees, or all `keys` if it sees none. Blocks are counted only for
  // a kernel that rounds its sums after each.
  Summands terms(Index r) const;

  // The rows of a large block are cut into bands, which threads can share.
  Index band_rows() const;
  // Calls work(r) for each row, in any order.
  template <class Work>
  void for_each_row(const Work& work) const {
    in_pieces(row_count(), band_rows() < row_count() ? 1 : row_count(),
              [&](Index /*band*/, Index first, Index end) {
                for (Index r = first; r < end; ++r) work(r);
              });
  }

  // Calls visit(column, key) for each of the real keys. The calls must not depend on each other.
  template <class Visit>
  void for_each_key(const Visit& visit) const {
    Index column = 0;
    for (const KeyRange run : runs_) {
#pragma omp simd
      for (Index n = 0; n < run.size(); ++n) visit(column + n, run.first + n);
      column += run.size();
    }
  }

  const AttentionProblem& problem;
  const KvHead& head;
  Index b = -1, h = -1;            // the first head
  std::vector<Index> heads, rows;  // of each row
  std::vector<Index> keys;         // ascending
  std::optional<double> null_score;
  // For each of `keys`: the head's k_sum and v_sum and, if the problem changes the dots, its position.
  Grid::Row k_sums, v_sums, key_positions;
  Column visible;           // how many keys each row sees
  Magnitudes q_magnitudes;  // of the whole head, under `int8-qk`

 private:
  void list_rows(Index head_count, std::span<const Index> query_rows);
  void find_keys(std::optional<KeyRange> part);
  KeyRange find_seen(KeyRange among);
  void list_keys(KeyRange among);
  void describe_keys();

  const Model& model_;
  std::vector<Index> rows_from_h_;  // counted from the first head's first row
  std::vector<uint8_t> seen_, seen_by_any_;
  std::vector<KeyRange> reaches_;  // of each row, from its first seen key to its last
  std::vector<KeyRange> runs_;     // `keys` as ranges
};

}  // namespace attncheck
