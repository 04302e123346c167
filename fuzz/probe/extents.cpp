// The sizes of a tensor and of its call.
#include <numeric>

#include "fuzz/case/features/lengths.hpp"

#include "fuzz/probe/misindexing.hpp"

namespace attncheck {

double sum_before(const std::vector<Index>& lengths, Index b) {
  return std::accumulate(lengths.begin(), lengths.begin() + b, 0.0);
}

Index offset_in(const Shape& shape, const Shape& at) {
  return ((at[0] * shape[1] + at[1]) * shape[2] + at[2]) * shape[3] + at[3];
}

Shape place_in(const Shape& shape, Index offset) {
  Shape at{};
  for (int axis = 3; axis >= 0; offset /= shape[axis--]) at[axis] = offset % shape[axis];
  return at;
}

Extents::Extents(const Case& subject, const Dims& own_dims, const Shape& own_shape)
    : c(subject), dims(own_dims), shape(own_shape), q_lens(q_lengths(subject)), kv_lens(kv_lengths(subject)) {
  std::ranges::transform(dims, axes.begin(), axis_name);
  if (c.op != Op::kAttention) std::ranges::replace(axes, axis_name(Dim::kQueries), "token");
}

Index Extents::length(size_t axis, Index b) const {
  if (c.op != Op::kAttention || !is_of_tokens(dims[axis]) || shape[0] != c.batch) return shape[axis];
  return std::min(shape[axis], (dims[axis] == Dim::kQueries ? q_lens : kv_lens)[b]);
}

Statement Extents::named(const Shape& at) const {
  Statements parts;
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (shape[axis] > 1) parts.emplace_back("index"_id, axes[axis], at[axis]);
  }
  return parts.empty() ? Statement("index"_id, "element", 0) : Statement("all-of"_id, parts);
}

std::vector<Amount> named_amounts(const Extents& extent, size_t axis) {
  using In = const Extents&;
  std::vector<Amount> list;
  const auto add = [&](const char* name, Index (*in)(In, Index b), bool applies = true) {
    if (applies) list.push_back({{"tensor"_id, name}, in});
  };
  const Case& c = extent.c;
  const bool is_attention = c.op == Op::kAttention;
  switch (extent.dims[axis]) {
    case Dim::kHeads:
    case Dim::kKvHeads:
      add(
          "group", [](In e, Index) { return e.c.heads / e.c.kv_heads; }, c.heads > c.kv_heads);
      add(
          "kv_heads", [](In e, Index) { return e.c.kv_heads; }, c.heads > c.kv_heads);
      add(
          "heads", [](In e, Index) { return e.c.heads; }, c.heads > c.kv_heads);
      add(
          "heads-per-rank", [](In e, Index) { return ceil_div(e.c.heads, e.c.mesh); }, c.mesh > 1);
      break;
    case Dim::kQueries:
    case Dim::kKeys:
      add("q_len", [](In e, Index b) { return e.q_lens[b]; });
      add(
          "kv_len", [](In e, Index b) { return e.kv_lens[b]; }, is_attention);
      add(
          "(kv_len - q_len)", [](In e, Index b) { return e.kv_lens[b] - e.q_lens[b]; }, is_attention);
      add(
          "max(0, kv_len - q_len)",
          [](In e, Index b) { return std::max<Index>(0, e.kv_lens[b] - e.q_lens[b]); }, is_attention);
      add(
          "(the padding after its queries)", [](In e, Index b) { return e.c.q_len - e.q_lens[b]; },
          c.q_lens != QLens::kNone && c.q_storage == Storage::kDense);
      add(
          "unused-slots", [](In e, Index b) { return round_up(e.kv_lens[b], e.c.page_size) - e.kv_lens[b]; },
          c.is_paged());
      add(
          "page_size", [](In e, Index) { return e.c.page_size; }, c.is_paged());
      add(
          "max_q_len", [](In e, Index) { return std::ranges::max(e.q_lens) + e.c.max_slack; }, c.is_ragged());
      add(
          "max_kv_len", [](In e, Index) { return std::ranges::max(e.kv_lens) + e.c.max_slack; },
          c.is_ragged());
      break;
    case Dim::kChannels:
    case Dim::kValueChannels:
    case Dim::kPairs:
      add("head_dim", [](In e, Index) { return e.c.head_dim; });
      add(
          "v_head_dim", [](In e, Index) { return e.c.v_head_dim; }, c.v_head_dim != c.head_dim);
      add(
          "(head_dim - v_head_dim)", [](In e, Index) { return e.c.head_dim - e.c.v_head_dim; },
          c.v_head_dim < c.head_dim);
      add(
          "rotary_dim", [](In e, Index) { return e.c.rotary_channels(); }, c.rotary_dim.has_value());
      add(
          "next_power_of_2(v_head_dim)",
          [](In e, Index) {
            return static_cast<Index>(std::bit_ceil(static_cast<uint64_t>(e.c.v_head_dim)));
          },
          c.v_in_k);
      add("previous_power_of_2(head_dim)", [](In e, Index) {
        return static_cast<Index>(std::bit_floor(static_cast<uint64_t>(e.c.head_dim)));
      });
      add("(head_dim / 2)", [](In e, Index) { return e.c.head_dim / 2; });
      break;
    case Dim::kBatch:
      // The batch and the head often come from one index.
      add(
          "group", [](In e, Index) { return e.c.heads / e.c.kv_heads; }, c.heads > c.kv_heads);
      add(
          "heads", [](In e, Index) { return e.c.heads; }, c.heads > 1);
      break;
    case Dim::kNone: break;
  }
  return list;
}

std::vector<CallSize> call_sizes(Numbers numbers) {
  using In = const Extents&;
  using enum Unit;
  std::vector<CallSize> list{
      {"kv_len", [](In e, Index b) -> double { return e.kv_lens[b]; }, kTokens},
      {"q_len", [](In e, Index b) -> double { return e.q_lens[b]; }, kTokens},
      {"head_dim", [](In e, Index) -> double { return e.c.head_dim; }, kChannels},
      {"v_head_dim", [](In e, Index) -> double { return e.c.v_head_dim; }, kChannels},
      {"rotary_dim", [](In e, Index) -> double { return e.c.rotary_channels(); }, kChannels},
      {"heads", [](In e, Index) -> double { return e.c.heads; }, kHeads, true},
      {"group_size", [](In e, Index) -> double { return static_cast<double>(e.c.heads) / e.c.kv_heads; },
       kHeads, true},
      {"batch_size", [](In e, Index) -> double { return e.c.batch; }, kSequences},
      {"mesh", [](In e, Index) -> double { return e.c.mesh; }, kRanks, true}};
  if (numbers == Numbers::kReal) {
    list.push_back({"scale", [](In e, Index) { return e.c.scale.value_or(e.c.default_scale()); }});
    list.push_back({"softcap", [](In e, Index) { return e.c.softcap.value_or(0); }});
    return list;
  }
  list.insert(
      list.end(),
      {{"kv_heads", [](In e, Index) -> double { return e.c.kv_heads; }, kHeads},
       {"window_left", [](In e, Index) -> double { return e.c.window_left.value_or(INT32_MAX); }, kTokens},
       {"window_right", [](In e, Index) -> double { return e.c.window_right.value_or(INT32_MAX); }, kTokens},
       {"prefix", [](In e, Index) -> double { return e.c.prefix; }, kTokens},
       {"(kv_len - q_len)",
        [](In e, Index b) -> double { return e.c.op == Op::kAttention ? e.kv_lens[b] - e.q_lens[b] : 0; },
        kTokens},
       {"page_size", [](In e, Index) -> double { return e.c.page_size; }, kTokens, true},
       {"max_q_len", [](In e, Index) -> double { return e.longest(e.q_lens, e.c.q_len); }, kTokens},
       {"max_kv_len", [](In e, Index) -> double { return e.longest(e.kv_lens, e.c.kv_len); }, kTokens},
       {"spare_tokens", [](In e, Index) -> double { return e.c.spare_tokens; }, kTokens},
       {"total_q",
        [](In e, Index) {
          return e.c.q_storage == Storage::kPacked ? sum_before(e.q_lens, e.c.batch) + e.c.spare_tokens : 0;
        },
        kTokens},
       {"total_k",
        [](In e, Index) {
          return e.c.kv_storage == Storage::kPacked ? sum_before(e.kv_lens, e.c.batch) + e.c.spare_tokens : 0;
        },
        kTokens},
       {"kv_len[0]", [](In e, Index) -> double { return e.kv_lens[0]; }, kTokens},
       {"cu_seqlens_q[b]",
        [](In e, Index b) { return e.c.q_storage == Storage::kPacked ? sum_before(e.q_lens, b) : 0; },
        kTokens},
       {"cu_seqlens_k[b]",
        [](In e, Index b) { return e.c.kv_storage == Storage::kPacked ? sum_before(e.kv_lens, b) : 0; },
        kTokens},
       {"earlier_sequences_without_queries",
        [](In e, Index b) -> double { return std::count(e.q_lens.begin(), e.q_lens.begin() + b, 0); },
        kSequences},
       {"earlier_sequences_without_keys",
        [](In e, Index b) -> double { return std::count(e.kv_lens.begin(), e.kv_lens.begin() + b, 0); },
        kSequences}});
  return list;
}

Unit unit_of(Dim dim) {
  if (dim == Dim::kNone) return Unit::kAny;
  if (dim == Dim::kHeads || dim == Dim::kKvHeads) return Unit::kHeads;
  return dim == Dim::kBatch ? Unit::kSequences : is_of_tokens(dim) ? Unit::kTokens : Unit::kChannels;
}

std::vector<Amount> split_lengths() {
  std::vector<Amount> list;
  for (const Index splits : {2, 4, 8, 3, 16}) {
    for (const Index tile : {1, 16, 32, 64}) {
      list.push_back({tile == 1 ? Statement("split-length"_id, splits)
                                : Statement("split-length-in-tiles"_id, splits, tile),
                      [=](const Extents& e, Index b) {
                        return std::max<Index>(1, round_up(ceil_div(e.kv_lens[b], splits), tile));
                      }});
    }
  }
  return list;
}

}  // namespace attncheck
