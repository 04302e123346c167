#include "fuzz/probe/misindexing.hpp"

#include <numeric>

#include "fuzz/case/features/lengths.hpp"
#include "fuzz/case/operation.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

constexpr Index kNowhere = std::numeric_limits<int32_t>::min();

Amount fixed_amount(Index number) {
  return {{"value"_id, number}, [=](const Extents&, Index) { return number; }};
}

class Misindexings {
 public:
  explicit Misindexings(const Extents& largest) : largest_(largest) {
    std::vector<size_t> axes;
    for (size_t axis = 0; axis < largest.shape.size(); ++axis) {
      if (largest.shape[axis] > 1) axes.push_back(axis);
    }
    for (const size_t axis : axes) {
      if (is_of_tokens(largest.dims[axis]) && largest.c.mesh > 1) add_shard_maps(axis);
      if (axis == 2 && is_packed(largest.dims[axis])) add_starts();
      if (is_of_tokens(largest.dims[axis]) && largest.dims[0] == Dim::kBatch) add_read_as_packed(axis);
      add_maps(axis);
    }
    if (largest.dims[1] == Dim::kHeads && largest.dims[2] == Dim::kQueries &&
        largest.c.heads > largest.c.kv_heads && largest.shape[1] > 1)
      add_packed_rows();
    for (const size_t inner : axes) {
      for (const size_t outer : axes) {
        if (outer < inner) add_orders(outer, inner);
      }
      if (inner > axes.front() || inner == 1) add_sizes(inner);
    }
  }

  std::vector<Misindexing> list;

 private:
  using Map = std::function<Index(const Extents&, const Access&, Index n)>;
  using Arithmetic = Index (*)(Index n, Index amount);

  bool is_packed(Dim dim) const {
    const Case& c = largest_.c;
    return largest_.dims[3] != Dim::kKeys && is_of_tokens(dim) &&
           (dim == Dim::kQueries ? c.q_storage : c.kv_storage) == Storage::kPacked;
  }

  // Past its axis's end an index spills into the next row, unless the kernel clamps, wraps or guards it.
  void add_map(size_t axis, Statement words, const Map& map, bool may_leave = false) {
    using Limit = Index (*)(Index source, Index own, Index length);
    const std::array<Limit, 5> limits{
        [](Index source, Index, Index) { return source; },
        [](Index source, Index, Index length) { return std::clamp<Index>(source, 0, length - 1); },
        [](Index source, Index, Index length) { return (source % length + length) % length; },
        [](Index source, Index own, Index length) { return source >= 0 && source < length ? source : own; },
        [](Index source, Index, Index length) { return source >= 0 && source < length ? source : kNowhere; }};
    const Statement how{"index-is"_id, largest_.axes[axis], std::move(words)};
    for (const Limit limit : std::span(limits).first(may_leave ? limits.size() : 1)) {
      list.push_back({how, [=](const Extents& extent, const Access& access) {
                        Shape at = access.at;
                        const Index length = extent.length(axis, extent.sequence_of(at));
                        if (at[axis] < length)
                          at[axis] = limit(map(extent, access, at[axis]), at[axis], length);
                        return at[axis] == kNowhere ? kNowhere : extent.offset_of(at);
                      }});
      list.back().is_guarded = limit == limits[3] || limit == limits[4];
    }
  }

  void add_maps(size_t axis) {
    const auto last = [=](const Extents& extent, const Access& access) {
      return extent.length(axis, extent.sequence_of(access.at)) - 1;
    };
    add_map(axis, {"value"_id, 0}, [](const Extents&, const Access&, Index) { return 0; });
    list.back().is_constant = true;
    add_map(axis, "the-last"_id, [=](const Extents& e, const Access& a, Index) { return last(e, a); });
    list.back().is_constant = true;
    add_map(axis, "from-the-end"_id,
            [=](const Extents& e, const Access& a, Index n) { return last(e, a) - n; });

    if (largest_.dims[axis] == Dim::kHeads && largest_.c.heads > largest_.c.kv_heads) {
      add_map(axis, "last-of-group"_id, [](const Extents& e, const Access&, Index n) {
        return round_up(n + 1, e.c.heads / e.c.kv_heads) - 1;
      });
      add_map(axis, "group-major"_id, [](const Extents& e, const Access&, Index n) {
        return n % e.c.kv_heads * (e.c.heads / e.c.kv_heads) + n / e.c.kv_heads;
      });
      add_map(axis, "from-group-major"_id, [](const Extents& e, const Access&, Index n) {
        const Index group = e.c.heads / e.c.kv_heads;
        return n % group * e.c.kv_heads + n / group;
      });
    }
    if (axis == 1 && is_ulysses(largest_.c)) {
      for (const bool by_rank : {true, false}) {
        add_map(axis, "heads-by-rank-transposed"_id, [=](const Extents& e, const Access&, Index n) {
          const Index share = ceil_div(e.shape[1], e.c.mesh), inner = by_rank ? e.c.mesh : share;
          return n % inner * (by_rank ? share : e.c.mesh) + n / inner;
        });
      }
    }
    if (axis == 3 && !is_of_tokens(largest_.dims[axis])) add_interleavings();
    if (axis == 0 && largest_.c.q_storage == Storage::kPacked)
      add_map(
          axis, {"entry-of"_id, "cu_seqlens_q", "n"},
          [](const Extents& e, const Access&, Index n) {
            return static_cast<Index>(sum_before(e.q_lens, n));
          },
          true);
    for (Index word = 2; word <= 16 && axis == 3; word *= 2) {
      list.push_back({{"rows-start-at-words"_id, word}, [=](const Extents& extent, const Access& access) {
                        return (extent.offset_of(access.at) - access.at[3]) / word * word + access.at[3];
                      }});
    }
    std::vector<Amount> amounts;
    for (Index tile = 1; tile < largest_.shape[axis] && tile <= 1 << 16; tile *= 2)
      amounts.push_back(fixed_amount(tile));
    std::ranges::move(named_amounts(largest_, axis), std::back_inserter(amounts));
    const auto add = [&](StatementId id, Arithmetic arithmetic, bool takes_one, bool may_leave) {
      for (const Amount& amount : std::span(amounts).subspan(takes_one ? 0 : 1)) {
        const auto map = [=, in = amount.in](const Extents& extent, const Access& access, Index n) {
          const Index number = in(extent, extent.sequence_of(access.at));
          return number > 0 || may_leave ? arithmetic(n, number) : n;
        };
        add_map(axis, {id, amount.name}, map, may_leave);
      }
    };
    add(
        "n-modulo"_id, [](Index n, Index x) { return n % x; }, false, false);
    add(
        "n-rounded-down"_id, [](Index n, Index x) { return n / x * x; }, false, false);
    add(
        "n-over"_id, [](Index n, Index x) { return n / x; }, false, false);
    add(
        "n-minus"_id, [](Index n, Index x) { return n - x; }, true, true);
    add(
        "n-plus"_id, [](Index n, Index x) { return n + x; }, true, true);
    add(
        "n-below"_id, [](Index n, Index x) { return std::min(n, x - 1); }, false, false);
    add(
        "n-xor"_id, [](Index n, Index x) { return n ^ x; }, true, true);
    if (is_of_tokens(largest_.dims[axis])) amounts.resize(std::min<size_t>(2, amounts.size()));
    add(
        "n-times"_id, [](Index n, Index x) { return n * x; }, false, true);
    for (Index tile = 16; tile < largest_.shape[axis] && tile <= 128; tile *= 2) {
      add_map(
          axis, {"tiles-reversed"_id, tile},
          [=](const Extents& e, const Access& a, Index n) {
            return (last(e, a) / tile - n / tile) * tile + n % tile;
          },
          true);
    }
    if (is_of_tokens(largest_.dims[axis])) add_narrow_types(axis);
    if (largest_.dims[axis] != Dim::kKeys) return;
    amounts = split_lengths();
    add(
        "n-modulo"_id, [](Index n, Index x) { return n % x; }, true, false);
  }

  // A kernel packs the heads of a group into rows, and unpacks those wrongly.
  void add_packed_rows() {
    using Unpacking =
        std::function<std::pair<Index, Index>(Index member, Index i, Index group, Index queries)>;
    const auto add = [&](Statement how, const Unpacking& unpack) {
      list.push_back({std::move(how), [=](const Extents& e, const Access& access) {
                        const auto [b, h, i, c] = access.at;
                        const Index group = e.c.heads / e.c.kv_heads,
                                    queries = e.length(2, e.sequence_of(access.at));
                        if (i >= queries || e.shape[1] < group) return e.offset_of(access.at);
                        const auto [member, query] = unpack(h % group, i, group, queries);
                        return e.offset_of({b, h - h % group + member, query, c});
                      }});
    };
    add("packed-orders-mixed"_id, [](Index member, Index i, Index group, Index queries) {
      return std::pair((i * group + member) / queries, (i * group + member) % queries);
    });
    add("packed-orders-mixed"_id, [](Index member, Index i, Index group, Index queries) {
      return std::pair((member * queries + i) % group, (member * queries + i) / group);
    });
    for (Index tile = 16; tile <= 128; tile *= 2)
      add({"head-from-row-in-tile"_id, tile}, [=](Index member, Index i, Index group, Index) {
        return std::pair((i * group + member) % tile % group, i);
      });
  }

  void add_interleavings() {
    static constexpr auto kHalf = [](const Extents& e) {
      return std::min(e.shape[3], e.c.rotary_dim.value_or(e.shape[3])) / 2;
    };
    add_map(3, "from-interleaved"_id, [](const Extents& e, const Access&, Index n) {
      return n < 2 * kHalf(e) ? n % kHalf(e) * 2 + n / kHalf(e) : n;
    });
    add_map(3, "from-halves"_id, [](const Extents& e, const Access&, Index n) {
      return n < 2 * kHalf(e) ? n % 2 * kHalf(e) + n / 2 : n;
    });
  }

  void add_narrow_types(size_t axis) {
    for (const auto& [type, name] : {std::pair{DType::kBf16, "BF16"}, {DType::kFp16, "FP16"}}) {
      add_map(axis, {"n-rounded-to"_id, name}, [to = type](const Extents&, const Access&, Index n) {
        return std::lround(round_to(to, static_cast<float>(std::min<Index>(n, 1 << 15))));
      });
    }
    add_map(axis, "n-as-int8"_id,
            [](const Extents&, const Access&, Index n) { return Index{static_cast<int8_t>(n)}; });
  }

  void add_shard_maps(size_t axis) {
    const auto plan_of = [](const Extents& extent, Index length) {
      return ShardPlan(length, extent.c.mesh, 1, extent.c.shard_order);
    };
    const auto place = [=](const Extents& extent, Index n) {
      return plan_of(extent, extent.shape[axis]).locate(n);
    };
    add_map(axis, "local-position"_id,
            [=](const Extents& e, const Access&, Index n) { return place(e, n).slot; });
    add_map(axis, "place-among-shards"_id, [=](const Extents& e, const Access&, Index n) {
      const sharding::Place own = place(e, n);
      Index before = own.slot;
      for (Index rank = 0; rank < own.rank; ++rank) before += plan_of(e, e.shape[axis]).valid_length(rank);
      return before;
    });
    for (const bool in_chunks : {false, true}) {
      add_map(
          axis, "padded-place-among-shards"_id,
          [=](const Extents& e, const Access&, Index n) {
            const Index length =
                in_chunks ? plan_of(e, e.shape[axis]).local_length() : ceil_div(e.shape[axis], e.c.mesh);
            return place(e, n).rank * length + place(e, n).slot;
          },
          true);
    }
    const bool of_queries = largest_.dims[axis] == Dim::kQueries;
    add_map(
        axis, {"start-from-other-shard"_id, of_queries ? "keys" : "queries"},
        [=](const Extents& e, const Access&, Index n) {
          return place(e, n).rank * plan_of(e, of_queries ? e.c.kv_len : e.c.q_len).local_length() +
                 place(e, n).slot;
        },
        true);
    if (largest_.c.shard_order == ShardOrder::kZigzag) {
      add_map(axis, "second-chunk-unmirrored"_id, [=](const Extents& e, const Access&, Index n) {
        const Index chunk = plan_of(e, e.shape[axis]).local_length() / 2;
        return n / chunk < e.c.mesh ? n : (3 * e.c.mesh - 1 - n / chunk) * chunk + n % chunk;
      });
    }
    if (axis == 2) {
      list.push_back(
          {"ranks-not-transposed"_id, [=](const Extents& e, const Access& access) {
             const ShardPlan plan(e.shape[2], e.c.mesh, e.dims[2] == Dim::kKeys ? e.c.block_kv : e.c.block_q,
                                  e.c.shard_order);
             const sharding::Place own = plan.locate(access.at[2]);
             const Index heads = e.shape[0] * e.shape[1],
                         shard = (access.at[0] * e.shape[1] + access.at[1]) * e.c.mesh + own.rank;
             const Index token = plan.positions(shard / heads)[own.slot];
             return token < 0 ? kNowhere : (shard % heads * e.shape[2] + token) * e.shape[3] + access.at[3];
           }});
    }
    using Rank = Index (*)(Index rank, Index of_query, Index mesh);
    const auto on_rank = [&](StatementId which, Rank rank) {
      add_map(axis, {"same-slot-on"_id, which}, [=](const Extents& e, const Access& access, Index n) {
        const sharding::Place own = place(e, n);
        const Index query = axis == 3 ? access.at[2] : access.query;
        const Index from = rank(own.rank, plan_of(e, e.c.q_len).locate(query).rank, e.c.mesh);
        const Index token = plan_of(e, e.shape[axis]).positions(from % e.c.mesh)[own.slot];
        return token < 0 ? kNowhere : token;
      });
    };
    on_rank("first-rank"_id, [](Index, Index, Index) { return Index{0}; });
    on_rank("next-rank"_id, [](Index rank, Index, Index) { return rank + 1; });
    on_rank("previous-rank"_id, [](Index rank, Index, Index mesh) { return rank + mesh - 1; });
    on_rank("mirrored-rank"_id, [](Index rank, Index, Index mesh) { return mesh - 1 - rank; });
    if (largest_.dims[axis] != Dim::kKeys) return;
    const size_t first = list.size();
    on_rank("query-rank"_id, [](Index, Index of_query, Index) { return of_query; });
    on_rank("opposite-rank"_id,
            [](Index rank, Index of_query, Index mesh) { return 2 * of_query + mesh - rank; });
    on_rank("rank-of-step-before"_id,
            [](Index rank, Index of_query, Index) { return rank == of_query ? rank : rank + 1; });
    for (size_t n = first; n < list.size(); ++n) list[n].follows_query = axis != 3;
  }

  // A tensor that keeps its batch axis, in a call whose sequences have their own lengths.
  void add_read_as_packed(size_t axis) {
    if (!largest_.c.is_ragged() && largest_.c.kv_lens == KvLens::kNone) return;
    list.push_back({"read-as-packed"_id, [=](const Extents& e, const Access& access) {
                      Shape at = access.at;
                      if (e.shape[0] != e.c.batch || at[axis] >= e.length(axis, at[0]))
                        return e.offset_of(at);
                      const Index token = static_cast<Index>(sum_before(
                                              e.dims[axis] == Dim::kQueries ? e.q_lens : e.kv_lens, at[0])) +
                                          at[axis];
                      at[0] = token / e.shape[axis];
                      at[axis] = token % e.shape[axis];
                      return e.offset_of(at);
                    }});
  }

  void add_starts() {
    using Lengths = std::span<const Index>;
    using Start = std::function<Index(Lengths own, Lengths other, Index b)>;
    static constexpr auto kSum = [](Lengths lengths, Index count) {
      return std::accumulate(lengths.begin(), lengths.begin() + std::max<Index>(0, count), Index{0});
    };
    const bool of_queries = largest_.dims[2] == Dim::kQueries;
    const char *const own_name = of_queries ? "cu_seqlens_q" : "cu_seqlens_k", *const other_name =
                                                                                   of_queries
                                                                                       ? "cu_seqlens_k"
                                                                                       : "cu_seqlens_q";
    const auto add = [&](Statement words, const Start& start) {
      list.push_back(
          {{"starts-at"_id, std::move(words), own_name}, [=](const Extents& e, const Access& access) {
             const Lengths own = of_queries ? e.q_lens : e.kv_lens;
             Shape at = access.at;
             if (e.shape[0] != std::ssize(own) || at[2] >= own[at[0]]) return e.offset_of(at);
             at[2] += start(own, of_queries ? e.kv_lens : e.q_lens, at[0]);
             for (at[0] = 0; at[0] < e.shape[0] && at[2] >= own[at[0]];) at[2] -= own[at[0]++];
             return at[0] < e.shape[0] ? e.offset_of(at) : kNowhere;
           }});
    };
    add({"value"_id, 0}, [](Lengths, Lengths, Index) { return Index{0}; });
    add({"value"_id, "b"}, [](Lengths, Lengths, Index b) { return b; });
    add({"entry-of"_id, other_name, "b"}, [](Lengths, Lengths other, Index b) { return kSum(other, b); });
    add({"entry-of"_id, own_name, "b + 1"}, [](Lengths own, Lengths, Index b) { return kSum(own, b + 1); });
    add({"entry-of"_id, own_name, "b - 1"}, [](Lengths own, Lengths, Index b) { return kSum(own, b - 1); });
    add("b-times-longest"_id, [](Lengths own, Lengths, Index b) { return b * std::ranges::max(own); });
    add("b-times-longest"_id, [slack = largest_.c.max_slack](Lengths own, Lengths, Index b) {
      return b * (std::ranges::max(own) + slack);
    });
    add("b-times-own"_id, [](Lengths own, Lengths, Index b) { return b * own[b]; });
    add("b-times-first"_id, [](Lengths own, Lengths, Index b) { return b * own[0]; });
  }

  // The tensor is read in the other order, or it lies in the other order and is read in this one.
  void add_orders(size_t outer, size_t inner) {
    const Statement how{"axes-swapped"_id, largest_.axes[outer], largest_.axes[inner]};
    const auto swapped = [=](Shape indices) {
      std::swap(indices[outer], indices[inner]);
      return indices;
    };
    list.push_back({how, [=](const Extents& extent, const Access& access) {
                      return offset_in(swapped(extent.shape), swapped(access.at));
                    }});
    list.push_back({how, [=](const Extents& extent, const Access& access) {
                      return extent.offset_of(
                          swapped(place_in(swapped(extent.shape), extent.offset_of(access.at))));
                    }});
    list.push_back({how, [=](const Extents& extent, const Access& access) {
                      return extent.offset_of(swapped(access.at));
                    }});
    for (Index tile = 8; tile <= 64 && outer == 2; tile *= 2) {
      list.push_back({{"tiles-transposed"_id, tile}, [=](const Extents& extent, const Access& access) {
                        auto [b, h, i, n] = access.at;
                        const Index step = n % tile - i % tile;
                        return i + step < extent.shape[2] && n - step < extent.shape[3]
                                   ? extent.offset_of({b, h, i + step, n - step})
                                   : kNowhere;
                      }});
    }
  }

  // The strides of the outer axes come from another size of this one.
  void add_sizes(size_t axis) {
    std::vector<Amount> sizes = named_amounts(largest_, axis);
    sizes.push_back({"padded-to-power"_id, [=](const Extents& extent, Index) {
                       return static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(extent.shape[axis])));
                     }});
    for (Index tile = 2; tile <= 128; tile *= 2) {
      sizes.push_back({{"padded-to"_id, tile},
                       [=](const Extents& extent, Index) { return round_up(extent.shape[axis], tile); }});
    }
    for (const Amount& size : sizes) {
      list.push_back({{"stride-from"_id, largest_.axes[axis], size.name},
                      [=, in = size.in](const Extents& extent, const Access& access) {
                        Shape shape = extent.shape;
                        shape[axis] = in(extent, extent.sequence_of(access.at));
                        return offset_in(shape, access.at);
                      }});
    }
    for (const Amount& size : axis == 3 && operation_of(largest_.c.op).layout(largest_.c) == Layout::kBshd
                                  ? sizes
                                  : std::vector<Amount>()) {
      for (const bool of_heads_alone : {true, false}) {
        list.push_back({of_heads_alone ? Statement("one-stride-from"_id, largest_.axes[1], size.name)
                                       : Statement("stride-from"_id, largest_.axes[3], size.name),
                        [=, in = size.in](const Extents& e, const Access& access) {
                          const auto [b, h, n, c] = access.at;
                          const Shape own{e.shape[0], e.shape[2], e.shape[1], e.shape[3]};
                          const Index token = b * own[1] + n, rows = of_heads_alone ? h : token * own[2] + h;
                          const Index offset = offset_in(own, {b, n, h, c}) + rows * (in(e, b) - own[3]);
                          const Shape at = place_in(own, offset);
                          return offset < 0 || offset >= element_count(own)
                                     ? kNowhere
                                     : e.offset_of({at[0], at[2], at[1], at[3]});
                        }});
      }
    }
    for (const Amount& size : axis == 1 && operation_of(largest_.c.op).layout(largest_.c) == Layout::kBshd
                                  ? named_amounts(largest_, axis)
                                  : std::vector<Amount>()) {
      for (const bool of_batch_too : {false, true}) {
        list.push_back(
            {{"token-stride-from"_id, size.name}, [=, in = size.in](const Extents& e, const Access& access) {
               const auto [b, h, n, c] = access.at;
               const Shape own{e.shape[0], e.shape[2], e.shape[1], e.shape[3]};
               const Index offset = offset_in(own, {b, n, h, c}) +
                                    (n + (of_batch_too ? b * own[1] : 0)) * (in(e, b) - own[2]) * own[3];
               const Shape at = place_in(own, offset);
               return offset < 0 || offset >= element_count(own) ? kNowhere
                                                                 : e.offset_of({at[0], at[2], at[1], at[3]});
             }});
      }
    }
    // One pass leaves a number for each row to the next, which may not know of its padding.
    for (const Amount& size : axis == 2 && largest_.dims[3] == Dim::kNone ? sizes : std::vector<Amount>()) {
      list.push_back({{"written-with-stride"_id, largest_.axes[axis], size.name},
                      [=, in = size.in](const Extents& extent, const Access& access) {
                        Shape shape = extent.shape;
                        shape[axis] = std::max<Index>(1, in(extent, extent.sequence_of(access.at)));
                        const Shape at = place_in(shape, extent.offset_of(access.at));
                        return at[axis] < extent.shape[axis] ? extent.offset_of(at) : kNowhere;
                      }});
    }
    for (const Amount& size : axis > 1 ? sizes : std::vector<Amount>()) {
      list.push_back({{"one-stride-from"_id, largest_.axes[axis - 1], size.name},
                      [=, in = size.in](const Extents& extent, const Access& access) {
                        Shape step{};
                        step[axis] = in(extent, extent.sequence_of(access.at)) - extent.shape[axis];
                        return extent.offset_of(access.at) + access.at[axis - 1] * extent.offset_of(step);
                      }});
    }
  }

  const Extents& largest_;
};

}  // namespace

std::vector<Misindexing> misindexings(const Extents& largest) { return Misindexings(largest).list; }

bool mostly_outside(std::span<const Index> sources) {
  Index outside = 0, moved = 0;
  for (Index n = 0; n < std::ssize(sources); ++n) {
    outside += sources[n] < 0 ? 1 : 0;
    moved += sources[n] != n ? 1 : 0;
  }
  return outside >= 64 && 8 * outside > 7 * moved;
}

std::vector<Index> sources_under(const Misindexing& misindexing, const Extents& extent) {
  const Index count = element_count(extent.shape);
  std::vector<Index> sources;
  sources.reserve(static_cast<size_t>(count));
  bool differs = false;
  for_each_row(extent.shape, [&](Index b, Index h, Index i) {
    for (Index c = 0; c < extent.shape[3]; ++c) {
      const Index source = misindexing.offset(extent, {{b, h, i, c}});
      differs = differs || source != std::ssize(sources);
      sources.push_back(source >= 0 && source < count ? source : -1);
    }
  });
  return differs ? sources : std::vector<Index>();
}

}  // namespace attncheck
