#include "fuzz/probe/enlargements.hpp"

#include "fuzz/case/feature.hpp"

namespace attncheck {
namespace {

// Adds to some sizes.
Enlargement adding(Index step, const std::vector<Index Case::*>& sizes, bool for_each_rank = false) {
  return [=](Case& c) {
    for (Index Case::*size : sizes) {
      c.*size += step * (for_each_rank ? c.mesh : 1);
      if (size != &Case::q_len && size != &Case::kv_len) continue;
      // The shorter sequences fall further behind, so that no mistake is always one of 1.
      for (Index& length : size == &Case::q_len ? c.listed_q_lens : c.listed_kv_lens)
        length += length == 0 ? 0 : length + step < c.*size && step > 2 ? step - 2 : step;
    }
  };
}

// Sometimes it stays near `least`, or keeps its remainder by a tile.
Index size_from(Index least, Index reach, Index tile, const Draw& draw) {
  const Index kind = draw[0].below(8);
  return least + (kind == 0   ? draw.below(8)
                  : kind == 1 ? tile * draw.below(3)
                              : draw.below(std::max(reach, least / 2)));
}

template <class Size>
Scattering at_random_up_to(Size Case::*size, Index reach) {
  return [=](Case& c, const Case& shrunk, const Draw& draw) {
    const Index own = std::optional<Index>(shrunk.*size).value_or(INT32_MAX);
    if (own < 1 << 16 && (own > 0 || !std::is_same_v<Size, Index>)) c.*size = size_from(own, reach, 16, draw);
  };
}

void scatter_heads(Case& c, const Case& shrunk, const Draw& draw) {
  const Index group = c.heads / c.kv_heads;
  c.kv_heads = shrunk.kv_heads + draw.below(c.op != Op::kAttention ? 12 : group > 1 ? 3 : 4);
  c.heads = group * c.kv_heads;
}

void scatter_group(Case& c, const Case& shrunk, const Draw& draw) {
  const Index group = shrunk.heads / shrunk.kv_heads;
  // Shrinking leaves a large group where few queries need it to fill a block of packed rows.
  const Index least = group > 8 && draw[1].one_in(2) ? 3 : group;
  c.heads = c.kv_heads * (least + (group > 1 || draw[0].one_in(2) ? draw.below(4) : 0));
}

void scatter_head_dims(Case& c, const Case& shrunk, const Draw& draw) {
  const Index more = size_from(6, 24, 16, draw) - (draw[1].one_in(4) ? 6 : 0);
  c.head_dim = shrunk.head_dim + more + (c.op == Op::kRope || c.op == Op::kRopeQk ? more % 2 : 0);
  c.v_head_dim = c.op == Op::kAttention ? shrunk.v_head_dim + more : c.head_dim;
  if (shrunk.head_dim != shrunk.v_head_dim && c.op == Op::kAttention)
    (shrunk.head_dim > shrunk.v_head_dim ? c.head_dim : c.v_head_dim) += draw[2].below(40);
  if (shrunk.rotary_dim) c.rotary_dim = *shrunk.rotary_dim + draw[2].below(more / 2 + 1) * 2;
}

Scattering by_recipe(const char* name, std::vector<const char*> recipes) {
  return [recipes = std::move(recipes), &field = field_named(name)](Case& c, const Case&, const Draw& draw) {
    if (field.is_default(c)) return;
    if (field.list) (c.*field.list->entries).clear();
    if (field.table) (c.*field.table->rows).clear();
    field.assign(c, std::string(recipes[draw.below(std::ssize(recipes))]));
  };
}

void shuffle_pages(Case& c, const Case& shrunk, const Draw& draw) {
  if (!c.is_paged() || shrunk.page_table > Pages::kShuffled) return;
  c.listed_pages.clear();
  c.page_table = draw.one_in(4) ? Pages::kOrdered : Pages::kShuffled;
}

// Packed and paged calls have lengths even if all are the same.
void with_own_lengths(Case& c, const Case& /*shrunk*/, const Draw& /*draw*/) {
  if (c.kv_storage != Storage::kDense && c.kv_lens == KvLens::kNone) c.kv_lens = KvLens::kRandom;
  if (c.q_storage != Storage::kDense && c.q_lens == QLens::kNone) c.q_lens = QLens::kRandom;
}

Scattering by_a_factor(std::optional<double> Case::*number) {
  return [=](Case& c, const Case& shrunk, const Draw& draw) {
    if (shrunk.*number) c.*number = *(shrunk.*number) * static_cast<double>(11 + 2 * draw.below(40)) / 64;
  };
}

}  // namespace

void without_masks(Case& c) {
  for (const Feature* feature : features()) {
    if (feature->kind == Feature::Kind::kVisibility) feature->turn_off(c);
  }
}

std::vector<Scattering> scatterings(Op op) {
  const auto length = [](Index Case::*size, Index reach) -> Scattering {
    return [=](Case& c, const Case& shrunk, const Draw& draw) {
      c.*size = shrunk.*size;
      (size == &Case::q_len ? c.listed_q_lens : c.listed_kv_lens) =
          size == &Case::q_len ? shrunk.listed_q_lens : shrunk.listed_kv_lens;
      adding(size_from(shrunk.*size, reach, 64, draw) - shrunk.*size, {size})(c);
    };
  };
  std::vector<Scattering> list{scatter_head_dims, scatter_heads, scatter_group,
                               [](Case& c, const Case& shrunk, const Draw& draw) {
                                 c.batch = shrunk.batch + draw.below(c.q_len < 8 ? 6 : 3);
                               }};
  if (op != Op::kAttention) {
    list.push_back(length(&Case::q_len, 40));
    list.push_back(at_random_up_to(&Case::max_position, 4000));
    list.push_back(by_recipe("empty_sides", {"a", "b", "either"}));
    list.push_back(by_recipe("positions", {"offset", "random"}));
    list.emplace_back([](Case& c, const Case&, const Draw& draw) { c.theta = 1000 * (2 + draw.below(900)); });
    return list;
  }
  const Scattering square = [=](Case& c, const Case& shrunk, const Draw& draw) {
    if (shrunk.q_len != shrunk.kv_len) return;
    for (const auto size : {&Case::q_len, &Case::kv_len}) length(size, 140)(c, shrunk, draw);
  };
  list.insert(list.end(), {square,
                           length(&Case::kv_len, 200),
                           length(&Case::q_len, 100),
                           at_random_up_to(&Case::window_left, 70),
                           at_random_up_to(&Case::window_right, 70),
                           at_random_up_to(&Case::prefix, 70),
                           at_random_up_to(&Case::segment_len, 40),
                           at_random_up_to(&Case::top_k, 70),
                           at_random_up_to(&Case::page_size, 20),
                           at_random_up_to(&Case::max_slack, 40),
                           at_random_up_to(&Case::spare_tokens, 12),
                           at_random_up_to(&Case::spare_entries, 4),

                           by_a_factor(&Case::scale),
                           by_a_factor(&Case::softcap),
                           with_own_lengths,
                           by_recipe("kv_lens", {"random", "uneven", "random", "zero"}),
                           by_recipe("q_lens", {"random", "mixed", "zero"}),
                           by_recipe("mask", {"random", "blocks", "band"}),
                           shuffle_pages,
                           by_recipe("segments", {"packed", "shuffled", "even"}),
                           [](Case& c, const Case& shrunk, const Draw& draw) {
                             if (shrunk.mesh > 1) c.mesh = shrunk.mesh + draw.below(4);
                           }});
  return list;
}

// The later steps of a list keep the remainder by a tile.
std::vector<std::vector<Enlargement>> enlargements() {
  const auto steps = [](std::initializer_list<Index> amounts, const std::vector<Index Case::*>& sizes,
                        bool for_each_rank) {
    std::vector<Enlargement> ways;
    for (const Index amount : amounts) ways.push_back(adding(amount, sizes, for_each_rank));
    return ways;
  };
  const auto widen = [](std::optional<Index> Case::*side) -> Enlargement {
    return [=](Case& c) { c.*side = (c.*side) && *(c.*side) < c.kv_len ? *(c.*side) + 2 : c.*side; };
  };
  const Enlargement next_seed = [](Case& c) { c.seed = c.seed % 1000 + 1; };
  // Just past a limit on the keys, the few that are beyond it barely show. Channels speed up reading them
  // back.
  const auto well_past = [](Index channels) -> Enlargement {
    return [=](Case& c) {
      if (c.kv_len <= 256) return;
      c.kv_len += round_up(c.kv_len / 4, 256);
      c.head_dim += channels;
      c.v_head_dim += channels;
    };
  };
  // On pages of one slot, a page is a key.
  const auto on_pages_of = [](Index size, bool filled) -> Enlargement {
    return [=](Case& c) {
      if (!c.is_paged() || c.page_size > 1 || !c.listed_pages.empty()) return;
      c.page_size = size;
      c.kv_len = filled ? round_up(c.kv_len, size) : c.kv_len;
    };
  };
  const auto at_random = [](const char* name) -> Enlargement {
    return [&field = field_named(name)](Case& c) {
      if (!field.applies_to(c.op) || field.is_default(c)) return;
      (c.*field.list.value().entries).clear();
      field.assign(c, std::string("random"));
    };
  };
  return {{well_past(32), well_past(0)},
          {on_pages_of(4, false), on_pages_of(4, true), on_pages_of(16, false), on_pages_of(16, true)},
          steps({6, 8, 16, 64}, {&Case::head_dim, &Case::v_head_dim}, false),
          steps({6, 8, 16, 64}, {&Case::q_len, &Case::kv_len}, true),
          steps({3, 16, 64}, {&Case::kv_len}, true),
          steps({5, 16, 64}, {&Case::q_len}, true),
          {[](Case& c) {
            c.heads += 2 * (c.heads / c.kv_heads);
            c.kv_heads += 2;
          }},
          {adding(2, {&Case::batch})},
          steps({34, 32}, {&Case::head_dim, &Case::v_head_dim}, false),
          {[](Case& c) { c.mesh += c.mesh > 1 ? 2 : 0; }, [](Case& c) { c.mesh += c.mesh > 1 ? 1 : 0; }},
          steps({1, 2}, {&Case::q_len}, false),
          steps({1, 2}, {&Case::kv_len}, false),
          {[](Case& c) { c.heads += c.heads > c.kv_heads ? 2 * c.kv_heads : 0; }},
          {widen(&Case::window_left)},
          {widen(&Case::window_right)},
          {[](Case& c) { c.prefix += c.prefix > 0 && c.prefix < c.kv_len ? 2 : 0; }},
          {[](Case& c) { c.scale = c.scale ? std::optional(*c.scale * 0.375) : c.scale; }},
          {[](Case& c) { c.softcap = c.softcap ? std::optional(*c.softcap * 1.375) : c.softcap; }},
          {[](Case& c) { c.v_head_dim += c.v_head_dim > c.head_dim ? 5 : 0; }},
          {[](Case& c) { c.head_dim += c.head_dim > c.v_head_dim ? 5 : 0; }},
          {at_random("kv_lens")},
          {at_random("q_lens")},
          {next_seed},
          {next_seed},
          {adding(70, {&Case::q_len, &Case::kv_len}), adding(64, {&Case::q_len, &Case::kv_len}),
           adding(37, {&Case::kv_len}), adding(32, {&Case::kv_len})}};
}

std::vector<Enlargement> over_several_tiles() {
  std::vector<Enlargement> ways;
  for (const auto& [queries, keys] : {std::pair<Index, Index>{96, 192}, {128, 128}, {0, 192}, {96, 0}}) {
    for (const Index channels : {32, 0}) {
      ways.emplace_back([=, more_queries = queries, more_keys = keys](Case& c) {
        adding(round_up(more_queries, 2 * c.mesh), {&Case::q_len})(c);
        adding(round_up(more_keys, 2 * c.mesh), {&Case::kv_len})(c);
        adding(channels, {&Case::head_dim, &Case::v_head_dim})(c);
        if (c.softcap && channels > 0) *c.softcap *= 1.375;
      });
    }
  }
  return ways;
}

std::vector<Enlargement> other_edges() {
  const auto further = [](Index reach, Index queries, Index keys) -> Enlargement {
    return [=](Case& c) {
      for (std::optional<Index>* side : {&c.window_left, &c.window_right})
        *side = *side && **side < 64 ? **side + reach : *side;
      for (Index* count : {&c.prefix, &c.segment_len, &c.top_k})
        *count += *count > 0 && *count < 64 ? reach : 0;
      c.softcap = c.softcap ? std::optional(*c.softcap * (1 + static_cast<double>(reach) / 64)) : c.softcap;
      adding(queries, {&Case::q_len})(c);
      adding(keys, {&Case::kv_len})(c);
    };
  };
  const auto in_pattern = [](Mask pattern) -> Enlargement {
    return [=](Case& c) {
      if (c.mask == Mask::kNone && !hides_keys(c.bias)) return;
      (c.mask != Mask::kNone ? c.mask : c.bias_mask) = pattern;
      c.top_k = 1;
      c.mask_block = 8;
    };
  };
  const Enlargement more_sequences = [](Case& c) {
    c.batch += c.q_len * c.heads < 16 ? 7 : 2;
    c.listed_kv_lens = c.listed_q_lens = {};
    c.kv_lens = c.kv_lens != KvLens::kNone ? KvLens::kUneven : c.kv_lens;
    c.q_lens = c.q_lens != QLens::kNone && c.q_lens != QLens::kSame ? QLens::kRandom : c.q_lens;
  };
  const Enlargement more_heads = [](Case& c) {
    const Index group = c.heads / c.kv_heads;
    c.kv_heads += 2;
    c.heads = c.kv_heads * (group > 1 ? group + 1 : 1);
    if (c.q_len > 96 && c.q_len != c.kv_len && c.listed_q_lens.empty()) c.q_len -= 64;
  };
  const Enlargement other_pages = [=](Case& c) {
    if (!c.is_paged()) return;
    c.page_size = c.page_size < 16 ? 16 : 3 * c.page_size;
    c.listed_pages.clear();
    further(21, 0, 5)(c);
  };
  // Under top-k, each query is as near to an empty row as it can be.
  return {further(37, 0, 101),
          further(75, 43, 37),
          further(21, 150, 0),
          further(0, 43, 43),
          more_sequences,
          more_heads,
          other_pages,
          in_pattern(Mask::kBand),
          in_pattern(Mask::kRows),
          in_pattern(Mask::kTopK)};
}

std::vector<Enlargement> stretches() {
  std::vector<Enlargement> list;
  for (const Index more : {1, 5}) {
    const auto stretch = [&](const std::vector<Index Case::*>& sizes, Index step) {
      list.emplace_back([=](Case& c) {
        if (c.*sizes.front() > step) adding(c.*sizes.front() + more * step, sizes)(c);
      });
    };
    stretch({&Case::batch}, 1);
    list.emplace_back([=](Case& c) {
      if (c.heads == 1) return;
      const bool is_grouped = c.heads > c.kv_heads;
      c.heads += c.heads + more * (is_grouped ? c.kv_heads : 1);
      c.kv_heads = is_grouped ? c.kv_heads : c.heads;
    });
    stretch({&Case::q_len}, 1);
    stretch({&Case::kv_len}, 1);
    stretch({&Case::head_dim, &Case::v_head_dim}, 2);
  }
  return list;
}

std::vector<Enlargement> additions() {
  return {
      [](Case& c) { c.causal = true; },
      [](Case& c) { c.window_right = c.window_right.value_or(3); },
      [](Case& c) { c.window_left = c.window_left.value_or(5); },
      [](Case& c) { c.alibi = Alibi::kRandom; },
      [](Case& c) { c.scale = c.scale.value_or(0.4375); },
      [](Case& c) { c.softcap = c.softcap.value_or(1.5); },
      [](Case& c) { c.v_head_dim += c.v_in_k ? -1 : 3; },
      [](Case& c) { c.kv_lens = c.kv_lens == KvLens::kNone ? KvLens::kUneven : c.kv_lens; },
      [](Case& c) { c.q_lens = c.q_lens == QLens::kNone && c.is_per_sequence() ? QLens::kRandom : c.q_lens; },
      [](Case& c) { c.bias = c.bias == Bias::kNone ? Bias::kNormal : c.bias; },
      [](Case& c) { c.return_lse = true; }};
}

std::vector<Enlargement> other_values() {
  std::vector<Enlargement> list;
  for (const char* values : {"normal", "peaked", "edge", "ties", "offset", "rising"})
    list.emplace_back([=](Case& c) { c = with_field(c, field_named("values"), std::string(values)); });
  return list;
}

std::vector<Enlargement> sharpenings() {
  std::vector<Enlargement> list;
  for (const char* type : {"fp32", "fp16", "bf16"}) {
    for (const Index more : {5, 7}) {
      list.emplace_back([=](Case& c) {
        c = with_field(c, field_named("dtype"), std::string(type));
        c.heads += more * (c.heads / c.kv_heads);
        c.kv_heads += more;
        c.seed = c.seed % 1000 + more;
      });
    }
  }
  return list;
}

std::vector<Enlargement> contrasts() {
  const auto far_scores = [](Values values) -> Enlargement {
    return [=](Case& c) {
      c.values = values;
      c.depth = 200;
    };
  };
  return {[](Case& c) { c.causal = !c.causal; },
          [](Case& c) { c.scale = c.scale && *c.scale <= 0 ? std::nullopt : c.scale; },
          // A few large scores show any rounding before the softmax.
          [](Case& c) {
            c.q_len = c.kv_len = 8 * c.mesh;
            c.values = Values::kNegative;
          },
          [](Case& c) { c.mesh = 1; }, [](Case& c) { c.masked_keys = MaskedKeys::kPlain; },
          far_scores(Values::kDeep),
          // This one needs no other compile.
          [](Case& c) { c.bias = c.bias == Bias::kShifted ? Bias::kNormal : c.bias; },
          // A mesh's padding and a bias move the scores too.
          [](Case& c) { c.bias = Bias::kNone; },
          [=](Case& c) {
            c.mesh = 1;
            c.bias = Bias::kNone;
            far_scores(Values::kDeep)(c);
          },
          far_scores(Values::kHigh),
          // Rows that see every key tell a mistake in all rows from one in empty rows.
          without_masks};
}

}  // namespace attncheck
