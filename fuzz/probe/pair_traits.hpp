// What a query and a key may have in common with the other pairs that a kernel gets wrong.
#pragma once

#include <map>

#include "fuzz/case/feature.hpp"
#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/misindexing.hpp"
#include "reference/masks.hpp"
#include "reference/shards.hpp"

namespace attncheck {

// The tiles of an axis have that many tokens. Some numbers stand for other ways to divide it.
constexpr Index kByShard = 0, kByPage = -1, kWholeAxis = Index{1} << 30;

// What one block of queries should see of one tile of keys.
struct TileView {
  bool some = false, all = true, corners = true;
  std::array<bool, 2> end_sees_some{}, end_sees_all{true, true};  // of its first query and its last
  std::array<bool, 2> is_end{};                                   // of the tiles of which it sees some
};

// What the traits need to know of one case.
class PairLayers {
 public:
  explicit PairLayers(const AttentionEvidence& evidence);

  Index query_block(Index i, Index size) const {
    return size == kByShard ? queries.locate(i).rank : i / size;
  }
  Index key_tile(Index j, Index size) const { return size == kByShard ? keys.locate(j).rank : j / size; }
  // [B, H, blocks, tiles]
  const std::vector<TileView>& tiles(Index block, Index tile) const;

  const Case& c;
  const AttentionProblem& p;
  Tensor<uint8_t> asked;
  Extents extent;
  ShardPlan queries, keys;
  Tensor<Index> ends;  // the first and the last key that each query should see, or -1
  std::vector<std::vector<int32_t>> key_tokens;
  Index shared_pages = 0;  // with which every sequence starts
  PageTable page_ids;
  Index table_entries = 0;
  std::map<const Feature*, Tensor<uint8_t>> visible_without;

 private:
  mutable std::map<std::pair<Index, Index>, std::vector<TileView>> tiles_;
};

// Query i and key j.
struct Pair {
  const PairLayers* layers;
  Index b, h, i, j;

  const AttentionProblem& p() const { return layers->p; }
  Index offset() const { return j - query_position(p(), b, i); }
  Index length() const { return p().kv_len(b); }
  Index page_size() const { return layers->c.page_size; }
  Index page_id() const {
    const std::vector<Index>& own = layers->page_ids[b];
    return j / page_size() < std::ssize(own) ? own[j / page_size()] : -1;
  }
  bool is_seen_by(Index query) const {
    return layers->asked(b, h, std::min(query, p().q_len(b) - 1), j) != 0;
  }
  Index query_rank() const { return layers->queries.locate(i).rank; }
  Index key_rank() const { return layers->keys.locate(j).rank; }
  Index gathered_slot() const {
    return key_rank() * layers->keys.block_padded_length() + layers->keys.locate(j).slot;
  }
  int32_t key_id(Index key) const { return p().kv_segments(b, 0, 0, std::min(key, p().k.rows() - 1)); }
};

struct Trait {
  Statement what;
  std::function<bool(const Pair&)> holds;
  Statement by_itself{};    // the whole rule of a mask, if this trait alone picks out the pairs
  bool is_telling = false;  // even where it picks out others too: no pairs have it by chance
};

// Each list has the plainest first. `verb` is what a query does to such a key.
std::vector<Trait> plain_traits(std::span<const Pair> differing, StatementId verb);
// For formulas. The pairs must outlast them.
std::vector<Variable> pair_variables(const std::vector<Pair>& pairs);
// Kernels find the range of keys for a whole block of queries, and in whole tiles of keys.
std::vector<Trait> tile_traits(const Pair& differing);

}  // namespace attncheck
