// Mistakes of kernels that work in tiles or in several passes, and so get only some of the keys wrong.
#include "fuzz/case/operation.hpp"
#include "fuzz/probe/hypotheses.hpp"

namespace attncheck {
namespace {

using KeyTest = std::function<bool(const AttentionProblem&, Index b, Index j)>;

// The keys that pass the test get the scores, the mask and the V of the mistaken problem.
void err_on(const KeyTest& is_struck, const Mistake& mistake, AttentionProblem& p) {
  AttentionProblem other = p;
  mistake.change(other);
  if (other.k.shape() != p.k.shape()) return;
  const Tensor<double> own_scores = unmasked_scores(p).whole, other_scores = unmasked_scores(other).whole;
  const Tensor<uint8_t> other_visible = visibility(other);
  Tensor<uint8_t> visible = visibility(p);
  for_each_row(visible.shape(), [&](Index b, Index h, Index i) {
    for (Index j = 0; j < visible.columns(); ++j) {
      if (is_struck(p, b, j)) visible(b, h, i, j) = other_visible(b, h, i, j);
    }
  });
  for_each_row(p.v.shape(), [&](Index b, Index h, Index j) {
    if (is_struck(p, b, j)) std::copy_n(other.v.row(b, h, j), p.v.columns(), p.v.row(b, h, j));
  });
  add_to_scores(p, [&](Index b, Index h, Index i, Index j) {
    const double change = other_scores(b, h, i, j) - own_scores(b, h, i, j);
    return is_struck(p, b, j) && std::isfinite(change) ? change : 0;
  });
  p.causal = false;
  p.prefix = 0;
  p.window_left = p.window_right = std::nullopt;
  p.q_segments = p.kv_segments = {};
  p.mask = std::move(visible);
}

std::vector<std::pair<Statement, KeyTest>> key_parts(const Case& c) {
  const auto is_own = [](const AttentionProblem& p, Index b, Index j) {
    return j >= p.kv_len(b) - p.q_len(b);
  };
  std::vector<std::pair<Statement, KeyTest>> parts{
      {c.new_keys ? "new-keys"_id : "own-keys"_id, is_own},
      {c.new_keys ? "cached-keys"_id : "earlier-keys"_id, std::not_fn(is_own)}};
  for (Index tile = 128; tile >= 8; tile /= 2) {
    if (tile >= c.kv_len) continue;
    parts.emplace_back(Statement("keys-from"_id, tile),
                       [=](const AttentionProblem&, Index, Index j) { return j >= tile; });
    const auto in_tail = [=](const AttentionProblem& p, Index b, Index j) {
      return j >= p.kv_len(b) / tile * tile;
    };
    parts.emplace_back(Statement("keys-in-last-tile"_id, tile), in_tail);
    parts.emplace_back(Statement("keys-in-whole-tiles"_id, tile), std::not_fn(in_tail));
  }
  return parts;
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
  add("kv", {"k", "v"});
  add("segments", {"q_segments", "kv_segments"});
  return groups;
}

Mistakes mistakes_on_some_keys(const Case& c) {
  Mistakes list;
  Mistakes whole = usual_mistakes(c);
  std::erase_if(whole, [](const Mistake& mistake) { return static_cast<bool>(mistake.family); });
  for (const auto& [part, is_struck] : key_parts(c)) {
    for (const Mistake& mistake : whole) {
      list.push_back({{"on-some-keys"_id, part, with_remedy(mistake.what, "")},
                      [mistake, test = is_struck](AttentionProblem& p) { err_on(test, mistake, p); }});
    }
  }
  return list;
}

Mistakes token_index_mistakes(const Case& c) {
  Mistakes list;
  for (const InputGroup& group : input_groups(c)) {
    const Operand& first = *group.operands.front();
    for (size_t axis = 0; axis < first.dims.size(); ++axis) {
      const Dim dim = first.dims[axis];
      const Index size = first.shape_in(c)[axis];
      if ((dim != Dim::kQueries && dim != Dim::kKeys) || size < 2) continue;
      const auto add = [&](StatementId id, Index tile, Index (*source)(Index n, Index tile)) {
        const auto change = [=](AttentionProblem& p) {
          for (const Operand* operand : group.operands)
            misindex(*operand, p, axis, [=](Index n) { return source(n, tile); });
        };
        list.push_back({{id, group.name, axis_name(dim), tile}, change});
      };
      add("one-for-all"_id, 0, [](Index, Index) { return Index{0}; });
      for (Index tile = 4; tile < size && tile <= 256; tile *= 2) {
        add("indexed-within-tile"_id, tile, [](Index n, Index width) { return n % width; });
        add("indexed-by-tile"_id, tile, [](Index n, Index width) { return n / width * width; });
      }
    }
  }
  for (const char* name : {"bias", "mask"}) {
    const auto transpose = [is_bias = name == std::string_view("bias")](AttentionProblem& p) {
      const auto swap_axes = [](auto& pairs) {
        for_each_row(pairs.shape(), [&](Index b, Index h, Index i) {
          for (Index j = 0; j < i && pairs.rows() == pairs.columns(); ++j)
            std::swap(pairs(b, h, i, j), pairs(b, h, j, i));
        });
      };
      is_bias ? swap_axes(p.bias) : swap_axes(p.mask);
    };
    list.push_back({{"transposed"_id, name}, transpose});
  }
  return list;
}

}  // namespace attncheck
