// The range of keys that a block of queries loops over, and the part of it that is not masked. For dK and dV,
// a block of keys loops over the queries.
#include <fmt/format.h>

#include <numeric>

#include "fuzz/probe/causes.hpp"
#include "fuzz/probe/edit_search.hpp"
#include "fuzz/probe/readback.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// A kernel with new keys has a loop for those, and another for the cache.
enum class Keys : uint8_t { kAll, kNew, kCached };

// The last block may be cut short. A block of packed rows has the heads of a group side by side.
enum class Blocks : uint8_t { kCutShort, kWhole, kOfPackedRows };

// Which tiles at the end of a loop are masked: those on the mask's edge, with a partial last one or without,
// or a fixed number.
enum class Masking : uint8_t { kEdgeAndTail, kEdge, kLastTiles };

// One query with its keys, or one key with its queries.
struct Line {
  size_t piece;
  Index b, member, index, count, offset, group, page_size, window_left, window_right, prefix;
  std::vector<uint8_t> asked, applied;

  Index length() const { return std::ssize(asked); }
};

// The lines of a few heads, from the pieces with the first one's masks. Nothing if a wrong
// pair lies outside them.
std::vector<Line> lines_of(std::span<const MaskReading> readings, bool of_keys, Keys keys) {
  const auto masks = [](const AttentionProblem& p) {
    return std::tuple(p.causal, p.window_left.has_value(), p.window_right.has_value(), p.prefix > 0);
  };
  std::vector<Line> lines;
  for (size_t piece = 0; piece < readings.size(); ++piece) {
    const auto& [evidence, asked, applied] = readings[piece];
    const AttentionProblem& p = evidence->problem;
    if (masks(p) != masks(readings.front().evidence->problem)) continue;
    for (Index b = 0; b < p.q.batch(); ++b) {
      const Index cached = std::max<Index>(0, p.kv_len(b) - p.q_len(b)),
                  first = keys == Keys::kNew ? cached : 0, end = keys == Keys::kCached ? cached : p.kv_len(b);
      for (const Index h : std::set<Index>{0, p.group() / 2, p.q.heads() - 1}) {
        const size_t start = lines.size();
        const Index count = of_keys ? end - first : p.q_len(b);
        for (Index n = 0; n < count; ++n)
          lines.push_back({piece,
                           b,
                           h % p.group(),
                           n,
                           count,
                           first_query_position(p, b) - first,
                           p.group(),
                           evidence->subject.page_size,
                           p.window_left.value_or(0),
                           p.window_right.value_or(0),
                           p.prefix,
                           {},
                           {}});
        for (Index i = 0; i < p.q_len(b); ++i) {
          for (Index j = 0; j < p.kv_len(b); ++j) {
            if (j >= first && j < end) {
              Line& line = lines[start + (of_keys ? j - first : i)];
              line.asked.push_back(asked(b, h, i, j));
              line.applied.push_back(applied(b, h, i, j));
            } else if (asked(b, h, i, j) != applied(b, h, i, j)) {
              return {};
            }
          }
        }
      }
    }
  }
  return lines;
}

// Where a range may start and end, going by one line.
struct Edge {
  double least = -kInfinity, most = kInfinity;
  bool is_wrong = false;
};

// Of the loop. Nothing if a pair is lost between two that are not. A line that is lost as a whole is put down
// to the `suspect` edge.
std::optional<std::array<Edge, 2>> loop_edges(const Line& line, std::optional<size_t> suspect = {}) {
  std::vector<Index> kept, lost;
  for (Index n = 0; n < line.length(); ++n) {
    if (line.asked[n] != 0) (line.applied[n] != 0 ? kept : lost).push_back(n);
  }
  std::array<Edge, 2> edges;
  if (kept.empty() && !lost.empty() && suspect)
    edges[*suspect] = suspect == 0 ? Edge{static_cast<double>(lost.back() + 1), kInfinity, true}
                                   : Edge{-kInfinity, static_cast<double>(lost.front()), true};
  if (kept.empty()) return edges;
  const auto after = std::ranges::upper_bound(lost, kept.front());
  if (after != lost.end() && *after < kept.back()) return std::nullopt;
  edges[0].most = static_cast<double>(kept.front());
  edges[1].least = static_cast<double>(kept.back() + 1);
  if (after != lost.begin()) edges[0] = {static_cast<double>(after[-1] + 1), edges[0].most, true};
  if (after != lost.end()) edges[1] = {edges[1].least, static_cast<double>(*after), true};
  return edges;
}

// Of its unmasked part. A line tells nothing unless what is applied is one run.
std::array<Edge, 2> unmasked_edges(const Line& line) {
  const auto run_in = [&](const std::vector<uint8_t>& pairs) {
    const Index first = std::ranges::find(pairs, 1) - pairs.begin();
    return std::pair(first, std::find(pairs.begin() + first, pairs.end(), 0) - pairs.begin());
  };
  const auto [first, end] = run_in(line.applied);
  const auto [own_first, own_end] = run_in(line.asked);
  std::array<Edge, 2> edges;
  if (own_first == own_end || first == end || std::ranges::count(line.applied, 1) > end - first) return edges;
  if (first > 0) edges[0].least = static_cast<double>(first);
  if (end < line.length()) edges[1].most = static_cast<double>(end);
  if (first < own_first) edges[0] = {edges[0].least, static_cast<double>(first), true};
  if (end > own_end) edges[1] = {static_cast<double>(end), edges[1].most, true};
  return edges;
}

// The names in the code, which depend on what the loop runs over.
struct LoopWords {
  LoopWords(const AttentionProblem& p, bool of_keys)
      : own(of_keys ? "key" : "query"),
        block(of_keys ? "block_kv" : "block_q"),
        tile(of_keys ? "block_q" : "block_kv"),
        count(of_keys ? "kv_len" : "q_len"),
        length(of_keys ? "q_len" : "kv_len"),
        sign(of_keys ? '-' : '+'),
        has_prefix(p.prefix > 0 && !of_keys) {
    const std::optional<std::string> left = p.window_left ? std::optional<std::string>("window_left")
                                                          : std::nullopt,
                                     right = p.causal         ? ""
                                             : p.window_right ? std::optional<std::string>("window_right")
                                                              : std::nullopt;
    if (const auto& reach = of_keys ? right : left) back = reach->empty() ? "" : " - " + *reach;
    if (const auto& reach = of_keys ? left : right) on = reach->empty() ? "" : " + " + *reach;
  }

  std::string loop() const {
    const std::string end = fmt::format("diagonal_end{}", on.value_or(""));
    return fmt::format(
        "diagonal_start = first_{0} {1} offset; diagonal_end = last_{0} {1} offset + 1; start = {2}; "
        "loop_start = floor(start / {3}) * {3}; "
        "tiles = ceil({4} / {3}); {5} loop_end = tiles * {3}; ",
        own, sign, back ? fmt::format("max(0, diagonal_start{})", *back) : "0", tile, length,
        on ? fmt::format("end = {}; tiles = min(tiles, ceil(end / {}));",
                         has_prefix ? fmt::format("max({}, prefix)", end) : end, tile)
           : "");
  }

  std::string unmasked(Masking masking) const {
    const std::string start =
        back ? fmt::format("ceil((last_{0} {1} offset{2}) / {3}) * {3}", own, sign, *back, tile) : "0";
    if (!on) return fmt::format("unmasked_start = {}; unmasked_end = {};", start, length);
    const std::string end = fmt::format("first_{} {} offset{} + 1", own, sign, *on);
    const std::string lines =
        masking == Masking::kLastTiles
            ? fmt::format("masked_tiles = ceil({0} / {1}) + 1; unmasked_end = loop_end - masked_tiles * {1};",
                          block, tile)
            : fmt::format("end = {0}; unmasked_end = min(loop_end, floor(end / {1}) * {1});",
                          masking == Masking::kEdgeAndTail ? fmt::format("min({}, {})", length, end) : end,
                          tile);
    return fmt::format(
        "loop_end = ceil(min({0}, last_{1} {2} offset{3} + 1) / {4}) * {4}; unmasked_start = {5}; {6}",
        length, own, sign, *on, tile, start, lines);
  }

  const char *own, *block, *tile, *count, *length;
  char sign;
  bool has_prefix;
  std::optional<std::string> back, on;  // how far the masks reach from the diagonal, if they end
};

// A few edges are little to go by, and any nonsense would give some.
bool is_slip_in_bounds(const Algorithm& algorithm, Symbols meant, Symbols written) {
  using Names = std::initializer_list<std::string_view>;
  const auto is_among = [&](const Symbol& symbol, Names names) {
    return std::ranges::count(names, algorithm.name_of(symbol)) > 0;
  };
  if (written.size() < meant.size())
    return written.size() + 2 == meant.size() && written.data() == meant.data() &&
           is_among(meant[written.size()], {"1", "offset", "window_left", "window_right", "prefix", "group"});
  if (!std::ranges::equal(meant.first(meant.size() - 1), written.first(written.size() - 1))) return false;
  const auto are_both = [&](Names names) {
    return is_among(meant.back(), names) && is_among(written.back(), names);
  };
  return std::ranges::any_of(std::initializer_list<Names>{{"first_query", "last_query"},
                                                          {"first_key", "last_key"},
                                                          {"first_row", "end_row"},
                                                          {"diagonal_start", "diagonal_end"},
                                                          {"q_len", "kv_len"},
                                                          {"block_q", "block_kv"},
                                                          {"window_left", "window_right"},
                                                          {"floor", "ceil"},
                                                          {"+", "-"},
                                                          {"min", "max"}},
                             are_both) ||
         (is_among(meant.back(), {"q_len", "kv_len"}) && is_among(written.back(), {"diagonal_end"}));
}

// The places of the inputs that a variant chooses, or chooses by.
enum LoopInput : uint8_t {
  kFirstOfBlock,
  kEndOfBlock,
  kBlockSize,
  kTileSize,
  kIndex,
  kMember,
  kGroup,
  kPageSize,
  kCount
};

// Whether nearly all the wrong edges may be those of such tiles.
bool suits_edges(Index tile, std::span<const ResultElement> edges) {
  const auto is_inside_tile = [=](const ResultElement& x) {
    return x.is_faulty && x.least > -kInfinity &&
           static_cast<double>(round_up(static_cast<Index>(x.least), tile)) > x.most;
  };
  return 24 * std::ranges::count_if(edges, is_inside_tile) <=
         std::ranges::count(edges, true, &ResultElement::is_faulty);
}

// A tile of 0 stands for a page, and a negative block for
// so many rows, which the heads of a group share.
std::vector<Computation::Variant> loop_variants(std::span<const ResultElement> edges, Index longest,
                                                bool has_pages, bool of_keys, Keys keys, Blocks blocks) {
  const bool is_packed = blocks == Blocks::kOfPackedRows;
  std::vector<Computation::Variant> variants;
  for (const Index tile : {256, 192, 128, 96, 80, 64, 48, 32, 16, 8, 0}) {
    // A tile that holds each line whole would account for any loss of them all.
    if (tile > 0 ? tile >= longest || !suits_edges(tile, edges) : !has_pages) continue;
    for (const Index block : {64, 128, 32, 16, 256, 192, 96, 48, 8, 1, -16, -32, -64, -128, 1 << 20}) {
      if ((block < 0 && of_keys) || (is_packed && (block < 16 || block > 256))) continue;
      const Statement which = keys == Keys::kNew ? "new-keys"_id
                              : keys == Keys::kCached
                                  ? "cached-keys"_id
                                  : Statement("value"_id, of_keys ? "the queries" : "the keys");
      variants.push_back(
          {{"in-loop-over"_id, tile > 0 ? "tiles" : "pages", which}, {}, [=](Numbering& numbers) {
             const double size =
                 block > 0 ? static_cast<double>(block)
                           : std::max(1.0, std::floor(static_cast<double>(-block) / numbers[kGroup][0]));
             const double index = numbers[kIndex][0];
             const double first =
                 std::floor((is_packed ? index * numbers[kGroup][0] + numbers[kMember][0] : index) / size) *
                 size;
             numbers[kFirstOfBlock][0] = first;
             numbers[kEndOfBlock][0] =
                 is_packed
                     ? first + size
                     : std::min(first + size, blocks == Blocks::kCutShort ? numbers[kCount][0] : kInfinity) -
                           1;
             numbers[kBlockSize][0] = size;
             numbers[kTileSize][0] = tile > 0 ? static_cast<double>(tile) : numbers[kPageSize][0];
           }});
    }
  }
  return variants;
}

void add_loops(std::span<const MaskReading> readings, bool of_keys, Keys keys, bool of_lost_pairs,
               bool is_exact, std::vector<Computation>& computations) {
  const AttentionEvidence& first = *readings.front().evidence;
  const LoopWords words(first.problem, of_keys);
  Computation loop{
      .text = "",
      .inputs = {"", "", words.block, words.tile, words.own, "head_in_group", "group", "page_size",
                 words.count, words.length, "offset", "window_left", "window_right", "prefix"},
      .variants = {},
      .is_exact = is_exact,
      .is_plausible = is_slip_in_bounds};
  std::set<std::tuple<size_t, Index, double>> told;
  size_t broken = 0;
  const std::vector<Line> lines = lines_of(readings, of_keys, keys);
  const bool loses_starts = std::ranges::any_of(
      lines, [](const Line& line) { return loop_edges(line).value_or(std::array<Edge, 2>())[0].is_wrong; });
  Index longest = 0;
  for (const Line& line : lines) {
    longest = std::max(longest, line.length());
    const auto edges = of_lost_pairs ? loop_edges(line, loses_starts ? 0 : 1) : unmasked_edges(line);
    if (!edges && (is_exact || ++broken > lines.size() / 50)) return;
    if (!edges) continue;
    for (const size_t side : {0, 1}) {
      const auto [least, most, is_wrong] = (*edges)[side];
      if (least == -kInfinity && most == kInfinity) continue;
      // An edge is one of a few tiles.
      const bool is_new =
          is_wrong && told.emplace(line.piece, line.b, std::isfinite(least) ? least : -1).second;
      const double bits = !is_new ? 0 : most - least < 256 ? 4 : 2;
      loop.elements.push_back({{line.piece, NAN, least, most}, 0, {}, is_wrong, bits});
      loop.results.push_back(std::array{"unmasked_start", "unmasked_end", "loop_start",
                                        "loop_end"}[side + (of_lost_pairs ? 2 : 0)]);
      Numbering& numbers = loop.numbers.emplace_back(kIndex, std::vector<double>(1));
      for (const Index number :
           {line.index, line.member, line.group, line.page_size, line.count, line.length(), line.offset,
            line.window_left, line.window_right, line.prefix})
        numbers.push_back({static_cast<double>(number)});
    }
  }
  // On pages of a key or two, any wrong mask would pass for a wrong loop.
  const bool has_pages = first.subject.is_paged() &&
                         std::ranges::any_of(lines, [](const Line& line) { return line.page_size >= 8; });
  for (const Blocks blocks : {Blocks::kCutShort, Blocks::kWhole, Blocks::kOfPackedRows}) {
    if (blocks == Blocks::kOfPackedRows &&
        (of_keys || std::ranges::none_of(lines, [](const Line& line) { return line.group > 1; })))
      continue;
    loop.inputs[kFirstOfBlock] =
        blocks == Blocks::kOfPackedRows ? "first_row" : fmt::format("first_{}", words.own);
    loop.inputs[kEndOfBlock] =
        blocks == Blocks::kOfPackedRows ? "end_row" : fmt::format("last_{}", words.own);
    loop.variants = loop_variants(loop.elements, longest, has_pages, of_keys, keys, blocks);
    for (const Masking masking : {Masking::kEdgeAndTail, Masking::kEdge, Masking::kLastTiles}) {
      if (masking != Masking::kEdgeAndTail && (of_lost_pairs || !words.on)) continue;
      loop.text = (blocks == Blocks::kOfPackedRows ? "{ first_query = floor(first_row / group); last_query = "
                                                     "min(ceil(end_row / group), q_len) - 1; "
                                                   : "{ ") +
                  (of_lost_pairs ? words.loop() : words.unmasked(masking)) + "}";
      computations.push_back(loop);
    }
  }
}

}  // namespace

Diagnosis edit_of_loop(std::span<const MaskReading> readings, size_t output, const Diagnosis& mask) {
  if (readings.empty()) return {};
  // A pair whose dS is nearly 0 cannot be read.
  const bool is_exact = output != kDqIndex && output != kDkIndex;
  const bool of_lost_pairs = std::ranges::any_of(readings, [](const MaskReading& reading) {
    return !std::ranges::equal(reading.asked.values(), reading.applied.values(), std::less_equal{});
  });
  std::vector<Computation> computations;
  for (const Keys keys : {Keys::kNew, Keys::kCached, Keys::kAll}) {
    if (keys == Keys::kAll || readings.front().evidence->subject.new_keys)
      add_loops(readings, false, keys, of_lost_pairs, is_exact, computations);
  }
  if (is_gradient(output)) add_loops(readings, true, Keys::kAll, of_lost_pairs, is_exact, computations);
  if (!has_query_rows(output))
    std::ranges::stable_partition(computations,
                                  [](const Computation& each) { return each.inputs[kIndex] == "key"; });
  Diagnosis found = fitting_edit(computations, Slip::kMistaken);
  if (!holds_everywhere(found)) return {};
  if (clauses_in_rules(mask) == kNoExactRule) return found;
  // A kernel that is built otherwise may make the mistake that the rule says.
  found.lines = {{"either"_id, found.cause}, {"or"_id, mask.cause}};
  return found;
}

// How many splits there are is the kernel's own affair, so no formula is sought.
Statement keys_beyond_splits(std::span<const MaskReading> readings) {
  std::map<std::pair<size_t, Index>, std::set<double>> ends;
  std::set<double> counts;  // of the keys that are lost
  std::set<Index> wrong_lengths, right_lengths;
  Index tile = 0;
  for (const Line& line : lines_of(readings, false, Keys::kAll)) {
    const auto edges = loop_edges(line);
    if (!edges || (*edges)[0].is_wrong || !std::ranges::equal(line.asked, line.applied, std::greater_equal{}))
      return {};
    const Edge& end = (*edges)[1];
    if (line.length() > 0 && line.applied.back() != 0) right_lengths.insert(line.length());
    if (!end.is_wrong || end.least < end.most) continue;
    // Under a causal mask, a loop that ends too early costs the last query its last keys too.
    if (line.count > 1 && line.index == line.count - 1 && !ends.contains({line.piece, line.b})) return {};
    if (2 * end.most < static_cast<double>(line.length())) return {};
    ends[{line.piece, line.b}].insert(end.most);
    counts.insert(static_cast<double>(line.length()) - end.most);
    tile = std::gcd(tile, static_cast<Index>(end.most));
    wrong_lengths.insert(line.length());
  }
  const bool is_same_for_all_rows =
      std::ranges::all_of(ends, [](const auto& each) { return each.second.size() == 1; });
  // Without tiles, fewer keys are lost than there are splits.
  constexpr double kMostSplits = 32;
  if (wrong_lengths.size() < 2 || !is_same_for_all_rows ||
      (tile < 2 && (counts.size() < 2 || *counts.rbegin() >= kMostSplits)))
    return {};
  // One remainder that is always lost is a fault of the last tile.
  const auto has_like_length = [&](Index length) {
    return length > *wrong_lengths.begin() &&
           (counts.size() > 1 || (length - *wrong_lengths.begin()) % tile == 0);
  };
  return std::ranges::any_of(right_lengths, has_like_length) ? "keys-beyond-splits"_id : Statement();
}

}  // namespace attncheck
