#include "fuzz/shrink/neighbours.hpp"

#include <rapidcheck.h>

#include <numeric>
#include <set>

#include "fuzz/case/unusual.hpp"

namespace attncheck {
namespace {

// Smaller values of a size, in rising order: the least few, ever closer ones, and those with the same
// remainder by a tile, since a fault in a tile's tail survives only those.
std::set<Index> smaller_sizes(Index size, Index least) {
  std::set<Index> sizes;
  for (Index n = least; n <= least + 4; ++n) sizes.insert(n);
  rc::seq::forEach(rc::shrink::towards(size, least), [&](Index closer) { sizes.insert(closer); });
  for (Index tile = 8; tile < size; tile *= 2)
    sizes.insert({tile, tile + 1, size % tile, size % tile + tile});
  std::erase_if(sizes, [&](Index candidate) { return candidate < least || candidate >= size; });
  return sizes;
}

// Numbers that shrink towards their least value, although their default is larger.
bool has_arbitrary_default(const Field& field, const Case& c) {
  const FieldValue fallback = field.fallback(c);
  return std::holds_alternative<Index>(fallback) && std::get<Index>(fallback) > field.least;
}

// These go last: on plainer values a failure is fainter, and needs larger sizes to show.
bool decides_values(const Field& field) { return field.name == "values" || field.name == "do_values"; }

class Neighbours {
 public:
  Neighbours(const Case& c, const Scope& scope)
      : c_(c), scope_(scope), declared_(scope.declaration.of(c.op)) {}

  std::vector<Case> list() {
    fewer_heads(1);
    for (const Field& field : case_fields()) {
      if (is_option(field) && !decides_values(field)) reset(field);
    }
    remove_shape_options();
    shrink_lengths_together([](Index length) { return ceil_div(length, 2); });
    shrink_shape();
    shrink_lengths_together([](Index length) { return length > 1 ? length - 1 : length; });
    for (const Field& field : case_fields()) {
      if (!is_option(field)) continue;
      reset(field);
      simplify(field);
      if (field.list && !field.is_default(c_)) shorten_list(field);
      if (field.table && !field.is_default(c_)) lower_pages(field);
    }
    const std::string compiled = compile_key(scope_.declaration, c_);
    std::ranges::stable_partition(
        found_, [&](const Case& c) { return compile_key(scope_.declaration, c) == compiled; });
    return std::move(found_);
  }

 private:
  bool is_option(const Field& field) const {
    return field.matters(c_) && field.name != "op" && !is_shape_field(field);
  }

  void add(const Case& changed) {
    const Case c = with_declared_alignment(changed, c_, declared_);
    // A finding would then seem to need what it does not.
    if (unusual_inputs(c).size() > unusual_inputs(c_).size() || (is_misaligned(c) && !is_misaligned(c_)))
      return;
    if (c != c_ && scope_.admits(c) && std::ranges::find(found_, c) == found_.end()) found_.push_back(c);
  }

  template <class Change>
  void add_changed(const Change& change) {
    Case c = c_;
    change(c);
    add(c);
  }

  // The smaller sizes, each raised to the next one that is declared and selected.
  std::set<Index> allowed_below(Index size, const SizeSet& declared, std::string_view field) const {
    std::set<Index> wanted = smaller_sizes(size, 1);
    if (const Condition* condition = scope_.condition_on(field)) {
      for (const Condition::Span& span : condition->spans) wanted.insert(std::get<Index>(span.first));
    }
    std::set<Index> allowed;
    const Index step = field.ends_with("_len") ? length_step(declared_, c_) : 1;
    for (const Index candidate : wanted) {
      const Index selected = scope_.with_selected_remainder(field, round_up(candidate, step), c_);
      allowed.insert(declared.at_least(selected).value_or(size));
    }
    std::erase_if(allowed, [&](Index candidate) { return candidate >= size; });
    return allowed;
  }

  void reset(const Field& field) {
    if (!has_arbitrary_default(field, c_)) add(with_field(c_, field, field.fallback(c_)));
  }

  void fewer_heads(Index kv_heads) {
    add_changed([&](Case& c) {
      c.heads = kv_heads * (c.heads / c.kv_heads);
      c.kv_heads = kv_heads;
    });
  }

  // No step brings grouped heads or a second head dim back, so these may raise a size.
  void remove_shape_options() {
    add_changed([](Case& c) { c.heads = c.kv_heads; });
    add_changed([](Case& c) { c.kv_heads = c.heads; });
    add_changed([](Case& c) { c.v_head_dim = c.head_dim; });
    add_changed([](Case& c) { c.head_dim = c.v_head_dim; });
  }

  // A failure may need a length and a block, a window or the mesh to stay in proportion.
  void shrink_lengths_together(Index (*smaller)(Index)) {
    for (const bool with_mesh : {false, true}) {
      add_changed([&](Case& c) {
        for (Index* length : {&c.q_len, &c.kv_len, &c.prefix, &c.segment_len, &c.top_k, &c.mask_block,
                              &c.block_q, &c.block_kv}) {
          *length = smaller(*length);
        }
        if (c.window_left) c.window_left = smaller(*c.window_left);
        if (c.window_right) c.window_right = smaller(*c.window_right);
        if (with_mesh) c.mesh = smaller(c.mesh);
        if (with_mesh) c.page_size = smaller(c.page_size);
      });
    }
  }

  void shrink_shape() {
    const SizeSet any = SizeSet::any();
    for (const Index n : allowed_below(c_.batch, any, "batch")) add_changed([&](Case& c) { c.batch = n; });
    for (const Index n : allowed_below(c_.kv_heads, any, "heads")) fewer_heads(n);
    for (const Index n : smaller_sizes(c_.heads / c_.kv_heads, 2))
      add_changed([&](Case& c) { c.heads = n * c.kv_heads; });

    for (const Index n : allowed_below(c_.q_len, declared_.q_lengths, "q_len")) {
      // Some faults depend on the difference of the lengths.
      add_changed([&](Case& c) {
        c.kv_len = std::max<Index>(1, c.kv_len - (c.q_len - n));
        c.q_len = n;
      });
      add_changed([&](Case& c) { c.q_len = n; });
    }
    for (const Index n : allowed_below(c_.kv_len, declared_.kv_lengths, "kv_len")) {
      add_changed([&](Case& c) {
        c.kv_len = n;
        if (c_.q_len == c_.kv_len && !declared_.has(ATTNCHECK_CROSS)) c.q_len = n;
      });
    }

    const bool one_head_dim = c_.v_head_dim == c_.head_dim;
    for (const Index n : allowed_below(c_.head_dim, declared_.head_dims, "head_dim")) {
      add_changed([&](Case& c) {
        c.head_dim = n;
        if (one_head_dim) c.v_head_dim = n;
      });
    }
    if (one_head_dim) return;
    for (const Index n : allowed_below(c_.v_head_dim, declared_.v_head_dims, "v_head_dim")) {
      add_changed([&](Case& c) { c.v_head_dim = n; });
    }
  }

  // A recipe draws other entries for other sizes, so it is spelled out where that lets a size shrink.
  void shorten_list(const Field& field) {
    constexpr size_t kMostTried = 16;
    const Field::List& list = *field.list;
    const std::vector<Index> entries = field.is_listed(c_) ? c_.*list.entries : list.drawn(c_);
    // Other lists may follow this one, so they are spelled out with it.
    const Case listed = spelled_out(c_);
    const auto add_listed = [&](const auto& change) {
      Case c = listed;
      if (!field_named("page_table").has_rows(c_)) take_recipe_for_pages(c);
      change(c, c.*list.entries);
      add(c);
    };
    const size_t tried = std::min(entries.size(), kMostTried);
    for (size_t n = 0; n < tried && entries.size() > 1; ++n)
      add_listed([&](Case& c, auto&) { drop_sequence(c, static_cast<ptrdiff_t>(n)); });
    for (const Index most : {std::ranges::max(entries), std::ranges::max(entries) + 1}) {
      if (most > 0 && most < c_.*list.most) add_listed([&](Case& c, auto&) { c.*list.most = most; });
    }
    for (size_t n = 0; n < tried && field.is_listed(c_); ++n) {
      for (const Index lower : smaller_sizes(entries[n], 0))
        add_listed([&](Case&, std::vector<Index>& own) { own[n] = lower; });
    }
  }

  void take_recipe_for_pages(Case& c) const {
    c.listed_pages.clear();
    c.page_table = c_.page_table;
  }

  static void drop_sequence(Case& c, ptrdiff_t b) {
    for (const Field& field : case_fields()) {
      if (field.is_listed(c)) (c.*field.list->entries).erase((c.*field.list->entries).begin() + b);
      if (field.has_rows(c)) (c.*field.table->rows).erase((c.*field.table->rows).begin() + b);
    }
    --c.batch;
  }

  // A table of a few pages is spelled out, and each id is lowered to one that is free.
  void lower_pages(const Field& field) {
    constexpr Index kFewPages = 6;
    const std::vector<Index> widths = field.table->widths(c_);
    if (std::reduce(widths.begin(), widths.end()) > kFewPages) return;
    const PageTable rows = field.table->drawn(c_);
    std::set<Index> used;
    for (const std::vector<Index>& row : rows) used.insert(row.begin(), row.end());
    if (!field.has_rows(c_)) return add_changed([&](Case& c) { c.*field.table->rows = rows; });
    for (const Index page : used) {
      for (const Index lower : smaller_sizes(page, 0)) {
        if (used.contains(lower)) continue;
        add_changed([&](Case& c) {
          for (std::vector<Index>& row : c.*field.table->rows) std::ranges::replace(row, page, lower);
        });
      }
    }
  }

  void simplify(const Field& field) {
    // Only `options` holds other choices, and each trial of a primed case costs a process.
    if (field.name == "primed_by" && c_.primed_by != Priming::kOptions) return;
    const FieldValue value = field.get(c_);
    if (field.kind == Field::Kind::kInteger && std::holds_alternative<Index>(value)) {
      const Index size = std::get<Index>(value);
      // A seed has no order worth searching, but a few small ones often let the sizes shrink further.
      const bool is_seed = field.name == "seed";
      for (const Index n : smaller_sizes(is_seed ? std::min<Index>(size, 4) : size, field.least))
        add(with_field(c_, field, n));
    } else if (field.kind == Field::Kind::kChoice && !field.is_default(c_)) {
      for (const std::string_view choice : field.choices) {
        if (choice == std::get<std::string>(value)) break;
        add(with_field(c_, field, std::string(choice)));
      }
    } else if (std::holds_alternative<double>(value)) {
      for (const double round : {1.0, 2.0, 0.5, -1.0, 0.0}) {
        // A scale of 0 or less sets off faults of its own, into which another would slip.
        if (round == std::get<double>(value) || (round <= 0 && std::get<double>(value) > 0)) break;
        add(with_field(c_, field, round));
      }
    }
  }

  const Case& c_;
  const Scope& scope_;
  const OpDeclaration& declared_;
  std::vector<Case> found_;
};

std::string step_between(const Case& c, const Case& neighbour) {
  std::string step;
  for (const Field& field : case_fields()) {
    const FieldValue value = field.get(neighbour);
    if (value != field.get(c)) step.append(field.name).append(to_text(value));
    if (field.is_listed(neighbour) || field.has_rows(neighbour)) step.append(field.name).append("[]");
  }
  return step;
}

// With few results, a neighbour may pass by the luck of its values alone.
std::optional<Case> reseeded_neighbour(const Case& c, const Scope& scope,
                                       const std::function<bool(const Case&)>& fails,
                                       const Announcer& announce) {
  constexpr Index kFewResults = 256;
  if (c.batch * c.heads * c.q_len * c.v_head_dim > kFewResults) return std::nullopt;
  std::vector<Case> list;
  for (Case neighbour : smaller_neighbours(c, scope)) {
    if (neighbour.seed != c.seed) continue;
    for (const Index step : {1, 2, 3}) {
      neighbour.seed = (c.seed + step) % 4;
      if (scope.admits(neighbour)) list.push_back(neighbour);
    }
  }
  announce(c, list);
  const auto failing = std::ranges::find_if(list, fails);
  return failing == list.end() ? std::nullopt : std::optional(*failing);
}

}  // namespace

Case with_declared_alignment(Case resized, const Case& before, const OpDeclaration& declared) {
  if (before.q_len == before.kv_len && !before.is_per_sequence()) {
    resized.causal_align = static_cast<CausalAlign>(std::countr_zero(declared.causal_aligns));
  }
  return canonical(resized);
}

bool is_shape_field(const Field& field) {
  constexpr std::array<std::string_view, 7> kNames{"batch",  "heads",    "kv_heads",  "q_len",
                                                   "kv_len", "head_dim", "v_head_dim"};
  return std::ranges::find(kNames, field.name) != kNames.end();
}

std::vector<Case> smaller_neighbours(const Case& c, const Scope& scope) {
  return Neighbours(c, scope).list();
}

Case shrink(const Case& failing, const Scope& scope, const std::function<bool(const Case&)>& fails,
            const Announcer& announce) {
  // A step that passed once will mostly pass again, so it waits until no other step is left.
  std::set<std::string> passed_steps;
  Case smallest = failing;
  const auto neighbours = [&](const Case& c) {
    std::vector<Case> list = smaller_neighbours(c, scope);
    std::ranges::stable_partition(
        list, [&](const Case& next) { return !passed_steps.contains(step_between(c, next)); });
    announce(c, list);
    return rc::seq::fromContainer(std::move(list));
  };
  const auto take = [&](const Case& next) {
    if (fails(next)) {
      smallest = next;
      return true;
    }
    passed_steps.insert(step_between(smallest, next));
    return false;
  };
  for (std::optional<Case> start = failing; start;
       start = reseeded_neighbour(smallest, scope, fails, announce)) {
    smallest = *start;
    rc::shrinkable::findLocalMin(rc::shrinkable::shrinkRecur(*start, neighbours), take);
  }
  for (const Field& field : case_fields()) {
    if (is_shape_field(field) || !has_arbitrary_default(field, smallest) || field.is_default(smallest))
      continue;
    const Case plainer = with_field(smallest, field, field.fallback(smallest));
    if (scope.admits(plainer) && fails(plainer)) smallest = plainer;
  }
  return smallest;
}

}  // namespace attncheck
