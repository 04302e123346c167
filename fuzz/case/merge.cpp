// Merging two partial results of attention.
#include "reference/merge.hpp"

#include "fuzz/case/field_builder.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

bool has_empty_sides(const Case& c) { return c.empty_sides != EmptySides::kNone; }

std::vector<Operand> merge_operands() {
  using Call = attncheck_merge;
  using Problem = MergeProblem;
  using Row = OperandBuilder;
  const auto lse = [](const char* name, size_t place, Tensor<float> Problem::*member) {
    return Operand{.name = name,
                   .dims = kForEachQuery,
                   .place = place,
                   .type = DType::kFp32,
                   .get = [=](AnyProblem any) {
                     const Tensor<float>& values = std::get<const Problem*>(any)->*member;
                     return OperandValues{values.shape(), DType::kFp32, values.values().data()};
                   }};
  };
  const Operand out_a = Row("out_a", kLikeQ, offsetof(Call, out_a), &Problem::out_a).laid_out(&Case::a_view);
  const Operand lse_a = lse("lse_a", offsetof(Call, lse_a), &Problem::lse_a);
  return {out_a,
          lse_a,
          Row("out_b", kLikeQ, offsetof(Call, out_b), &Problem::out_b).laid_out(&Case::b_view),
          lse("lse_b", offsetof(Call, lse_b), &Problem::lse_b),
          output_like(out_a, kOutIndex, offsetof(Call, out)),
          output_like(lse_a, kLseIndex, offsetof(Call, lse))};
}

class Merge : public Operation {
 public:
  std::span<const Operand> operands() const override { return operands_; }
  Layout layout(const Case& /*c*/) const override { return Layout::kBshd; }
  Index terms(const Case& /*c*/) const override { return 1; }
  bool is_bounded(const Case& /*c*/, size_t output) const override {
    return output == kOutIndex || output == kLseIndex;
  }

  const char* contradiction(const Case& c) const override {
    if (c.batch != 1) return "a merge has packed tokens, and no batch";
    if (c.rounding != Rounding::kSingle && c.rounding != Rounding::kAny)
      return "a merge's rounding is single or any";
    if (c.empty_out != EmptyOut::kFinite && (is_broadcast(c.a_view) || is_broadcast(c.b_view)))
      return "in a broadcast view, an empty side's out cannot differ from the others";
    return has_elementwise_values(c) ? nullptr
                                     : "a merge's values are normal, offset, outliers, tiny or huge";
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    if (static_cast<uint32_t>(c.lse_base) != d.lse_base) return "lse_base";
    if (c.empty_lse == EmptyMark::kPlusInf && d.empty_lse != ATTNCHECK_EMPTY_LSE_PLUS_INF) return "empty_lse";
    if (c.empty_out == EmptyOut::kNan && !d.has(ATTNCHECK_ANY_UNUSED_KEYS)) return "empty_out";
    return in_set(d.roundings, c.rounding) ? nullptr : "rounding";
  }

  void take_conventions(const OpDeclaration& d, Case& c) const override {
    c.lse_base = static_cast<LseBase>(d.lse_base);
  }

  std::vector<Capability> capabilities() const override {
    constexpr Op kOp = Op::kMerge;
    constexpr auto kAlways = [](const OpDeclaration&) { return true; };
    return {
        type_capability("merge-bf16", kOp, DType::kBf16),
        type_capability("merge-fp16", kOp, DType::kFp16),
        type_capability("merge-fp32", kOp, DType::kFp32),
        {"merge-empty-side", kOp, has_empty_sides, kAlways},
        {"merge-both-empty", kOp, [](const Case& c) { return c.empty_sides == EmptySides::kBoth; }, kAlways},
        {"merge-plus-inf", kOp, [](const Case& c) { return c.empty_lse == EmptyMark::kPlusInf; },
         [](const OpDeclaration& d) { return d.empty_lse == ATTNCHECK_EMPTY_LSE_PLUS_INF; }},
        {"merge-nan-when-empty", kOp, [](const Case& c) { return c.empty_out == EmptyOut::kNan; },
         [](const OpDeclaration& d) { return d.has(ATTNCHECK_ANY_UNUSED_KEYS); }},
        {"merge-large-lse", kOp, [](const Case& c) { return c.lse_values >= LseValues::kShifted; }, kAlways},
        {"merge-strided", kOp, uses_strides, declares_strides},
    };
  }

 private:
  const std::vector<Operand> operands_ = merge_operands();
};

}  // namespace

std::vector<Field> merge_fields() {
  using Row = FieldBuilder;
  constexpr Op kOp = Op::kMerge;
  return {
      Row("lse_base", &Case::lse_base, {"e", "two"}).only_for(kOp),
      Row("lse_values", &Case::lse_values, {"normal", "equal", "apart", "shifted", "far-apart"})
          .only_for(kOp),
      Row("empty_sides", &Case::empty_sides, {"none", "a", "b", "either", "both"}).only_for(kOp),
      Row("empty_lse", &Case::empty_lse, {"-inf", "+inf"}).only_for(kOp, has_empty_sides),
      Row("empty_out", &Case::empty_out, {"finite", "zero", "nan"}).only_for(kOp, has_empty_sides),
      Row("a_view", &Case::a_view).only_for(kOp),
      Row("b_view", &Case::b_view).only_for(kOp),
  };
}

const Operation& merge_operation() {
  static const Merge merge;
  return merge;
}

}  // namespace attncheck
