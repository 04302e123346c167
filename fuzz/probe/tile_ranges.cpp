// Kernels apply a mask twice: to choose the tiles that a block of queries visits, or visits without masking,
// and then to each pair. The first may be mistaken while the second is right.
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/one_call.hpp"
#include "fuzz/probe/pair_traits.hpp"
#include "fuzz/probe/readback.hpp"

namespace attncheck {
namespace {

// What holds for some pair of a cell.
constexpr uint8_t kUnlikeRight = 1, kUnlikeMistaken = 2, kHidden = 4, kShown = 8;

struct Tiling {
  Index block, tile;  // a tile of 0 is a page
  // The tiles that the mistaken mask hides are skipped, those that it shows are not masked, or both.
  bool skips, unmasks;
  Index shown = 0, excused = 0;  // tiles
  bool is_shown_whole = false;   // by a tile that has no excuse
};

bool has_wrong_pairs(const Tensor<uint8_t>& mistaken, const MaskReading& reading) {
  if (mistaken.shape() != reading.asked.shape()) return false;
  for (size_t n = 0; n < mistaken.values().size(); ++n) {
    const uint8_t applied = reading.applied.values()[n];
    if (applied != reading.asked.values()[n] && applied != mistaken.values()[n]) return false;
  }
  return true;
}

bool accounts_for(Tiling& tiling, const Tensor<uint8_t>& mistaken, const MaskReading& reading) {
  const AttentionProblem& p = reading.evidence->problem;
  const Index tile = tiling.tile > 0 ? tiling.tile : reading.evidence->subject.page_size;
  bool fits = true;
  for_each_row(
      {p.q.batch(), p.q.heads(), ceil_div(p.q.rows(), tiling.block), 1}, [&](Index b, Index h, Index block) {
        for (Index first = 0; first < p.kv_len(b) && fits; first += tile) {
          const auto all_pairs = [&](const auto& holds) {
            for (Index i = block * tiling.block; i < std::min(p.q_len(b), (block + 1) * tiling.block); ++i) {
              for (Index j = first; j < std::min(p.kv_len(b), first + tile); ++j) {
                if (!holds(b, h, i, j)) return false;
              }
            }
            return true;
          };
          const uint8_t whole = tiling.skips == tiling.unmasks
                                    ? mistaken(b, h, std::min(block * tiling.block, p.q.rows() - 1), first)
                                : tiling.skips ? 0
                                               : 1;
          const bool is_struck = all_pairs([&](auto... at) { return mistaken(at...) == whole; });
          const auto is_right = [&](auto... at) { return reading.applied(at...) == reading.asked(at...); };
          // A kernel may go by the whole of a tile that the tokens do not fill.
          const bool is_partial = first + tile > p.kv_len(b) ||
                                  (tiling.block < kWholeAxis && (block + 1) * tiling.block > p.q_len(b));
          const bool is_spared = all_pairs(is_right),
                     is_whole =
                         is_struck && all_pairs([&](auto... at) { return reading.applied(at...) == whole; });
          fits = is_whole || (is_spared && (!is_struck || is_partial));
          if (is_struck && is_whole != is_spared) ++(is_whole ? tiling.shown : tiling.excused);
          tiling.is_shown_whole |= is_whole && !is_spared && !is_partial;
        }
      });
  return fits;
}

}  // namespace

Statement mask_of_some_tiles(std::span<const MaskReading> readings) {
  constexpr Index kCell = 16, kFewestPairs = 64;
  // Without a mask and its block map, one misplaced edge of a band would look the same.
  if (readings.front().evidence->subject.mask == Mask::kNone) return {};
  for (const Mistake& mistake : usual_mistakes(readings.front().evidence->subject)) {
    std::array<Index, 2> struck{};  // the pairs that are shown, and that are hidden
    bool has_mixed_cell = false;
    const auto fits = [&](const MaskReading& reading) {
      AttentionProblem other = reading.evidence->problem;
      mistake.change(other);
      const Tensor<uint8_t> mistaken = visibility(other);
      if (mistaken.shape() != reading.asked.shape()) return false;
      Tensor<uint8_t> cells({mistaken.batch(), mistaken.heads(), ceil_div(mistaken.rows(), kCell),
                             ceil_div(mistaken.columns(), kCell)});
      for_each_row(mistaken.shape(), [&](Index b, Index h, Index i) {
        for (Index j = 0; j < mistaken.columns(); ++j) {
          const uint8_t applied = reading.applied(b, h, i, j), asked = reading.asked(b, h, i, j);
          cells(b, h, i / kCell, j / kCell) |= (applied != asked ? kUnlikeRight : 0) |
                                               (applied != mistaken(b, h, i, j) ? kUnlikeMistaken : 0) |
                                               (applied != 0 ? kShown : kHidden);
          struck[asked] += applied != asked ? 1 : 0;
        }
      });
      // Many a mistake hides or shows a cell as a whole.
      has_mixed_cell =
          has_mixed_cell || std::ranges::count(cells.values(), kUnlikeRight | kHidden | kShown) > 0;
      return std::ranges::none_of(cells.values(), [](uint8_t cell) {
        return (cell & kUnlikeRight) != 0 && (cell & kUnlikeMistaken) != 0;
      });
    };
    if (!mistake.family && std::ranges::all_of(readings, fits) && std::ranges::min(struck) >= kFewestPairs &&
        has_mixed_cell)
      return {"in-some-tiles"_id, with_remedy(mistake.what, "")};
  }
  return {};
}

Statement mistaken_tile_range(std::span<const MaskReading> readings) {
  const auto is_wrong = [](const MaskReading& reading) { return reading.asked != reading.applied; };
  if (std::ranges::count_if(readings, is_wrong) < 4) return {};
  const Case& c = readings.front().evidence->subject;
  Mistakes mistakes = usual_mistakes(c);
  std::ranges::move(moved_edges(c), std::back_inserter(mistakes));
  Statements rivals;
  Tiling found{};
  for (const Mistake& mistake : mistakes) {
    std::vector<Tiling> tilings;
    for (const Index block : std::initializer_list<Index>{32, 1, 16, 64, 128, kWholeAxis}) {
      for (const Index tile : {64, 128, 32, 16, 256, 0}) {
        if (tile > 0 || c.is_paged())
          tilings.insert(tilings.end(),
                         {{block, tile, true, false}, {block, tile, false, true}, {block, tile, true, true}});
      }
    }
    for (auto reading = readings.begin(); reading != readings.end() && !tilings.empty(); ++reading) {
      AttentionProblem other = reading->evidence->problem;
      mistake.change(other);
      const Tensor<uint8_t> mistaken = visibility(other);
      if (mistake.family || !has_wrong_pairs(mistaken, *reading)) tilings.clear();
      std::erase_if(tilings, [&](Tiling& tiling) { return !accounts_for(tiling, mistaken, *reading); });
    }
    std::erase_if(tilings, [](const Tiling& tiling) {
      return tiling.shown < kSeveralRows + 4 * tiling.excused ||
             (tiling.excused > 0 && !tiling.is_shown_whole);
    });
    if (tilings.empty() || (!rivals.empty() && tilings.front().skips != found.skips) ||
        (!rivals.empty() && tilings.front().unmasks != found.unmasks))
      continue;
    if (rivals.empty()) found = tilings.front();
    const Statement what = mistake.what.is("other-mask"_id)
                               ? std::get<Statements>(mistake.what.parameters[0])[0]
                               : with_remedy(mistake.what, "");
    rivals.push_back(rivals.empty() ? what : Statement("or"_id, what));
  }
  if (rivals.empty() || rivals.size() > 3) return {};
  if (rivals.size() > 1) rivals[0] = {"either"_id, rivals[0]};
  return {found.skips && found.unmasks ? "mistaken-block-map"_id
          : found.skips                ? "mistaken-tile-range"_id
                                       : "mistaken-unmasked-tiles"_id,
          found.tile > 0 ? Statement("tiles-of-keys"_id, found.tile) : "pages-of-keys"_id,
          Statement("together"_id, rivals)};
}

}  // namespace attncheck
