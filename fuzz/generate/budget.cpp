#include "fuzz/generate/budget.hpp"

#include "fuzz/case/operation.hpp"
#include "fuzz/case/priming.hpp"
#include "reference/shards.hpp"

namespace attncheck {
namespace {

// Work is counted in query-key pairs times channels; about 3e9 take a second on one core.
constexpr double kReferenceBudget = 2e7;
constexpr double kHostKernelBudget = 1e9;
constexpr double kGpuKernelBudget = 3e10;
constexpr Index kFewestJudgedRows = 24;

double real(Index value) { return static_cast<double>(value); }

double row_work(const Case& c) {
  constexpr Index kSoftmaxWork = 64;
  return real(c.batch * c.heads) * real(c.kv_len) * real(c.head_dim + c.v_head_dim + kSoftmaxWork) *
         (c.backward ? 3 : 1);
}

double kernel_work(const Case& c) { return c.op != Op::kAttention ? 0 : row_work(c) * real(c.q_len); }

// The tokens of all ranks, with their padding. Ulysses pads to blocks only once it has joined the shards.
double slots(const Case& c, Index length, Index block) {
  if (c.mesh == 1) return real(length);
  const ShardPlan plan(length, c.mesh, block, c.shard_order);
  return real(c.exchange == Exchange::kUlysses ? round_up(plan.padded_length(), block)
                                               : c.mesh * plan.block_padded_length());
}

bool is_wide(const Case& c) { return std::max(c.head_dim, c.v_head_dim) > 256; }

class Budget {
 public:
  Budget(const Scope& scope, double generosity)
      : scope_(scope),
        generosity_(generosity),
        kernel_(scope.declaration.on_gpu ? kGpuKernelBudget : kHostKernelBudget) {}

  // Gives up spare padding first, then batch and heads, then queries, then head dims, and the keys last:
  // length is what reaches the most code. What the reference cannot afford is then met by sampling rows.
  Case fit(Case c) const {
    const bool oversized = std::max({c.batch, c.heads, c.q_len, c.kv_len}) >= 1 << 15;
    // A plug-in's call costs no more than its size, and the shapes of models bring it many heads.
    const double share = scope_.declaration.in_python || generosity_ > 1 ? 1 : 0.5;
    // Nearly every wide case exceeds its share, so none would be left with grouped heads.
    const auto is_least_wide_group = [&] {
      return is_wide(c) && c.batch == 1 && c.heads == 2 && c.kv_heads == 1;
    };
    while (!oversized && exceeds(c, share) &&
           (halve_padding(c) || (!is_least_wide_group() && halve_batch_or_heads(c)))) {
    }
    // --where may have fixed the sizes that an oversized case keeps small.
    while (exceeds(c, oversized ? 24 : 8) &&
           (halve_padding(c) || halve_a_size(c) || halve_batch_or_heads(c))) {
    }
    return finish(c);
  }

  // Gives up length first, down to a few tiles: its batch and heads are what such a case is for.
  Case fit_large(Case c) const {
    constexpr Index kFewTiles = 512;
    while (elements(c) > 32 * kElementBudget || kernel_work(c) > 6 * kernel_) {
      const bool is_long = std::max(c.q_len, c.kv_len) > kFewTiles;
      if (!halve_padding(c) && !(is_long && halve_a_size(c)) && !halve_batch_or_heads(c) && !halve_a_size(c))
        break;
    }
    return finish(c);
  }

  Case finish(Case c) const {
    constexpr Index kMostTableElements = 9 << 19;
    while (c.table_elements() > kMostTableElements &&
           take(c, with_field(c, field_named("max_position"), ceil_div(c.max_position, 2)))) {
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
    return elements(c) > (generosity_ > 1 ? std::max(slack, generosity_) : slack) * kElementBudget ||
           kernel_work(c) > kernel_ * generosity_ * slack / 32;
  }

  bool take(Case& c, const Case& smaller) const {
    const Case candidate = canonical(smaller);
    if (candidate == c || !scope_.admits(candidate)) return false;
    c = candidate;
    return true;
  }

  // A block that is far longer than a shard adds nothing else, nor do more spare tokens than real ones.
  bool halve_padding(Case& c) const {
    Case fewer_spare = c;
    if (c.spare_tokens > c.batch * std::max(c.q_len, c.kv_len) / 2) fewer_spare.spare_tokens /= 2;
    if (take(c, fewer_spare)) return true;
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
    return (c.q_len != c.kv_len && 4 * c.q_len > c.kv_len && take(c, fewer_queries)) ||
           (is_wide(c) && c.kv_len > 256 && take(c, narrower)) || take(c, shorter);
  }

  const Scope& scope_;
  double generosity_;
  double kernel_;
};

}  // namespace

double elements(const Case& c) {
  if (c.op != Op::kAttention) {
    double count = -2 * real(c.table_elements());  // those have a budget of their own
    for (const Operand& operand : operation_of(c.op).operands())
      count += real(element_count(operand.shape_in(c)));
    return count;
  }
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
  const double spare_rows = real(c.spare_tokens * (c.heads + c.kv_heads));
  return (rows + spare_rows) * real(c.head_dim + c.v_head_dim) * (c.backward ? 2 : 1) +
         (c.is_paged() ? real(c.batch * c.kv_heads * c.page_size * (c.head_dim + c.v_head_dim)) / 8 : 0) +
         (c.key_indices ? pairs(Axes::kBatch) / 2 : 0) +
         (c.mask == Mask::kNone ? 0 : pairs(c.mask_axes) / 2) +
         (c.bias == Bias::kNone ? 0 : pairs(c.bias_axes) * (c.dbias ? 3 : 1));
}

double milliseconds(const Case& c, const Declaration& declaration) {
  // Each head reads its keys once in the reference and once in a CPU kernel, however few its queries are.
  const double reading = row_work(c) * (declaration.on_gpu ? 1e-6 : 1.5e-6);
  const double judging = row_work(c) * real(std::min(c.q_len, kFewestJudgedRows)) * 1e-7;
  const double visible = c.causal && c.q_len == c.kv_len ? 0.5 : 1;
  return elements(c) * 6e-6 + reading + judging +
         kernel_work(c) * visible * (declaration.on_gpu ? 1e-9 : 4e-8);
}

// Beside a framework's or a GPU's own cost for each call, a larger case weighs less.
double model_budget(const Declaration& declaration) {
  return declaration.in_python && !declaration.compiles() ? 110 : declaration.on_gpu ? 70 : 40;
}

Case sampled_to_budget(const Scope& scope, const Case& c) { return Budget(scope, 1).finish(c); }

Case fit_to_budget(Dice& dice, const Scope& scope, const Case& c) {
  return Budget(scope, dice.weighted<double>({{90, 1}, {9, 4}, {1, 16}})).fit(c);
}

Case fit_large_to_budget(const Scope& scope, const Case& c) { return Budget(scope, 1).fit_large(c); }

}  // namespace attncheck
