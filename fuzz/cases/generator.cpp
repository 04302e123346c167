#include "fuzz/cases/generator.hpp"

#include <rapidcheck.h>

#include "fuzz/cases/draw_fields.hpp"
#include "fuzz/cases/neighbours.hpp"
#include "fuzz/cases/priming.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

constexpr int kAttempts = 2000;

// Work is counted in query-key pairs times channels; about 3e9 take a second on one core.
constexpr double kReferenceBudget = 2e7;
constexpr double kHostKernelBudget = 1e9;
constexpr double kGpuKernelBudget = 3e10;
// Elements of all tensors. Building and checking one costs about as much as 30 units of work.
constexpr double kElementBudget = 3e5;
constexpr Index kFewestJudgedRows = 24;

double real(Index value) { return static_cast<double>(value); }

double row_work(const Case& c) {
  constexpr Index kSoftmaxWork = 64;
  return real(c.batch * c.heads) * real(c.kv_len) * real(c.head_dim + c.v_head_dim + kSoftmaxWork) *
         (c.backward ? 3 : 1);
}

// The tokens of all ranks, with their padding. Ulysses pads to blocks only once it has joined the shards.
double slots(const Case& c, Index length, Index block) {
  if (c.mesh == 1) return real(length);
  const ShardPlan plan(length, c.mesh, block, c.shard_order);
  return real(c.exchange == Exchange::kUlysses ? round_up(plan.padded_length(), block)
                                               : c.mesh * plan.block_padded_length());
}

double elements(const Case& c) {
  if (c.op == Op::kRope) return 3 * real(c.batch * c.heads) * real(c.q_len * c.head_dim);
  // What only the kernel touches costs about an eighth as much. Each rank reads all the padded keys, except
  // under Ulysses, and each step of a ring has results for all the padded queries.
  const double queries = slots(c, c.q_len, c.block_q);
  const double keys = slots(c, c.kv_len, c.block_kv);
  const double other_ranks = c.exchange == Exchange::kUlysses ? 0 : real(c.mesh - 1);
  const double steps = c.exchange == Exchange::kRing ? real(c.mesh) : 0;
  const double rows = real(c.batch) * (real(c.heads) * (real(c.q_len) + queries * steps / 8) +
                                       real(c.kv_heads) * keys * (1 + other_ranks / 8));
  const auto pairs = [&](Axes axes) {
    const Shape shape = pair_shape(c, axes);
    return real(shape[0] * shape[1]) * keys * std::max(real(c.q_len), queries / 8);
  };
  return rows * real(c.head_dim + c.v_head_dim) * (c.backward ? 2 : 1) +
         (c.mask == Mask::kNone ? 0 : pairs(c.mask_axes) / 2) +
         (c.bias == Bias::kNone ? 0 : pairs(c.bias_axes));
}

class Budget {
 public:
  Budget(Dice& dice, const Scope& scope)
      : scope_(scope),
        generosity_(dice.weighted<double>({{90, 1}, {9, 4}, {1, 16}})),
        kernel_(scope.declaration.on_gpu ? kGpuKernelBudget : kHostKernelBudget) {}

  // Gives up spare padding first, then batch and heads, then queries, then head dims, and the keys last:
  // length is what reaches the most code. What the reference cannot afford is then met by sampling rows.
  Case fit(Case c) const {
    const bool giant = std::max({c.batch, c.heads, c.q_len, c.kv_len}) >= 1 << 15;
    while (!giant && exceeds(c, 1) && (halve_padding(c) || halve_batch_or_heads(c))) {
    }
    // --where may have fixed the sizes that a giant keeps small.
    while (exceeds(c, giant ? 24 : 8) && (halve_padding(c) || halve_a_size(c) || halve_batch_or_heads(c))) {
    }
    const auto rows =
        std::max(kFewestJudgedRows, static_cast<Index>(generosity_ * kReferenceBudget / row_work(c)));
    // An unsampled row might be all `lowest`, which leaves the gradients without a bound.
    const bool may_sample = c.bias != Bias::kLowest && scope_.condition_on("judged_rows") == nullptr;
    if (c.op == Op::kAttention && rows < c.q_len && may_sample) c.judged_rows = rows;
    // On a mesh, say, the priming call would pad each of many short sequences to a block.
    if (c.primed && scope_.condition_on("primed_by") == nullptr &&
        elements(priming_case(c, scope_.declaration)) > 4 * std::max(kElementBudget, elements(c)))
      c.primed_by = Priming::kValues;
    return canonical(c);
  }

 private:
  bool exceeds(const Case& c, double slack) const {
    const double work = c.op == Op::kRope ? 0 : row_work(c) * real(c.q_len);
    return elements(c) > std::max(slack, generosity_) * kElementBudget ||
           work > kernel_ * generosity_ * slack / 32;
  }

  bool take(Case& c, const Case& smaller) const {
    const Case candidate = canonical(smaller);
    if (candidate == c || !scope_.admits(candidate)) return false;
    c = candidate;
    return true;
  }

  // A block that is far longer than a shard adds nothing else.
  bool halve_padding(Case& c) const {
    Case tighter = c;
    if (c.block_q > 4 * ceil_div(c.q_len, c.mesh)) tighter.block_q /= 2;
    if (c.block_kv > 4 * ceil_div(c.kv_len, c.mesh)) tighter.block_kv /= 2;
    return c.mesh > 1 && take(c, tighter);
  }

  bool halve_batch_or_heads(Case& c) const {
    Case fewer_batches = c;
    Case fewer_heads = c;
    Case smaller_group = c;
    fewer_batches.batch = ceil_div(c.batch, 2);
    fewer_heads.kv_heads = ceil_div(c.kv_heads, 2);
    fewer_heads.heads = fewer_heads.kv_heads * (c.heads / c.kv_heads);
    smaller_group.heads = c.kv_heads * ceil_div(c.heads / c.kv_heads, 2);
    return (c.batch > c.kv_heads && take(c, fewer_batches)) ||
           (c.heads > 2 * c.kv_heads && take(c, smaller_group)) || take(c, fewer_heads) ||
           take(c, fewer_batches) || take(c, smaller_group);
  }

  bool halve_a_size(Case& c) const {
    const OpDeclaration& d = scope_.declaration.of(c.op);
    const auto half = [&](std::string_view field, const SizeSet& set, Index size, Index step = 1) {
      const Index wanted = scope_.with_selected_remainder(field, round_up(ceil_div(size, 2), step), c);
      return set.at_most(std::min(wanted, size)).value_or(size);
    };
    Case fewer_queries = c;
    Case narrower = c;
    Case shorter = c;
    fewer_queries.q_len = shorter.q_len = half("q_len", d.q_lengths, c.q_len, length_step(d, c));
    shorter.kv_len = half("kv_len", d.kv_lengths, c.kv_len, length_step(d, c));
    if (c.q_len == c.kv_len && !scope_.admits(canonical(shorter)))
      shorter.q_len = shorter.kv_len = std::max(shorter.q_len, shorter.kv_len);
    narrower.head_dim = half("head_dim", d.head_dims, c.head_dim);
    narrower.v_head_dim =
        c.v_head_dim == c.head_dim ? narrower.head_dim : half("v_head_dim", d.v_head_dims, c.v_head_dim);
    const bool wide = std::max(c.head_dim, c.v_head_dim) > 256;
    return (c.q_len != c.kv_len && 4 * c.q_len > c.kv_len && take(c, fewer_queries)) ||
           (wide && c.kv_len > 256 && take(c, narrower)) || take(c, shorter);
  }

  const Scope& scope_;
  double generosity_;
  double kernel_;
};

// Some tensors become slices of a larger one, as K and V are of a cache. That adds no work, so it comes last.
Case with_slices(Dice& dice, const Scope& scope, Case c) {
  if (!dice.percent(5)) return c;
  for (View Case::*view : kViewMembers) {
    Case sliced = c;
    sliced.*view = View::kSliced;
    if (c.*view == View::kDense && dice.percent(60) && scope.admits(canonical(sliced))) c = canonical(sliced);
  }
  return c;
}

std::optional<Case> draw_case(const Scope& scope, const rc::Random& random) {
  Dice dice(random);
  const Declaration& declaration = scope.declaration;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Case c;
    c.op = declaration.rope.offered && (!declaration.attention.offered || dice.percent(12)) ? Op::kRope
                                                                                            : Op::kAttention;
    // Where the sizes are fixed, a long sum would be just a plain case.
    if (c.op == Op::kAttention && dice.percent(5) && scope.condition_on("kv_len") == nullptr &&
        scope.condition_on("q_len") == nullptr) {
      draw_long_sum(dice, declaration.attention, c);
    } else {
      draw_shape(dice, declaration.of(c.op), c);
      c = draw_selected(dice, scope, c);
      draw_options(dice, declaration, c);
    }
    c = canonical(draw_selected(dice, scope, c));
    if (scope.admits(c)) return with_slices(dice, scope, Budget(dice, scope).fit(c));
  }
  return std::nullopt;
}

// The scope of the cases that need no other compile than `first` does.
Scope compiled_like(const Case& first, Scope scope) {
  std::vector<std::string> names = scope.declaration.of(first.op).compiles_on;
  names.insert(names.end(), {"op", "backward"});
  for (const std::string& name : names) {
    const Field& field = field_named(name);
    if (!field.matters(first)) continue;
    Condition same{&field, {{field.get(first), field.get(first)}}};
    if (field.fills_a_tensor() && !field.is_default(first)) {
      same.spans.clear();
      for (const std::string_view choice : std::span(field.choices).subspan(1))
        same.spans.push_back({std::string(choice), std::string(choice)});
    }
    scope.where.insert(scope.where.begin(), same);
  }
  return scope;
}

Case draw_sibling(const Case& first, const Scope& scope, uint64_t seed, uint64_t index) {
  const Declaration& declaration = scope.declaration;
  const auto needs_compile = [&](const Case& c) {
    return compile_key(declaration, c) != compile_key(declaration, first);
  };
  const Scope narrowed = compiled_like(first, scope);
  // With its sizes fixed, a case may be unable to afford a mask or a bias.
  const double affordable = std::max(8 * kElementBudget, 2 * elements(first));
  constexpr uint64_t kSiblingAttempts = 16;
  for (uint64_t attempt = 1; attempt <= kSiblingAttempts; ++attempt) {
    std::optional<Case> c = draw_case(narrowed, rc::Random(rc::Random::Key{seed, index, attempt, 0}));
    if (!c) break;
    if (c->primed && needs_compile(priming_case(*c, declaration))) c->primed_by = Priming::kValues;
    if (!needs_compile(*c) && elements(*c) <= affordable && scope.admits(*c)) return *c;
  }
  Case reseeded = first;
  reseeded.seed += static_cast<Index>(index % run_length(declaration));
  return scope.admits(reseeded) ? reseeded : first;
}

}  // namespace

rc::Gen<Case> cases_in(const Scope& scope) {
  return [scope](const rc::Random& random, int /*size*/) {
    const std::optional<Case> drawn = draw_case(scope, random);
    if (!drawn) throw rc::GenerationFailure("no case is both declared and selected");
    return rc::shrinkable::shrinkRecur(
        *drawn, [scope](const Case& c) { return rc::seq::fromContainer(smaller_neighbours(c, scope)); });
  };
}

std::optional<Case> generate_case(const Scope& scope, uint64_t seed, uint64_t index) {
  const uint64_t first_index = index - index % run_length(scope.declaration);
  const std::optional<Case> first = draw_case(scope, rc::Random(rc::Random::Key{seed, first_index, 0, 0}));
  return first && index != first_index ? draw_sibling(*first, scope, seed, index) : first;
}

}  // namespace attncheck
