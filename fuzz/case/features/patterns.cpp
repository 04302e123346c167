#include "fuzz/case/features/patterns.hpp"

namespace attncheck {
namespace {

using Row = std::span<uint8_t>;

template <class Visible>
void fill(Row row, const Visible& visible) {
  for (Index n = 0; n < std::ssize(row); ++n) row[n] = visible(n) ? 1 : 0;
}

Index any_key(Row row, const Draw& draw) {
  return static_cast<Index>(draw.uniform() * static_cast<double>(row.size()));
}

void keep_top_k(Row row, const Draw& scores, Index k) {
  std::vector<std::pair<uint64_t, size_t>> ranked(row.size());
  for (size_t n = 0; n < row.size(); ++n) ranked[n] = {scores[static_cast<Index>(n)].bits(), n};
  const Index kept = std::min(k, std::ssize(ranked));
  std::nth_element(ranked.begin(), ranked.begin() + kept - 1, ranked.end());
  for (Index n = 0; n < kept; ++n) row[ranked[n].second] = 1;
}

void keep_blocks(Row row, const Draw& blocks, Index length) {
  for (Index block = 0, first = 0; first < std::ssize(row); ++block, first += length) {
    if (blocks[block].one_in(2)) std::fill_n(&row[first], std::min(length, std::ssize(row) - first), 1);
  }
}

// A causal mask or a sliding window written out, or one that is nearly so.
void keep_band(Row row, const Draw& head, Index i, Index queries) {
  const Index shift = std::ssize(row) - queries;
  const Index last =
      i + std::array<Index, 6>{0, 0, shift, shift, 1, any_key(row, head[-1])}[head[-2].below(6)];
  const Index first = head[-3].one_in(2) ? 0 : last - any_key(row, head[-4]);
  fill(row, [&](Index n) { return n >= first && n <= last; });
}

// So few entries, keys or queries are hidden that a tile has about one.
void punch_holes(Row row, const Draw& head, Index i) {
  const uint64_t rarity = (uint64_t{32} << head[-1].below(3)) - 1;
  switch (head[-2].below(4)) {
    case 0: return fill(row, [&, keys = head[-3]](Index n) { return (keys[n].bits() & rarity) != 0; });
    case 1: return fill(row, [seen = (head[i].bits() & rarity) != 0](Index) { return seen; });
    default:
      return fill(row,
                  [&, entries = head[i]](Index n) { return (entries[n].bits() & (32 * rarity + 31)) != 0; });
  }
}

}  // namespace

FieldBuilder pattern_field(std::string_view name, Mask Case::*member) {
  return {name,
          member,
          {"none", "all", "random", "top-k", "blocks", "left-pad", "rows", "right-pad", "band", "holes"}};
}

FieldBuilder axes_field(std::string_view name, Axes Case::*member) {
  return {name, member, {"none", "batch", "heads", "both"}};
}

Mask draw_pattern(Dice& dice, Case& c) {
  c.top_k = dice.log_between(1, c.kv_len + 1);
  c.mask_block = dice.one_of<Index>({2, 8, 16, 32, 64, 128});
  return dice.weighted<Mask>({{1, Mask::kAll},
                              {3, Mask::kRandom},
                              {3, Mask::kTopK},
                              {4, Mask::kBlocks},
                              {3, Mask::kLeftPad},
                              {2, Mask::kRows},
                              {2, Mask::kRightPad},
                              {3, Mask::kBand},
                              {3, Mask::kHoles}});
}

Tensor<uint8_t> draw_mask(const Case& c, Mask pattern, Axes axes, Stream stream) {
  Tensor<uint8_t> mask(pair_shape(c, axes));
  parallel_rows(mask.shape(), [&](Index b, Index h, Index i) {
    const Draw head = Draw(c.seed, stream)[b][h];
    const Draw query = head[i];
    const Row row(mask.row(b, h, i), static_cast<size_t>(c.kv_len));
    const Index edge = any_key(row, head);
    switch (pattern) {
      case Mask::kRandom: return fill(row, [&](Index n) { return !query[n].one_in(3); });
      case Mask::kTopK: return keep_top_k(row, query, c.top_k);
      case Mask::kBlocks: return keep_blocks(row, head[i / c.mask_block], c.mask_block);
      case Mask::kLeftPad: return fill(row, [&](Index n) { return n >= edge; });
      case Mask::kRows: return fill(row, [&](Index) { return !query.one_in(3); });
      case Mask::kRightPad: return fill(row, [&](Index n) { return n <= edge; });
      case Mask::kBand: return keep_band(row, head, i, c.q_len);
      case Mask::kHoles: return punch_holes(row, head, i);
      case Mask::kNone:
      case Mask::kAll: return fill(row, [](Index) { return true; });
    }
  });
  return mask;
}

}  // namespace attncheck
