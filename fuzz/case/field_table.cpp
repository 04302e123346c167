// The fields of a case, in the order in which they are printed and shrunk. Each feature brings its own.
#include "fuzz/case/feature.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

// JSON readers that hold numbers as doubles keep every integer up to here.
constexpr Index kMaxSeed = (Index{1} << 53) - 1;

constexpr std::initializer_list<Op> kOnQAndK{Op::kAttention, Op::kRopeQk}, kRopes{Op::kRope, Op::kRopeQk};

bool is_given_tables(const Case& c) { return c.angles != Angles::kOwn; }
bool has_mesh(const Case& c) { return c.mesh > 1; }
bool has_backward(const Case& c) { return c.backward; }
bool has_out_view(const Case& c) { return c.out_view != View::kDense; }
bool has_gradient_view(const Case& c) { return c.backward && has_out_view(c); }

bool can_hide_keys(const Case& c) {
  // A key on a shared page may be hidden from one sequence only.
  return c.page_table != Pages::kShared && std::ranges::any_of(features(), [&](const Feature* feature) {
           return feature->kind == Feature::Kind::kVisibility && feature->is_used(c);
         });
}

bool has_displaced_view(const Case& c) {
  return std::ranges::any_of(kViewMembers, [&](View Case::*member) {
    return c.*member == View::kOffset || c.*member == View::kPadded || c.*member == View::kPacked ||
           c.*member == View::kFlush;
  });
}

std::vector<Field> shape_fields() {
  using Row = FieldBuilder;
  return {
      Row("op", &Case::op, {"attention", "rope", "rope-qk", "merge"}).always_written(),
      Row("dtype", &Case::dtype).always_written(),
      Row("batch", &Case::batch).from(1).only_for({Op::kAttention, Op::kRope, Op::kRopeQk}).always_written(),
      Row("heads", &Case::heads).from(1).always_written(),
      Row("kv_heads", &Case::kv_heads)
          .from(1)
          .only_for(kOnQAndK, [](const Case& c) { return c.with_k; })
          .follows(&Case::heads),
      Row("q_len", &Case::q_len).from(1).always_written(),
      Row("kv_len", &Case::kv_len).from(1).attention().follows(&Case::q_len).always_written(),
      Row("head_dim", &Case::head_dim).from(1, kMaxHeadDim).always_written(),
      Row("v_head_dim", &Case::v_head_dim).from(1, kMaxHeadDim).attention().follows(&Case::head_dim),
  };
}

std::vector<Field> call_fields() {
  using Row = FieldBuilder;
  return {
      Row("causal_align", &Case::causal_align, {"top-left", "bottom-right", "per-sequence"})
          .attention([](const Case& c) {
            return c.uses_positions() && (c.q_len != c.kv_len || c.is_per_sequence());
          }),
      Row("top_k", &Case::top_k).from(1).attention([](const Case& c) {
        return c.has_pattern(Mask::kTopK) || c.key_indices;
      }),
      Row("mask_block", &Case::mask_block).from(1).attention([](const Case& c) {
        return c.has_pattern(Mask::kBlocks);
      }),
      Row("mesh", &Case::mesh).from(1, 1024).attention(),
      Row("exchange", &Case::exchange, {"all-gather", "ring", "ulysses"}).attention(has_mesh),
      Row("shard_order", &Case::shard_order, {"contiguous", "zigzag", "striped"}).attention(has_mesh),
      Row("block_q", &Case::block_q).from(1, 4096).attention(has_mesh),
      Row("block_kv", &Case::block_kv).from(1, 4096).attention(has_mesh),
      Row("backward", &Case::backward).only_for(kOnQAndK),
      Row("return_lse", &Case::return_lse).attention(),
      Row("table_dtype", &Case::table_dtype).only_for(kRopes, is_given_tables).follows_dtype(),
      Row("tables", &Case::tables, {"random", "ltx2", "packed"}).only_for(Op::kRope),
      Row("rounding", &Case::rounding, {"bf16-ordered", "single", "any", "eager"})
          .only_for({Op::kRope, Op::kRopeQk, Op::kMerge}, is_given_tables)
          .defaults_to([](const Case& c) {
            return std::string(c.op == Op::kRopeQk ? "any" : c.op == Op::kMerge ? "single" : "bf16-ordered");
          }),
      Row("pairing", &Case::pairing, {"split", "interleaved"}).only_for(kRopes),
  };
}

std::vector<Field> value_fields() {
  using Row = FieldBuilder;
  const FieldBuilder::Choices families{"normal", "offset", "peaked",       "negative", "deep",
                                       "high",   "ties",   "readback",     "sparse",   "aligned",
                                       "edge",   "rising", "falling",      "dominant", "outliers",
                                       "tiny",   "huge",   "shard-levels", "spread",   "row-levels",
                                       "faint",  "zeros",  "key-runs",     "needles",  "two-levels"};
  return {
      Row("values", &Case::values, families).always_written(),
      Row("depth", &Case::depth).from(1).attention([](const Case& c) { return has_depth(c.values); }),
      Row("reversed_channels", &Case::reversed_channels).attention([](const Case& c) {
        return c.values == Values::kTies || c.values == Values::kKeyRuns || c.values == Values::kNeedles;
      }),
      Row("do_values", &Case::do_values, {"normal", "one-hot", "constant", "tiny"})
          .attention(has_backward)
          .defaults_to([](const Case& c) {
            return std::string(c.values == Values::kSparse || c.values == Values::kAligned ? "one-hot"
                                                                                           : "normal");
          }),
      Row("masked_keys", &Case::masked_keys, {"plain", "large", "nan"}).attention(can_hide_keys),
  };
}

std::vector<Field> storage_fields() {
  using Row = FieldBuilder;
  return {
      Row("layout", &Case::layout, {"bhsd", "bshd"}).only_for(kOnQAndK),
      Row("q_view", &Case::q_view).only_for(kOnQAndK, [](const Case& c) { return !c.fused_qkv; }),
      Row("k_view", &Case::k_view).only_for(kOnQAndK, [](const Case& c) { return c.with_k && !c.fused_qkv; }),
      Row("v_view", &Case::v_view).attention(),
      Row("do_view", &Case::do_view).only_for(kOnQAndK, has_backward),
      Row("x_view", &Case::x_view).only_for(Op::kRope),
      Row("cos_view", &Case::cos_view).only_for(kRopes, is_given_tables),
      Row("sin_view", &Case::sin_view).only_for(kRopes, is_given_tables),
      Row("out_view", &Case::out_view).when([](const Case& c) { return !c.in_place; }),
      Row("dense_out", &Case::dense_out).only_for(kOnQAndK, has_out_view),
      Row("dense_k_out", &Case::dense_k_out)
          .only_for(Op::kRopeQk, [](const Case& c) { return c.with_k && has_out_view(c); }),
      Row("dense_dq", &Case::dense_dq).only_for(kOnQAndK, has_gradient_view),
      Row("dense_dk", &Case::dense_dk)
          .only_for(kOnQAndK, [](const Case& c) { return c.with_k && has_gradient_view(c); }),
      Row("dense_dv", &Case::dense_dv).attention(has_gradient_view),
      Row("align", &Case::align).from(1, 256).when(has_displaced_view),
  };
}

std::vector<Field> run_fields() {
  using Row = FieldBuilder;
  const FieldBuilder::Choices primings{"values",   "scale",   "softcap",     "causal",  "window",
                                       "prefix",   "options", "side-inputs", "outputs", "dtype",
                                       "strides",  "batch",   "heads",       "q-len",   "kv-len",
                                       "head-dim", "mesh",    "config",      "views"};
  return {
      Row("judged_rows", &Case::judged_rows).from(1).attention(),
      Row("config", &Case::config).from(0),
      Row("calls", &Case::calls).from(1, 100000),
      Row("primed", &Case::primed),
      Row("primed_by", &Case::primed_by, primings).when([](const Case& c) { return c.primed; }),
      Row("seed", &Case::seed).from(0, kMaxSeed).always_written(),
  };
}

}  // namespace

std::span<const Field> case_fields() {
  static const std::vector<Field> table = [] {
    std::vector<Field> rows = shape_fields();
    for (const Feature* feature : features()) std::ranges::copy(feature->fields, std::back_inserter(rows));
    for (const auto part :
         {rope_qk_fields, merge_fields, call_fields, value_fields, storage_fields, run_fields})
      std::ranges::move(part(), std::back_inserter(rows));
    return rows;
  }();
  return table;
}

}  // namespace attncheck
