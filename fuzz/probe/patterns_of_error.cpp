// What a wrong factor, term or index varies with, where it has no formula.
#include <map>
#include <numeric>

#include "fuzz/probe/evidence.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

// Divides a tensor into cells. An axis with a step of 0 is not divided.
struct Division {
  Statement each;
  Shape steps{};

  Shape cell_of(Shape at) const {
    std::ranges::transform(at, steps, at.begin(),
                           [](Index n, Index step) { return step > 0 ? n / step : 0; });
    return at;
  }
};

// The coarsest first.
std::vector<Division> divisions(const Extents& extent) {
  std::vector<Division> list{{"each-call"_id, {}}};
  const auto add = [&](std::initializer_list<size_t> axes, Index tile) {
    Division division;
    Statements names;
    for (const size_t axis : axes) {
      if (extent.dims[axis] == Dim::kNone) return;
      division.steps[axis] = axis == *std::rbegin(axes) ? tile : 1;
      names.push_back(division.steps[axis] > 1 ? Statement("tile-of"_id, tile, extent.axes[axis])
                                               : Statement("value"_id, extent.axes[axis]));
    }
    division.each = {"all-of"_id, names};
    list.push_back(std::move(division));
  };
  add({1}, 1);
  add({0}, 1);
  add({0, 1}, 1);
  for (Index tile = 128; tile >= 1; tile /= tile > 8 ? 2 : 8) {
    add({3}, tile);
    add({2}, tile);
  }
  add({1, 3}, 1);
  add({0, 1, 3}, 1);
  add({0, 1, 2}, 1);
  return list;
}

struct Cell {
  double least = -kInfinity, most = kInfinity;
  Index wrong = 0;
  Shape first{};

  double amount() const { return std::midpoint(least, most); }
  double room() const { return most - least; }
};

using Cells = std::map<std::pair<size_t, Shape>, Cell>;

// Nothing unless one factor, or one term, accounts for each cell.
std::optional<Cells> fit_cells(std::span<const Quantity> pieces, const Division& division, bool of_factors) {
  Cells cells;
  for (size_t piece = 0; piece < pieces.size(); ++piece) {
    for (const auto& [of, used, own_room] : pieces[piece].readings) {
      const double right = pieces[piece].right.values()[pieces[piece].extent.offset_of(of.at)];
      if (!std::isfinite(right - used)) continue;
      const bool is_wrong = std::abs(used - right) > 3 * own_room;
      if (of_factors && right == 0 && is_wrong) return std::nullopt;
      if (of_factors && std::abs(right) < 4 * own_room) continue;
      Cell& cell = cells.try_emplace({piece, division.cell_of(of.at)}, Cell{.first = of.at}).first->second;
      const double amount = of_factors ? used / right : used - right;
      const double room =
          1.5 * own_room * (of_factors ? std::max(1.0, std::abs(amount)) / std::abs(right) : 1);
      cell.least = std::max(cell.least, amount - room);
      cell.most = std::min(cell.most, amount + room);
      cell.wrong += is_wrong ? 1 : 0;
      if (cell.least > cell.most) return std::nullopt;
    }
  }
  // The first reading of a cell fits any amount.
  Index wrong = 0, wrong_cells = 0;
  for (const auto& [place, cell] : cells) {
    wrong += cell.wrong;
    wrong_cells += cell.wrong > 0 ? 1 : 0;
  }
  return wrong >= std::max(8 * kSeveralRows, 3 * wrong_cells) ? std::optional(cells) : std::nullopt;
}

// One reading for each cell: its factor or its term, or with a `step` the change in that from the cell
// before.
std::vector<Quantity> amounts_of(std::span<const Quantity> pieces, const Cells& cells, bool of_factors,
                                 const Shape& step = {}) {
  std::vector<Quantity> amounts(pieces.begin(), pieces.end());
  for (Quantity& each : amounts) {
    std::ranges::fill(each.right.values(), of_factors ? 1 : 0);
    each.readings.clear();
    each.bounds = {};
    each.room_follows_value = false;
  }
  for (const auto& [place, cell] : cells) {
    double amount = cell.amount(), room = cell.room();
    if (step != Shape{}) {
      Shape earlier = place.second;
      std::ranges::transform(earlier, step, earlier.begin(),
                             [](Index n, Index size) { return size > 0 ? n - 1 : n; });
      const auto before = cells.find({place.first, earlier});
      if (before == cells.end()) continue;
      const double first = before->second.amount(), more = before->second.room();
      room = of_factors ? (room + std::abs(amount / first) * more) / std::abs(first) : room + more;
      amount = of_factors ? amount / first : amount - first;
    }
    if (room < (of_factors ? std::abs(amount) / 4 : 1))
      amounts[place.first].readings.push_back({{cell.first}, amount, room});
  }
  return amounts;
}

// How a mistake builds up from one tile to the next.
Statement rule_between_tiles(std::span<const Quantity> pieces, const Cells& cells, const Division& division,
                             bool of_factors) {
  if (std::ranges::max(division.steps) <= 1) return {};
  const Statement rule = plain_rule(of_factors ? "factor-step" : "term-step",
                                    amounts_of(pieces, cells, of_factors, division.steps));
  return rule.is("differs"_id) ? rule : Statement();
}

// The order in which the indices of each tile are taken, if all tiles have the same.
Statement order_in_tiles(std::span<const Quantity> pieces, size_t axis) {
  for (Index tile = 4; tile <= 32; tile *= 2) {
    std::map<Index, Index> order;
    Index agreeing = 0, others = 0;
    for (const Quantity& piece : pieces) {
      for (const Reading& reading : piece.readings) {
        const Index own = reading.of.at[axis];
        // A last tile that is not full often takes another path.
        if (reading.used < 0 || own >= piece.extent.shape[axis] / tile * tile) continue;
        const Index taken = place_in(piece.extent.shape, std::lround(reading.used))[axis] - own / tile * tile;
        ++(order.try_emplace(own % tile, taken).first->second == taken ? agreeing : others);
      }
    }
    const bool is_moved =
        std::ranges::any_of(order, [](const auto& step) { return step.first != step.second; });
    if (others > 0 || std::ssize(order) < tile || agreeing < 4 * tile || !is_moved) continue;
    Statements taken;
    for (const auto& [own, other] : order) taken.emplace_back("value"_id, other);
    return {"order-in-tiles"_id, tile, pieces.front().extent.axes[axis], taken};
  }
  return {};
}

}  // namespace

Statement pattern_of_error(std::string_view name, std::span<const Quantity> pieces) {
  for (const Division& division :
       pieces.empty() ? std::vector<Division>() : divisions(pieces.front().extent)) {
    const std::optional<Cells> factors = fit_cells(pieces, division, true),
                               terms = fit_cells(pieces, division, false);
    if (!factors && !terms) continue;
    // Where the right values of a cell are alike, a factor is no more than a term.
    if (factors && terms) return {};
    const Cells& cells = factors ? *factors : *terms;
    const Statement formula = difference_rule("", amounts_of(pieces, cells, factors.has_value()));
    if (const Statement* const how =
            formula.is("differs"_id) ? &std::get<Statements>(formula.parameters.back()).front() : nullptr;
        how != nullptr && how->is("given-by"_id)) {
      Statement amount = *how;
      amount.id = (factors ? "multiplied-by"_id : "too-large-by"_id).name;
      return {"differs"_id, name, amount};
    }
    const auto& [place, cell] =
        *std::ranges::find_if(cells, [](const auto& entry) { return entry.second.wrong > 0; });
    const Statement found{"differs"_id, name,
                          Statement(factors ? "factor-by-cell"_id : "term-by-cell"_id, division.each,
                                    cell.amount(), pieces[place.first].extent.named(cell.first))};
    const Statement step = rule_between_tiles(pieces, cells, division, factors.has_value());
    return step ? Statement("together"_id, Statements{found, step}) : found;
  }
  return {};
}

Statement pattern_of_offsets(std::span<const Quantity> pieces) {
  Shape tiles{};  // that hold both an index and the one that is taken for it
  Index moves = 0;
  bool stays_on_page = pieces.front().extent.c.is_paged();
  for (const Quantity& piece : pieces) {
    for (const Reading& reading : piece.readings) {
      const Shape &own = reading.of.at,
                  taken = reading.used < 0 ? own : place_in(piece.extent.shape, std::lround(reading.used));
      moves += taken != own ? 1 : 0;
      for (size_t axis = 0; axis < own.size(); ++axis) {
        tiles[axis] |= own[axis] ^ taken[axis];
        if (piece.extent.dims[axis] == Dim::kKeys)
          stays_on_page =
              stays_on_page && own[axis] / piece.extent.c.page_size == taken[axis] / piece.extent.c.page_size;
      }
    }
  }
  Statements moved;
  for (size_t axis = 0; axis < tiles.size() && moves >= 4 * kSeveralRows; ++axis) {
    if (tiles[axis] == 0) continue;
    if (const Statement order =
            std::ranges::count(tiles, 0) == 3 ? order_in_tiles(pieces, axis) : Statement())
      return order;
    const Extents& extent = pieces.front().extent;
    const auto tile = static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(tiles[axis] + 1)));
    const bool shows_tile = std::ranges::any_of(
        pieces, [&](const Quantity& piece) { return piece.extent.shape[axis] >= 2 * tile; });
    moved.push_back(stays_on_page && extent.dims[axis] == Dim::kKeys ? "key-on-page"_id
                    : shows_tile ? Statement("index-in-tile"_id, extent.axes[axis], tile)
                                 : Statement("the-index"_id, extent.axes[axis]));
  }
  return moved.empty() ? Statement() : Statement("only-these-indices"_id, moved);
}

}  // namespace attncheck
