// That an input, or the tokens' positions, are indexed wrongly.
#include <cstring>
#include <map>

#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"
#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/misindexing.hpp"
#include "fuzz/probe/regions.hpp"
#include "fuzz/runner/appending.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// Returns where each element comes from; nothing if all are their own.
std::vector<Index> misindex_operand(const Operand& operand, const Misindexing& misindexing, const Case& c,
                                    AttentionProblem& p) {
  const OperandValues old = operand.get(&p);
  std::vector<Index> sources =
      old.empty() ? std::vector<Index>() : sources_under(misindexing, {c, operand.dims, old.shape});
  if (sources.empty()) return sources;
  const auto element =
      static_cast<size_t>(element_bytes(format_of(old.type).is_real() ? DType::kFp32 : old.type));
  std::vector<std::byte> bytes(sources.size() * element);
  for (size_t n = 0; n < sources.size(); ++n) {
    if (sources[n] >= 0)
      std::memcpy(&bytes[n * element], static_cast<const std::byte*>(old.data) + sources[n] * element,
                  element);
  }
  with_same_codes(p, [&] { operand.set(&p, {old.shape, old.type, bytes.data()}); });
  return sources;
}

// A hypothesis that changes nothing holds where the kernel is right.
Outcome as_it_is(const AttentionEvidence& piece) {
  return first_wrong_output(piece) < kOutputs.size() ? Outcome::kFail : Outcome::kInconclusive;
}

Outcome results_are_of(const AttentionEvidence& piece, AttentionProblem other, size_t output, Steps steps) {
  return is_gradient(output) ? gradients_are_of(piece, other, steps) : forward_fits(piece, std::move(other));
}

Statement in_pass_of(size_t output, const Statement& mistake) {
  return is_gradient(output) ? Statement("in-backward"_id, mistake) : mistake;
}

void add_inputs(const Case& largest, size_t output, bool of_mask, AttentionHypotheses& list) {
  for (const InputGroup& group : input_groups(largest)) {
    const Operand& first = *group.operands.front();
    if ((first.pass == Pass::kBackward && !is_gradient(output)) || (of_mask && first.follows_layout))
      continue;
    std::vector uses{Steps::kAll};
    if (is_gradient(output) && (group.name == "q" || group.name == "k" || group.name == "do"))
      uses.push_back(Steps::kLastProducts);
    if (group.name == "do") uses.push_back(Steps::kAllButDelta);
    const Shape shape =
        group.name == "key_indices" ? pair_shape(largest, Axes::kBatch) : first.shape_in(largest);
    for (const Misindexing& misindexing : misindexings({largest, first.dims, shape})) {
      // Out has the channels of V.
      const bool may_be_out =
          group.name == "v" && !is_gradient(output) && misindexing.how.is("index-is"_id) &&
          misindexing.how.parameters.front() == Statement::Value(axis_name(Dim::kValueChannels));
      // q.k cannot tell whose channels are moved.
      const bool is_pairing =
          (group.name == "q" || group.name == "k") && !is_gradient(output) &&
          misindexing.how.is("index-is"_id) &&
          misindexing.how.parameters.front() == Statement::Value(axis_name(Dim::kChannels));
      const Statement what = is_pairing ? Statement("channels-paired-wrongly"_id, group.name, misindexing.how)
                                        : Statement{"differs"_id, may_be_out ? "v-or-out" : group.name,
                                                    Statement("indexed-wrongly"_id, misindexing.how)};
      if (misindexing.follows_query) {
        if (is_gradient(output) && first.dims[2] == Dim::kKeys)
          list.push_back({in_pass_of(output, what), [=](const AttentionEvidence& piece) {
                            return gradients_take_keys(piece, misindexing, group.name != "v",
                                                       group.name != "k");
                          }});
        continue;
      }
      for (const Steps steps : uses) {
        const auto test = [=](const AttentionEvidence& piece) {
          AttentionProblem other = piece.problem;
          bool is_changed = false;
          for (const Operand* operand : group.operands) {
            const std::vector<Index> sources = misindex_operand(*operand, misindexing, piece.subject, other);
            if (mostly_outside(sources)) return Outcome::kFail;
            is_changed = is_changed || !sources.empty();
          }
          return is_changed ? results_are_of(piece, std::move(other), output, steps) : as_it_is(piece);
        };
        list.push_back({in_pass_of(output, steps == Steps::kAll ? what
                                                                : Statement(steps == Steps::kLastProducts
                                                                                ? "in-last-products"_id
                                                                                : "beside-delta"_id,
                                                                            what)),
                        test});
      }
    }
  }
}

using Reduction = float (*)(std::span<const float>);
constexpr std::array<std::pair<const char*, Reduction>, 3> kReductions{
    {{"largest", [](std::span<const float> all) { return std::ranges::max(all); }},
     {"smallest", [](std::span<const float> all) { return std::ranges::min(all); }},
     {"mean", [](std::span<const float> all) {
        return std::reduce(all.begin(), all.end()) / static_cast<float>(all.size());
      }}}};

// One value stands for all those along that axis.
void reduce_along(const Shape& shape, size_t axis, Reduction reduce, std::span<float> values) {
  Shape one{};
  one[axis] = 1;
  const Index step = offset_in(shape, one);
  std::vector<float> line(static_cast<size_t>(shape[axis]));
  for (Index first = 0; first < std::ssize(values); ++first) {
    if (place_in(shape, first)[axis] > 0) continue;
    for (Index n = 0; n < shape[axis]; ++n) line[n] = values[first + n * step];
    const float value = reduce(line);
    for (Index n = 0; n < shape[axis]; ++n) values[first + n * step] = value;
  }
}

// The position that a token gets in one sequence and head.
using Placing = std::function<Index(const Extents&, Index b, Index h, Index n)>;

enum class Tokens : uint8_t { kKeys, kQueries, kBoth };

Extents tokens_of(const Case& c, bool of_keys, Index batch) {
  return {c,
          {Dim::kBatch, Dim::kNone, Dim::kNone, of_keys ? Dim::kKeys : Dim::kQueries},
          {batch, 1, 1, of_keys ? c.kv_len : c.q_len}};
}

// Those features meet the other positions. Returns false if they are the right ones.
bool misplace(std::span<const Feature* const> users, Tokens tokens, const Placing& place, const Case& c,
              AttentionProblem& p) {
  using BothPositions =
      std::array<std::vector<int32_t>, 2>;  // of the keys and of the queries, unless they are right
  std::map<BothPositions, std::vector<std::pair<Index, Index>>> heads;
  const std::array extents{tokens_of(c, true, c.batch), tokens_of(c, false, c.batch)};
  for_each_row({c.batch, c.heads, 1, 1}, [&](Index b, Index h, Index) {
    BothPositions positions;
    for (const size_t side : {0, 1}) {
      bool differs = false;
      for (Index n = 0;
           n < extents[side].shape[3] && tokens != (side == 0 ? Tokens::kQueries : Tokens::kKeys); ++n)
        differs =
            positions[side].emplace_back(static_cast<int32_t>(place(extents[side], b, h, n))) != n || differs;
      if (!differs) positions[side].clear();
    }
    heads[positions].emplace_back(b, h);
  });
  if (heads.size() == 1 && heads.contains({})) return false;

  const auto is_user = [&](const Feature* feature) { return std::ranges::count(users, feature) > 0; };
  const bool moves_scores =
      std::ranges::any_of(users, [](const Feature* user) { return user->kind == Feature::Kind::kWeights; });
  AttentionProblem masks = p, terms = p;
  for (const Feature* feature : features()) {
    if (feature->kind != Feature::Kind::kVisibility || !feature->uses_positions()) continue;
    feature->turn_off(terms);
    feature->turn_off(is_user(feature) ? p : masks);
  }
  Tensor<uint8_t> visible = visibility(p);
  const Tensor<double> right = moves_scores ? scores_of(terms).whole : Tensor<double>();
  // The lengths would hide a key whose position lies past them.
  terms.kv_lens.clear();
  terms.per_sequence = false;
  const bool moves_masks = !moves_scores || users.size() > 1;
  Tensor<double> more(visible.shape());
  const Index own_offset = masks.q_offset;
  for (auto [positions, those] :
       std::vector<std::pair<BothPositions, decltype(heads)::mapped_type>>(heads.begin(), heads.end())) {
    // To the reference, a query at a negative place is padding.
    const int32_t lift = positions[1].empty() ? 0 : 1 << 16;
    for (int32_t& position : positions[1]) position += lift;
    masks.q_offset = own_offset - lift;
    for (AttentionProblem* other : {&masks, &terms})
      std::tie(other->kv_positions, other->q_positions) = std::tie(positions[0], positions[1]);
    const Tensor<uint8_t> seen = moves_masks ? visibility(masks) : visible;
    Tensor<double> scores;
    for (const auto& [b, h] : those) {
      if (moves_scores && (scores.empty() || terms.q_offset != first_query_position(p, b) - lift)) {
        terms.q_offset = first_query_position(p, b) - lift;
        scores = scores_of(terms).whole;
      }
      for (Index n = offset_in(visible.shape(), {b, h, 0, 0}), end = n + visible.rows() * visible.columns();
           n < end; ++n) {
        visible.values()[n] &= seen.values()[n];
        if (moves_scores && std::isfinite(scores.values()[n] - right.values()[n]))
          more.values()[n] = scores.values()[n] - right.values()[n];
      }
    }
  }
  p.mask = std::move(visible);
  if (moves_scores) add_to_scores(p, [&](auto... at) { return more(at...); });
  return true;
}

// A kernel may pack the heads of a group into rows, and take such a row for a query.
void add_packed_rows(std::vector<std::pair<Statement, Placing>>& list) {
  const auto add = [&](StatementId id, Index (*row)(Index i, Index member, Index group, Index queries)) {
    list.emplace_back(id, [=](const Extents& e, Index b, Index h, Index i) {
      const Index group = e.c.heads / e.c.kv_heads;
      return row(i, h % group, group, e.q_lens[b]);
    });
  };
  add("row-by-query"_id, [](Index i, Index member, Index group, Index) { return i * group + member; });
  add("row-by-query-from-end"_id, [](Index i, Index member, Index group, Index queries) {
    return i * group + member - (group - 1) * queries;
  });
  for (Index tile = 16; tile <= 128; tile *= 2) {
    list.emplace_back(Statement("row-divided-within-tile"_id, tile),
                      [=](const Extents& e, Index, Index h, Index i) {
                        const Index group = e.c.heads / e.c.kv_heads, row = i * group + h % group;
                        return (row - row % tile) / group + row % tile / group;
                      });
  }
  add("row-by-head"_id, [](Index i, Index member, Index, Index queries) { return member * queries + i; });
  add("row-by-query-split-by-head"_id, [](Index i, Index member, Index group, Index queries) {
    return (i * group + member) % std::max<Index>(1, queries);
  });
  add("row-by-head-split-by-query"_id,
      [](Index i, Index member, Index group, Index queries) { return (member * queries + i) / group; });
}

// A token's place in a packed tensor or a pool may be taken for its position.
void add_stored_places(const Case& largest, bool of_keys, std::vector<std::pair<Statement, Placing>>& list) {
  if ((of_keys ? largest.kv_storage : largest.q_storage) == Storage::kPacked) {
    list.emplace_back("place-in-packed"_id, [=](const Extents& e, Index b, Index, Index n) {
      const std::vector<Index>& lengths = of_keys ? e.kv_lens : e.q_lens;
      return std::accumulate(lengths.begin(), lengths.begin() + b, n);
    });
  }
  if (!of_keys || !largest.is_paged()) return;
  const auto table = std::make_shared<PageTable>();
  list.emplace_back("place-in-pool"_id, [=](const Extents& e, Index b, Index, Index n) {
    if (b + n == 0) *table = field_named("page_table").table->drawn(e.c);
    const std::vector<Index>& pages = (*table)[b];
    const Index size = e.c.page_size;
    return n / size < std::ssize(pages) ? std::min<Index>(pages[n / size] * size + n % size, 1 << 24) : n;
  });
}

void add_positions(const Case& largest, size_t output, AttentionHypotheses& list) {
  std::vector<std::vector<const Feature*>> users(1);  // all of them, and then each alone
  std::ranges::copy_if(features(), std::back_inserter(users[0]), [&](const Feature* feature) {
    return feature->uses_positions() && feature->is_used(largest);
  });
  if (users[0].empty()) return;
  for (size_t n = 0; n < users[0].size() && users[0].size() > 1; ++n) users.push_back({users[0][n]});
  for (const auto& [which, name] : {std::pair{Tokens::kKeys, "keys"},
                                    {Tokens::kQueries, "queries"},
                                    {Tokens::kBoth, "queries and the keys"}}) {
    const Tokens tokens = which;
    std::vector<std::pair<Statement, Placing>> placings;
    for (const Misindexing& each : misindexings(tokens_of(largest, tokens == Tokens::kKeys, 1))) {
      if (each.is_guarded) continue;
      placings.emplace_back(each.how, [=](const Extents& e, Index b, Index, Index n) {
        return each.offset(e, {{b, 0, 0, n}}) - b * e.shape[3];
      });
    }
    if (tokens == Tokens::kQueries && largest.heads > largest.kv_heads) add_packed_rows(placings);
    if (tokens != Tokens::kBoth) add_stored_places(largest, tokens == Tokens::kKeys, placings);
    for (const auto& [how, placing] : placings) {
      for (const std::vector<const Feature*>& some : users) {
        // A mask alone cannot tell a wrong position from a wrong limit.
        const bool of_scores = std::ranges::count(some, Feature::Kind::kWeights, &Feature::kind) > 0;
        const Statement what{of_scores ? "positions-misindexed"_id : "masks-as-if-misplaced"_id, name, how};
        const auto test = [=, place = placing](const AttentionEvidence& piece) {
          AttentionProblem other = piece.problem;
          return misplace(some, tokens, place, piece.subject, other)
                     ? results_are_of(piece, std::move(other), output, Steps::kAll)
                     : as_it_is(piece);
        };
        list.push_back(
            {in_pass_of(output,
                        some == users[0] ? what : Statement("for-feature-alone"_id, some[0]->name, what)),
             test});
      }
    }
  }
}

}  // namespace

std::vector<InputGroup> input_groups(const Case& c) {
  const std::span all = attention_operation().operands();
  std::vector<InputGroup> groups;
  const auto add = [&](std::string_view name, std::initializer_list<std::string_view> members) {
    InputGroup group{name, {}};
    for (const std::string_view member : members) {
      const auto found = std::ranges::find(all, member, &Operand::name);
      if (found != all.end() && !found->output && element_count(found->shape_in(c)) > 0)
        group.operands.push_back(&*found);
    }
    if (group.operands.size() == members.size()) groups.push_back(std::move(group));
  };
  // A scale explains less than its tensor does, so it comes first.
  for (auto operand = all.rbegin(); operand != all.rend(); ++operand) add(operand->name, {operand->name});
  add("kv_scales", {"k_scale", "v_scale"});
  add("scales", {"q_scale", "k_scale", "v_scale"});
  add("kv", {"k", "v"});
  add("segments", {"q_segments", "kv_segments"});
  // To the reference those are a mask.
  if (c.key_indices)
    groups.push_back({"key_indices", {&*std::ranges::find(all, std::string_view("mask"), &Operand::name)}});
  return groups;
}

AttentionHypotheses spoilt_inputs(const Case& largest, size_t output) {
  using Spoiling = std::function<void(const Extents&, std::span<float>)>;
  AttentionHypotheses list;
  for (const InputGroup& group : input_groups(largest)) {
    const Operand& first = *group.operands.front();
    if ((first.pass == Pass::kBackward && !is_gradient(output)) ||
        !format_of(first.type_in(largest)).is_real())
      continue;
    const auto add = [&](const Statement& what, const Spoiling& change) {
      list.push_back(
          {in_pass_of(output, what), [=](const AttentionEvidence& piece) {
             AttentionProblem other = piece.problem;
             size_t changed = 0;
             for (const Operand* operand : group.operands) {
               const OperandValues old = operand->get(&other);
               const std::span given(static_cast<const float*>(old.data),
                                     old.empty() ? 0 : element_count(old.shape));
               std::vector values(given.begin(), given.end());
               if (!old.empty()) change({piece.subject, operand->dims, old.shape}, values);
               if (std::ranges::equal(values, given, are_alike)) continue;
               ++changed;
               with_same_codes(other, [&] { operand->set(&other, {old.shape, old.type, values.data()}); });
             }
             const Outcome fit =
                 changed > 0 ? results_are_of(piece, std::move(other), output, Steps::kAll) : as_it_is(piece);
             return fit == Outcome::kPass && changed < group.operands.size() ? Outcome::kInconclusive : fit;
           }});
    };
    for (const auto& [type, name] : kNarrowTypes) {
      add({"differs"_id, group.name, Statement("is-rounded-to"_id, name)},
          [to = type](const Extents&, std::span<float> values) { round_in_place(to, values); });
    }
    add({"differs"_id, group.name, Statement("is-read-as"_id)},
        [](const Extents& own, std::span<float> values) {
          for (float& value : own.c.dtype != DType::kFp32 ? values : std::span<float>())
            value = read_as(own.c.dtype == DType::kBf16 ? DType::kFp16 : DType::kBf16, own.c.dtype, value);
        });
    const Extents extent(largest, first.dims, first.shape_in(largest));
    for (size_t axis = 0; axis < extent.shape.size() && !first.follows_layout; ++axis) {
      for (const auto& [name, reduce] : kReductions) {
        if (axis == 0)
          add({"reduced-over"_id, group.name, name, "element"},
              [by = reduce](const Extents&, std::span<float> values) {
                std::ranges::fill(values, by(values));
              });
        if (extent.shape[axis] > 1)
          add({"reduced-over"_id, group.name, name, extent.axes[axis]},
              [=, by = reduce](const Extents& own, std::span<float> values) {
                reduce_along(own.shape, axis, by, values);
              });
      }
    }
    for (size_t axis = 0;
         axis < extent.shape.size() && !group.name.ends_with("scale") && !group.name.ends_with("scales");
         ++axis) {
      for (const SliceRule& rule :
           extent.shape[axis] > 1 ? slice_rules(extent, axis) : std::vector<SliceRule>()) {
        if (rule.period >= extent.shape[axis]) continue;
        const Statement part{"those-which"_id, extent.axes[axis], rule.which};
        // A product cannot tell which of its factors has the zeros.
        const char* const product = axis != 3 ? nullptr
                                    : !is_gradient(output) && (group.name == "q" || group.name == "k") ? "q.k"
                                    : is_gradient(output) && group.name == "v" ? "dP = dO.v"
                                                                               : nullptr;
        const StatementId id = product != nullptr                          ? "product-leaves-out"_id
                               : !is_gradient(output) && group.name == "v" ? "values-add-nothing"_id
                                                                           : "read-as-zeros"_id;
        add({id, product != nullptr ? product : group.name, part},
            [=](const Extents& own, std::span<float> values) {
              for (Index n = 0; n < std::ssize(values); ++n) {
                const Shape at = place_in(own.shape, n);
                const Index b = own.sequence_of(at);
                if (rule.holds({&own, b, at[axis], own.length(axis, b)})) values[n] = 0;
              }
            });
      }
    }
  }
  return list;
}

AttentionHypotheses index_hypotheses(const Case& largest, size_t output, bool of_mask) {
  AttentionHypotheses list;
  add_inputs(largest, output, of_mask, list);
  add_positions(largest, output, list);
  const bool of_keys = !of_mask && (output == kDkIndex || output == kDvIndex);
  for (const Misindexing& each :
       of_keys ? misindexings({largest, kLikeK, {largest.batch, largest.kv_heads, largest.kv_len, 1}})
               : std::vector<Misindexing>()) {
    list.push_back({{"added-to-other-key"_id, each.how},
                    [=](const AttentionEvidence& piece) { return gradients_go_to_keys(piece, each); }});
  }
  return list;
}

}  // namespace attncheck
