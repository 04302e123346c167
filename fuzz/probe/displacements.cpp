// Where no formula gives the element that a kernel took, its address may still follow from wrong strides, or
// be shifted by one amount for a whole part of the tensor.
#include <map>

#include "fuzz/case/operation.hpp"
#include "fuzz/probe/quantities.hpp"

namespace attncheck {
namespace {

struct Displacement {
  Access own;
  Shape taken;
};

std::vector<Displacement> legible_moves(const Quantity& offsets) {
  std::vector<Displacement> moves;
  for (const Reading& reading : offsets.readings) {
    if (reading.used >= 0)
      moves.push_back({reading.of, place_in(offsets.extent.shape, std::lround(reading.used))});
  }
  return moves;
}

bool has_many_wrong(std::span<const Displacement> moves) {
  return std::ranges::count_if(moves, [](const Displacement& move) { return move.own.at != move.taken; }) >=
         3 * kSeveralRows;
}

// How the tensor lies in memory, if it has no gaps. Of a pool, that is one page.
class Addresses {
 public:
  explicit Addresses(const Extents& extent) : extent_(extent) {
    const Case& c = extent.c;
    const bool of_keys = extent.dims[2] == Dim::kKeys,
               follows_layout = is_of_tokens(extent.dims[2]) && extent.dims[3] != Dim::kKeys;
    storage_ = !follows_layout ? Storage::kDense : of_keys ? c.kv_storage : c.q_storage;
    const Index heads = extent.shape[1], channels = extent.shape[3],
                tokens = storage_ == Storage::kPaged ? c.page_size : extent.shape[2];
    const bool by_token =
        storage_ == Storage::kPacked || (follows_layout && operation_of(c.op).layout(c) == Layout::kBshd);
    strides = {heads * tokens * channels, by_token ? channels : tokens * channels,
               by_token ? heads * channels : channels, 1};
  }

  Shape indices(Shape at) const {
    if (storage_ == Storage::kPaged) at[2] %= extent_.c.page_size;
    if (storage_ == Storage::kPacked)
      at[2] += static_cast<Index>(
          sum_before(extent_.dims[2] == Dim::kKeys ? extent_.kv_lens : extent_.q_lens, at[0]));
    if (storage_ != Storage::kDense) at[0] = 0;
    return at;
  }

  Index of(const Shape& at) const {
    return std::inner_product(strides.begin(), strides.end(), indices(at).begin(), Index{0});
  }

  bool leaves_page(const Displacement& move) const {
    const Index size = extent_.c.page_size;
    return storage_ == Storage::kPaged &&
           (move.own.at[0] != move.taken[0] || move.own.at[2] / size != move.taken[2] / size);
  }

  const char* axis(size_t n) const {
    return n == 2 && storage_ == Storage::kPaged ? "slot" : extent_.axes[n];
  }

  Shape strides{};

 private:
  const Extents& extent_;
  Storage storage_;
};

// The strides that differ, if some account for every element.
Statements wrong_strides(const Extents& extent, std::span<const Displacement> moves) {
  constexpr int kSweeps = 200;
  const Addresses addresses(extent);
  std::vector<Shape> indices;
  std::vector<double> rest;
  for (const Displacement& move : moves) {
    if (addresses.leaves_page(move)) return {};
    indices.push_back(addresses.indices(move.own.at));
    rest.push_back(static_cast<double>(addresses.of(move.taken) - addresses.of(move.own.at)));
  }
  std::array<double, 4> more{};
  for (size_t step = 0; step < kSweeps * more.size(); ++step) {
    const size_t axis = step % more.size();
    LeastSquares fit;
    for (size_t n = 0; n < rest.size(); ++n) fit.add(rest[n], static_cast<double>(indices[n][axis]), 1);
    for (size_t n = 0; n < rest.size(); ++n)
      rest[n] -= fit.multiple() * static_cast<double>(indices[n][axis]);
    more[axis] += fit.multiple();
  }
  // An offset in bytes may be rounded to an element.
  if (std::ranges::any_of(rest, [](double left) { return std::abs(left) > 0.7; })) return {};
  Statements found;
  for (size_t axis = 0; axis < more.size(); ++axis) {
    const double used = static_cast<double>(addresses.strides[axis]) + std::round(2 * more[axis]) / 2;
    if (std::abs(more[axis]) > 0.25)
      found.emplace_back("stride-is"_id, addresses.axis(axis), used, addresses.strides[axis]);
  }
  return found;
}

struct Partition {
  Statement each;
  std::function<Shape(const Extents&, const Access&)> part_of;
};

// The coarsest first.
std::vector<Partition> partitions(const Extents& largest) {
  std::vector<Partition> list{
      {{"value"_id, "sequence"}, [](const Extents&, const Access& of) { return Shape{of.at[0]}; }},
      {{"value"_id, "head"}, [](const Extents&, const Access& of) {
         return Shape{of.at[0], of.at[1]};
       }}};
  const size_t axis = largest.dims[3] == Dim::kKeys ? 3 : 2;
  const auto add = [&](Statement each,
                       const std::function<Shape(const Extents&, const Access&)>& within_head) {
    list.push_back({std::move(each), [=](const Extents& e, const Access& of) {
                      const Shape part = within_head(e, of);
                      return Shape{of.at[0], of.at[1], part[0], part[1]};
                    }});
  };
  if (largest.c.new_keys && largest.dims[axis] == Dim::kKeys)
    add("cached-and-new"_id, [=](const Extents& e, const Access& of) {
      return Shape{of.at[axis] >= e.kv_lens[of.at[0]] - e.q_lens[of.at[0]]};
    });
  if (largest.c.mesh > 1 && is_of_tokens(largest.dims[axis])) {
    add("shard-on-each-rank"_id, [=](const Extents& e, const Access& of) {
      const auto rank = [&](Index length, Index n) {
        return ShardPlan(length, e.c.mesh, 1, e.c.shard_order).locate(n).rank;
      };
      return Shape{rank(e.c.q_len, of.query), rank(e.shape[axis], of.at[axis])};
    });
  }
  for (Index tile = 256; tile >= 8; tile /= 2)
    add({"tile-of"_id, tile, largest.axes[axis]},
        [=](const Extents&, const Access& of) { return Shape{of.at[axis] / tile}; });
  if (largest.c.is_paged() && largest.dims[axis] == Dim::kKeys)
    add({"value"_id, "page"},
        [=](const Extents& e, const Access& of) { return Shape{of.at[axis] / e.c.page_size}; });
  return list;
}

// The lowest move of each part, if all its elements are shifted alike.
std::optional<std::vector<Displacement>> shifts_of(const Extents& extent, std::span<const Displacement> moves,
                                                   const Partition& partition) {
  const Addresses addresses(extent);
  const auto shift = [&](const Displacement& move) {
    return extent.c.is_paged() && extent.dims[2] == Dim::kKeys
               ? extent.offset_of(move.taken) - extent.offset_of(move.own.at)
               : addresses.of(move.taken) - addresses.of(move.own.at);
  };
  std::map<Shape, Displacement> parts;
  Index wrong = 0;
  for (const Displacement& move : moves) {
    Displacement& first = parts.try_emplace(partition.part_of(extent, move.own), move).first->second;
    if (shift(first) != shift(move)) return std::nullopt;
    if (move.own.at < first.own.at) first = move;
    wrong += move.own.at != move.taken ? 1 : 0;
  }
  std::vector<Displacement> shifted;
  for (const auto& [part, first] : parts) {
    if (first.own.at != first.taken) shifted.push_back(first);
  }
  // The first element of a part fits any amount.
  return wrong >= 3 * std::ssize(shifted) ? std::optional(shifted) : std::nullopt;
}

}  // namespace

Statement displacement_rule(std::span<const Quantity> pieces) {
  constexpr size_t kMostShown = 3;
  std::vector<std::pair<const Extents*, std::vector<Displacement>>> telling;
  for (const Quantity& piece : pieces) {
    if (std::vector<Displacement> moves = legible_moves(piece); has_many_wrong(moves))
      telling.emplace_back(&piece.extent, std::move(moves));
  }
  if (telling.empty()) return {};
  const auto& [extent, moves] = telling.front();
  if (std::ranges::none_of(telling,
                           [](const auto& each) { return wrong_strides(*each.first, each.second).empty(); }))
    return {"with-wrong-strides"_id, extent->shape[3] > 1 ? "elements" : "rows",
            wrong_strides(*extent, moves)};
  for (const Partition& partition : partitions(*extent)) {
    if (!std::ranges::all_of(telling, [&](const auto& each) {
          return shifts_of(*each.first, each.second, partition).has_value();
        }))
      continue;
    Statements examples;
    for (const Displacement& move :
         shifts_of(*extent, moves, partition).value_or(std::vector<Displacement>())) {
      if (examples.size() < kMostShown)
        examples.emplace_back("gets-that-of"_id, extent->named(move.own.at), extent->named(move.taken));
    }
    return {"shifted-by-part"_id, partition.each, Statement("example"_id, Statement("listed"_id, examples))};
  }
  return {};
}

}  // namespace attncheck
