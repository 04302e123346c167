// K and V, and perhaps Q, are 8-bit codes with scales. A code times its scale is exact in float32, so the
// reference has the real values, and quantisation's own noise is no part of a verdict. New keys come
// unquantised, and need not be codes.
#include "fuzz/case/draws.hpp"
#include "fuzz/case/features/serving.hpp"

namespace attncheck {
namespace {

constexpr Stream kScaleStream{35}, kBeyondStream{37};
constexpr int kScaleBits = 12;

bool is_quantised(const Case& c) { return c.kv_dtype.has_value(); }
bool has_kv_scales(const Case& c) { return c.scales != Scales::kNone; }
bool has_q_scale(const Case& c) { return has_kv_scales(c) && c.q_dtype && c.scales_q; }

Shape scale_shape(const Case& c, Index heads, Index rows) {
  return c.scales == Scales::kToken ? Shape{c.batch, heads, rows, 1}
                                    : Shape{1, c.scales == Scales::kHead ? heads : 1, 1, 1};
}

Operand scale_of(const char* name, size_t place, Tensor<float> AttentionProblem::*member) {
  if (member == &AttentionProblem::q_scale) {
    return OperandBuilder(name, kForEachQuery, place, member, DType::kFp32)
        .when(has_q_scale)
        .shaped([](const Case& c) { return scale_shape(c, c.heads, c.q_len); })
        .laid_out(nullptr);
  }
  return OperandBuilder(name, {Dim::kBatch, Dim::kKvHeads, Dim::kKeys, Dim::kNone}, place, member,
                        DType::kFp32)
      .when(has_kv_scales)
      .shaped([](const Case& c) { return scale_shape(c, c.kv_heads, c.kv_len); })
      .laid_out(nullptr);
}

float& scale_at(Tensor<float>& scales, Index b, Index h, Index i) {
  return scales(b, h, scales.rows() > 1 ? i : 0, 0);
}

// The largest value gets a code from a quarter of the largest up, so that neighbouring scales differ.
Tensor<float> draw_scales(const Tensor<float>& values, const Shape& shape, DType type, const Draw& draw,
                          int bits) {
  Tensor<float> scales(shape);
  for_each_row(values.shape(), [&](Index b, Index h, Index i) {
    float& largest = scale_at(scales, b, h, i);
    for (const float value : std::span(values.row(b, h, i), static_cast<size_t>(values.columns())))
      largest = std::max(largest, std::abs(value));
  });
  for_each_row(shape, [&](Index b, Index h, Index i) {
    float& scale = scales(b, h, i, 0);
    const double wanted = (scale > 0 ? std::max(scale, 0x1p-90F) : 1) * (1 + 3 * draw[b][h][i].uniform()) /
                          largest_finite(type);
    int exponent = 0;
    const double fraction = std::frexp(wanted, &exponent);
    scale = static_cast<float>(
        std::ldexp(std::floor(std::ldexp(fraction, bits)), exponent - bits + (bits == 1 ? 1 : 0)));
  });
  return scales;
}

void quantise(Tensor<float>& values, Tensor<float>& scales, DType type) {
  parallel_rows(values.shape(), [&](Index b, Index h, Index i) {
    const float scale = scales.empty() ? 1 : scale_at(scales, b, h, i);
    const std::span row(values.row(b, h, i), static_cast<size_t>(values.columns()));
    for (float& value : row) value /= scale;
    round_in_place(type, row);
    for (float& code : row) code *= scale;
  });
}

// What was drawn, if every correct conversion gives that the same code: it is in range, and not near a tie.
float between_codes(float drawn, float code_value, float scale, DType type) {
  const float code = code_value / scale, further = code + 1.25F * (drawn / scale - code);
  return std::abs(drawn / scale) <= largest_finite(type) && round_to(type, further) == code ? drawn
                                                                                            : code_value;
}

// Some channels go half as far again as the cache's range, unless that is too large for FP16.
void move_beyond_range(std::span<float> row, float scale, const Case& c, DType type, const Draw& draw) {
  const double far = 1.5 * largest_finite(type) * scale;
  for (Index n = 0; n < std::ssize(row) && far <= 5e4; ++n) {
    if (n > 0 && !draw[n].one_in(16)) continue;
    // Correct kernels differ on whether INT8 ends at -127 or -128.
    const bool is_negative = type != DType::kInt8 && row[n] < 0;
    row[n] = round_to(c.dtype, static_cast<float>(is_negative ? -far : far));
  }
}

void unquantise_new_keys(const Case& c, const AttentionProblem& p, const Tensor<float>& drawn,
                         Tensor<float>& values, Tensor<float>& scales, DType type, const Draw& draw) {
  parallel_rows(values.shape(), [&](Index b, Index h, Index n) {
    const Index i = n - (p.kv_len(b) - p.q_len(b));
    if (i < 0 || i >= p.q_len(b)) return;
    const float scale = scales.empty() ? 1 : scale_at(scales, b, h, n);
    const std::span row(values.row(b, h, n), static_cast<size_t>(values.columns()));
    for (Index channel = 0; channel < std::ssize(row); ++channel)
      row[channel] = between_codes(drawn(b, h, n, channel), row[channel], scale, type);
    if (c.new_values == NewValues::kBeyond) move_beyond_range(row, scale, c, type, draw[b][h][i]);
  });
}

using Member = Tensor<float> AttentionProblem::*;
struct Scaled {
  const char* name;
  Member values, scales;
};
constexpr Scaled kQ{"q_scale", &AttentionProblem::q, &AttentionProblem::q_scale},
    kK{"k_scale", &AttentionProblem::k, &AttentionProblem::k_scale},
    kV{"v_scale", &AttentionProblem::v, &AttentionProblem::v_scale};

// The scale that the kernel takes for a row, from the right ones.
using OtherScale = std::function<float(AttentionProblem&, const Scaled&, Index b, Index h, Index i)>;

Mistake rescaled(Statement what, const std::vector<Scaled>& tensors, const OtherScale& other,
                 bool applies = true) {
  const auto change = [=](AttentionProblem& p) {
    for (const Scaled& tensor : tensors) {
      Tensor<float>& values = p.*tensor.values;
      if ((p.*tensor.scales).empty()) continue;
      for_each_row(values.shape(), [&](Index b, Index h, Index i) {
        const float right = scale_at(p.*tensor.scales, b, h, i), taken = other(p, tensor, b, h, i);
        for (float& value : std::span(values.row(b, h, i), static_cast<size_t>(values.columns())))
          value = value / right * taken;
      });
    }
  };
  return {std::move(what), change, applies};
}

// The kernel attends to the new keys after a conversion, which is in units of the cache's scale.
Mistake converted_new_keys(Statement what, const std::function<float(float)>& convert, bool applies) {
  const auto change = [=](AttentionProblem& p) {
    for (const Scaled& tensor : {kK, kV}) {
      Tensor<float>& values = p.*tensor.values;
      for_each_row(values.shape(), [&](Index b, Index h, Index n) {
        if (n < p.kv_len(b) - p.q_len(b)) return;
        const float scale = (p.*tensor.scales).empty() ? 1 : scale_at(p.*tensor.scales, b, h, n);
        for (float& value : std::span(values.row(b, h, n), static_cast<size_t>(values.columns())))
          value = convert(value / scale) * scale;
      });
    }
  };
  return {std::move(what), change, applies};
}

float code_toward_zero(DType type, float value) {
  const float code = round_to(type, value);
  const auto step = static_cast<float>(2 * rounding_error(type, std::abs(code) * 0.999));
  return std::abs(code) > std::abs(value) ? code - std::copysign(step, code) : code;
}

// Reads the cache's bytes as another format's.
void misread_codes(AttentionProblem& p, DType other) {
  for (const Scaled& tensor : {kK, kV}) {
    Tensor<float>& values = p.*tensor.values;
    for_each_row(values.shape(), [&](Index b, Index h, Index i) {
      const float scale = (p.*tensor.scales).empty() ? 1 : scale_at(p.*tensor.scales, b, h, i);
      for (float& value : std::span(values.row(b, h, i), static_cast<size_t>(values.columns()))) {
        float code = value / scale;
        std::byte stored{};
        encode(p.kv_dtype.value_or(other), {&code, 1}, &stored);
        decode(other, &stored, {&code, 1});
        value = std::isfinite(code) ? code * scale : value;
      }
    });
  }
}

class QuantisedFeature : public StorageFeature {
 public:
  QuantisedFeature()
      : StorageFeature(
            {"quantised",
             Kind::kStorage,
             0,
             {{"q_scale", 0, {"scales", "q_dtype"}, {"q_descale"}, "k_scale"},
              {"k_scale", 0, {"scales", "kv_dtype"}, {"k_descale"}},
              {"v_scale", 0, {"scales", "kv_dtype"}, {"v_descale"}, "k_scale"}},
             {FieldBuilder("q_dtype", &Case::q_dtype).attention(),
              FieldBuilder("kv_dtype", &Case::kv_dtype).attention().defaults_to([](const Case& c) {
                return std::string(c.q_dtype ? format_of(*c.q_dtype).name : "plain");
              }),
              FieldBuilder("scales", &Case::scales, {"one", "tensor", "head", "token"})
                  .attention(is_quantised),
              FieldBuilder("scales_q", &Case::scales_q).attention([](const Case& c) {
                return c.q_dtype && has_kv_scales(c);
              })},
             {scale_of("q_scale", offsetof(attncheck_attention, q_scale), &AttentionProblem::q_scale),
              scale_of("k_scale", offsetof(attncheck_attention, k_scale), &AttentionProblem::k_scale),
              scale_of("v_scale", offsetof(attncheck_attention, v_scale), &AttentionProblem::v_scale)},
             {},
             {},
             {},
             {"backward", "mesh"}}) {}

  bool is_used(const Case& c) const override { return is_quantised(c); }
  bool is_declared(const OpDeclaration& d) const override {
    return d.q_dtypes != 0 || d.kv_dtypes != ATTNCHECK_KV_SAME;
  }
  bool is_required(const OpDeclaration& d, const Case& c) const override {
    return (d.kv_dtypes & ATTNCHECK_KV_SAME) == 0 || !in_set(d.plain_dtypes, c.dtype);
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    if (c.q_dtype && !in_set(d.q_dtypes, *c.q_dtype)) return "q_dtype";
    if (!in_set(c.q_dtype ? d.out_dtype : d.plain_dtypes, c.dtype)) return "dtype";
    const bool is_same = c.kv_dtype == c.q_dtype && (d.kv_dtypes & ATTNCHECK_KV_SAME) != 0;
    if (!is_same && !in_set(d.kv_dtypes, c.kv_dtype.value_or(c.dtype))) return "kv_dtype";
    if (has_kv_scales(c) ? !in_set(d.scales << 1, c.scales) : d.scales != 0) return "scales";
    return c.q_dtype && has_kv_scales(c) && c.scales_q != d.scales_q ? "scales_q" : nullptr;
  }

  const char* contradiction(const Case& c) const override {
    return c.q_dtype && !c.kv_dtype ? "a quantised Q needs a quantised K and V" : nullptr;
  }

  void draw(Dice& dice, const OpDeclaration& d, Index chance, Case& c) const override {
    c.scales = d.scales != 0 ? dice.member_of<Scales>(d.scales << 1) : Scales::kNone;
    c.scales_q = d.scales_q;
    // Where new keys are rare, they would hardly ever meet a quantised cache by chance.
    const bool has_rare_new_keys = c.new_keys && !c.appends && !std::has_single_bit(d.kv_storages);
    const Index share = has_rare_new_keys ? 60 : std::max<Index>(chance, 8);
    if (!is_required(d, c) && (c.backward || c.mesh > 1 || !dice.percent(share))) return;
    const uint32_t codes = d.kv_dtypes & ~uint32_t{ATTNCHECK_KV_SAME};
    const bool needs_q = codes == 0 || !in_set(d.plain_dtypes, c.dtype);
    if (d.q_dtypes != 0 && (needs_q || (!c.new_keys && dice.percent(30)))) {
      c.q_dtype = dice.member_of<DType>(d.q_dtypes);
      c.dtype = dice.member_of<DType>(d.out_dtype);
      c.bias_dtype = dice.side_type(d, c.dtype);
    }
    const bool may_be_same = c.q_dtype && (codes != d.kv_dtypes || in_set(codes, *c.q_dtype));
    c.kv_dtype = may_be_same && (codes == 0 || dice.percent(80)) ? c.q_dtype : dice.member_of<DType>(codes);
  }

  void build(const Case& c, AttentionProblem& p) const override {
    p.q_dtype = c.q_dtype;
    p.kv_dtype = c.kv_dtype;
  }

  void adjust_values(const Case& c, AttentionProblem& p) const override {
    const Draw draw(c.seed, kScaleStream);
    // Powers of two keep exact inputs exact, and let new keys have the results' type too.
    const int kept = c.new_keys || draw.one_in(2) ? 1 : kScaleBits;
    Index number = 0;
    for (const Scaled& tensor : {kQ, kK, kV}) {
      const bool is_q = number == 0;
      const std::optional<DType> type = is_q ? c.q_dtype : c.kv_dtype;
      Tensor<float>& values = p.*tensor.values;
      const Draw own = draw[number++];
      if (!type) continue;
      if (is_q ? has_q_scale(c) : has_kv_scales(c))
        p.*tensor.scales =
            draw_scales(values, scale_shape(c, values.heads(), values.rows()), *type, own, kept);
      const Tensor<float> drawn = c.new_keys && c.new_values != NewValues::kCodes ? values : Tensor<float>();
      quantise(values, p.*tensor.scales, *type);
      if (c.new_keys) round_in_place(c.dtype, values.values());
      if (!drawn.empty())
        unquantise_new_keys(c, p, drawn, values, p.*tensor.scales, *type,
                            Draw(c.seed, kBeyondStream)[number]);
    }
  }

  void make_neutral(AttentionProblem& p) const override {
    for (const Scaled& tensor : {kQ, kK, kV}) std::ranges::fill((p.*tensor.scales).values(), 1.0F);
  }

  Mistakes mistakes(const Case& c) const override {
    Mistakes list;
    for (const DType other : {DType::kE4m3, DType::kE5m2, DType::kInt8}) {
      list.push_back({{"codes-misread"_id, format_of(other).name},
                      [=](AttentionProblem& p) { misread_codes(p, other); },
                      other != c.kv_dtype});
    }
    const DType type = c.kv_dtype.value_or(DType::kE4m3);
    list.push_back(converted_new_keys(
        "appended-truncated"_id, [=](float value) { return code_toward_zero(type, value); },
        c.new_values != NewValues::kCodes));
    list.push_back(converted_new_keys(
        {"differs"_id, "new_keys", Statement("is-rounded-to"_id, "E5M2")},
        [](float value) { return round_to(DType::kE5m2, value); }, c.new_keys && type != DType::kE5m2));
    if (!has_kv_scales(c)) return list;
    const auto own = [](AttentionProblem& p, const Scaled& of, auto... at) {
      return scale_at(p.*of.scales, at...);
    };
    const auto add = [&](const char* which, const std::vector<Scaled>& tensors) {
      list.push_back(rescaled({"ignored"_id, which}, tensors, [](auto&&...) { return 1.0F; }));
      list.push_back(
          rescaled({"divides-by"_id, which}, tensors, [=](auto&&... at) { return 1 / own(at...); }));
      list.push_back(rescaled({"applied-twice"_id, which}, tensors,
                              [=](auto&&... at) { return own(at...) * own(at...); }));
      list.push_back(rescaled({"rounded"_id, which}, tensors,
                              [=](auto& p, auto&&... at) { return round_to(p.dtype, own(p, at...)); }));
      list.push_back(rescaled({"cut-to-exponent"_id, which}, tensors,
                              [=](auto&&... at) { return std::exp2(std::logb(own(at...))); }));
      list.push_back(rescaled(
          {"first-repeated"_id, which, "head"}, tensors,
          [=](auto& p, auto& of, Index b, Index, Index i) { return own(p, of, b, 0, i); },
          c.scales != Scales::kTensor));
      list.push_back(rescaled(
          {"first-repeated"_id, which, "token"}, tensors,
          [=](auto& p, auto& of, Index b, Index h, Index) { return own(p, of, b, h, 0); },
          c.scales == Scales::kToken));
    };
    for (const Scaled& tensor : {kK, kV}) add(tensor.name, {tensor});
    add("kv_scales", {kK, kV});
    if (has_q_scale(c)) {
      add(kQ.name, {kQ});
      add("scales", {kQ, kK, kV});
    }
    list.push_back(rescaled("scales-swapped"_id, {kK, kV}, [=](auto& p, const Scaled& of, auto... at) {
      return own(p, of.values == kK.values ? kV : kK, at...);
    }));
    list.push_back(
        rescaled("k-scale-for-v"_id, {kV}, [=](auto& p, auto&, auto... at) { return own(p, kK, at...); }));
    list.push_back(
        rescaled("v-scale-for-k"_id, {kK}, [=](auto& p, auto&, auto... at) { return own(p, kV, at...); }));
    list.push_back(rescaled(
        "k-scale-for-q"_id, {kQ},
        [=](auto& p, auto&, Index b, Index h, Index) { return own(p, kK, b, h / p.group(), 0); },
        has_q_scale(c) && c.scales != Scales::kToken));
    return list;
  }
};

}  // namespace

const Feature& quantised_feature() {
  static const QuantisedFeature feature;
  return feature;
}

}  // namespace attncheck
