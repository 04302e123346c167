// Names, ranges and defaults of the case fields. A default, once released, never changes.
#include <utility>

#include "reference/fields.hpp"

namespace attncheck {
namespace {

using Names = std::vector<std::string_view>;
using Condition = bool (*)(const Case&);

constexpr Index kMaxLength = (Index{1} << 31) - 1;
// JSON readers that hold numbers as doubles keep every integer up to here.
constexpr Index kMaxSeed = (Index{1} << 53) - 1;

// Each list follows its enum's order.
Names names_of(Op) { return {"attention", "rope"}; }
Names names_of(DType) { return {"bf16", "fp16", "fp32"}; }
Names names_of(CausalAlign) { return {"top-left", "bottom-right"}; }
Names names_of(Layout) { return {"bhsd", "bshd"}; }
Names names_of(Rounding) { return {"bf16-ordered", "single", "any"}; }
Names names_of(Pairing) { return {"split", "interleaved"}; }
Names names_of(Exchange) { return {"all-gather", "ring", "ulysses"}; }
Names names_of(ShardOrder) { return {"contiguous", "zigzag", "striped"}; }
Names names_of(Segments) { return {"none", "even", "packed", "shuffled", "scattered", "cross"}; }
Names names_of(KvLens) { return {"none", "full", "short", "random", "zero"}; }
Names names_of(Mask) {
  return {"none", "all", "random", "top-k", "blocks", "left-pad", "rows", "right-pad", "band", "holes"};
}
Names names_of(Bias) { return {"none", "normal", "large", "shifted", "minus-inf", "lowest"}; }
Names names_of(Alibi) { return {"none", "standard", "random"}; }
Names names_of(Axes) { return {"none", "batch", "heads", "both"}; }
Names names_of(MaskedKeys) { return {"plain", "large", "nan"}; }
Names names_of(Tables) { return {"random", "ltx2", "packed"}; }
Names names_of(DoValues) { return {"normal", "one-hot", "constant", "tiny"}; }
Names names_of(Values) {
  return {"normal", "offset",       "peaked", "negative",   "deep",    "high",     "ties",     "readback",
          "sparse", "aligned",      "edge",   "rising",     "falling", "dominant", "outliers", "tiny",
          "huge",   "shard-levels", "spread", "row-levels", "faint",   "zeros",    "key-runs"};
}
Names names_of(View) {
  return {"dense",  "fenced",        "offset",          "transposed",      "padded",
          "packed", "far",           "broadcast-batch", "broadcast-heads", "broadcast-rows",
          "spaced", "channel-major", "flush",           "sliced"};
}
Names names_of(Priming) {
  return {"values", "scale",   "softcap", "causal", "window", "prefix", "options",  "side-inputs", "outputs",
          "dtype",  "strides", "batch",   "heads",  "q-len",  "kv-len", "head-dim", "mesh",        "config"};
}

class Entry {
 public:
  template <class T>
  Entry(std::string_view name, T Case::*member) {
    field_.name = name;
    bind(member);
    field_.fallback = [value = field_.get(Case{})](const Case&) { return value; };
  }

  Entry& from(Index least, Index most = kMaxLength) {
    field_.least = least;
    field_.most = most;
    return *this;
  }
  Entry& attention(Condition condition = nullptr) { return only_for(Op::kAttention).when(condition); }
  Entry& rope() { return only_for(Op::kRope); }
  Entry& when(Condition condition) {
    field_.condition = condition;
    return *this;
  }
  Entry& always_written() {
    field_.always_written = true;
    return *this;
  }
  Entry& defaults_to(std::function<FieldValue(const Case&)> fallback) {
    field_.fallback = std::move(fallback);
    return *this;
  }
  template <class T>
  Entry& follows(T Case::*leader) {
    return defaults_to(Entry("", leader).field_.get);
  }

  operator Field() const { return field_; }  // NOLINT(google-explicit-constructor)

 private:
  Entry& only_for(Op op) {
    field_.only_for = op;
    return *this;
  }

  template <class T>
  static constexpr Field::Kind kind_of() {
    if (std::is_same_v<T, bool>) return Field::Kind::kFlag;
    return std::is_same_v<T, Index> ? Field::Kind::kInteger : Field::Kind::kNumber;
  }

  template <class T>
  void bind(T Case::*member) {
    if constexpr (std::is_enum_v<T>) {
      const Names names = field_.choices = names_of(T{});
      field_.kind = Field::Kind::kChoice;
      field_.get = [=](const Case& c) { return std::string(names[static_cast<size_t>(c.*member)]); };
      field_.assign = [=](Case& c, const FieldValue& value) {
        c.*member = static_cast<T>(std::ranges::find(names, std::get<std::string>(value)) - names.begin());
      };
    } else {
      field_.kind = kind_of<T>();
      field_.get = [=](const Case& c) { return c.*member; };
      field_.assign = [=](Case& c, const FieldValue& value) { c.*member = std::get<T>(value); };
    }
  }

  template <class T>
  void bind(std::optional<T> Case::*member) {
    field_.kind = kind_of<T>();
    field_.nullable = true;
    field_.get = [=](const Case& c) { return c.*member ? FieldValue(*(c.*member)) : FieldValue(); };
    field_.assign = [=](Case& c, const FieldValue& value) {
      c.*member = std::holds_alternative<T>(value) ? std::optional(std::get<T>(value)) : std::nullopt;
    };
  }

  Field field_;
};

bool has_mask(const Case& c) { return c.mask != Mask::kNone; }
bool has_bias(const Case& c) { return c.bias != Bias::kNone; }
bool has_mesh(const Case& c) { return c.mesh > 1; }
bool has_backward(const Case& c) { return c.backward; }
bool can_hide_keys(const Case& c) {
  return c.causal || c.has_window() || c.segments != Segments::kNone || c.kv_lens != KvLens::kNone ||
         has_mask(c);
}
bool has_displaced_view(const Case& c) {
  return std::ranges::any_of(kViewMembers, [&](View Case::*member) {
    return c.*member == View::kOffset || c.*member == View::kPadded || c.*member == View::kPacked ||
           c.*member == View::kFlush;
  });
}

std::vector<Field> make_fields() {
  return {
      Entry("op", &Case::op).always_written(),
      Entry("dtype", &Case::dtype).always_written(),
      Entry("batch", &Case::batch).from(1).always_written(),
      Entry("heads", &Case::heads).from(1).always_written(),
      Entry("kv_heads", &Case::kv_heads).from(1).attention().follows(&Case::heads),
      Entry("q_len", &Case::q_len).from(1).always_written(),
      Entry("kv_len", &Case::kv_len).from(1).attention().follows(&Case::q_len).always_written(),
      Entry("head_dim", &Case::head_dim).from(1, kMaxHeadDim).always_written(),
      Entry("v_head_dim", &Case::v_head_dim).from(1, kMaxHeadDim).attention().follows(&Case::head_dim),
      Entry("scale", &Case::scale).attention(),
      Entry("softcap", &Case::softcap).attention(),
      Entry("causal", &Case::causal).attention(),
      Entry("prefix", &Case::prefix).from(0).attention([](const Case& c) { return c.causal; }),
      Entry("window_left", &Case::window_left).from(0).attention(),
      Entry("window_right", &Case::window_right).from(0).attention(),
      Entry("alibi", &Case::alibi).attention(),
      Entry("causal_align", &Case::causal_align).attention([](const Case& c) {
        return c.uses_positions() && c.q_len != c.kv_len;
      }),
      Entry("segments", &Case::segments).attention(),
      Entry("segment_len", &Case::segment_len).from(1).attention([](const Case& c) {
        return c.segments != Segments::kNone && c.segments != Segments::kScattered;
      }),
      Entry("kv_lens", &Case::kv_lens).attention(),
      Entry("mask", &Case::mask).attention(),
      Entry("mask_axes", &Case::mask_axes).attention(has_mask),
      Entry("bias", &Case::bias).attention(),
      Entry("bias_mask", &Case::bias_mask).attention([](const Case& c) { return hides_keys(c.bias); }),
      Entry("top_k", &Case::top_k).from(1).attention([](const Case& c) {
        return c.has_pattern(Mask::kTopK);
      }),
      Entry("mask_block", &Case::mask_block).from(1).attention([](const Case& c) {
        return c.has_pattern(Mask::kBlocks);
      }),
      Entry("bias_axes", &Case::bias_axes).attention(has_bias),
      Entry("bias_dtype", &Case::bias_dtype).attention(has_bias).follows(&Case::dtype),
      Entry("mesh", &Case::mesh).from(1, 1024).attention(),
      Entry("exchange", &Case::exchange).attention(has_mesh),
      Entry("shard_order", &Case::shard_order).attention(has_mesh),
      Entry("block_q", &Case::block_q).from(1, 4096).attention(has_mesh),
      Entry("block_kv", &Case::block_kv).from(1, 4096).attention(has_mesh),
      Entry("backward", &Case::backward).attention(),
      Entry("return_lse", &Case::return_lse).attention(),
      Entry("table_dtype", &Case::table_dtype).rope().follows(&Case::dtype),
      Entry("tables", &Case::tables).rope(),
      Entry("rounding", &Case::rounding).rope(),
      Entry("pairing", &Case::pairing).rope(),
      Entry("values", &Case::values).always_written(),
      Entry("depth", &Case::depth).from(1).attention([](const Case& c) { return has_depth(c.values); }),
      Entry("do_values", &Case::do_values).attention(has_backward).defaults_to([](const Case& c) {
        return std::string(c.values == Values::kSparse || c.values == Values::kAligned ? "one-hot"
                                                                                       : "normal");
      }),
      Entry("masked_keys", &Case::masked_keys).attention(can_hide_keys),
      Entry("layout", &Case::layout).attention(),
      Entry("q_view", &Case::q_view).attention(),
      Entry("k_view", &Case::k_view).attention(),
      Entry("v_view", &Case::v_view).attention(),
      Entry("do_view", &Case::do_view).attention(has_backward),
      Entry("mask_view", &Case::mask_view).attention(has_mask),
      Entry("bias_view", &Case::bias_view).attention(has_bias),
      Entry("x_view", &Case::x_view).rope(),
      Entry("cos_view", &Case::cos_view).rope(),
      Entry("sin_view", &Case::sin_view).rope(),
      Entry("out_view", &Case::out_view),
      Entry("align", &Case::align).from(1, 256).when(has_displaced_view),
      Entry("judged_rows", &Case::judged_rows).from(1).attention(),
      Entry("config", &Case::config).from(0),
      Entry("calls", &Case::calls).from(1, 100000),
      Entry("primed", &Case::primed),
      Entry("primed_by", &Case::primed_by).when([](const Case& c) { return c.primed; }),
      Entry("seed", &Case::seed).from(0, kMaxSeed).always_written(),
  };
}

}  // namespace

std::span<const Field> case_fields() {
  static const std::vector<Field> fields = make_fields();
  return fields;
}

}  // namespace attncheck
