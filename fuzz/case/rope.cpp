// Rotary position embedding of one tensor, with a table for each head.
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

std::vector<Operand> rope_operands() {
  using Call = attncheck_rope;
  using Row = OperandBuilder;
  const auto table = [](const char* name, size_t place, Tensor<float> RopeProblem::*member) {
    return Row(name, {Dim::kBatch, Dim::kHeads, Dim::kQueries, Dim::kPairs}, place, member,
               &RopeProblem::table_dtype, &Case::table_dtype);
  };
  const Operand x = Row("x", kLikeQ, offsetof(Call, x), &RopeProblem::x).laid_out(&Case::x_view);
  return {x, table("cos", offsetof(Call, cos), &RopeProblem::cos).viewed(&Case::cos_view),
          table("sin", offsetof(Call, sin), &RopeProblem::sin).viewed(&Case::sin_view),
          output_like(x, kOutIndex, offsetof(Call, out))};
}

bool parts_heads(const Case& c, View view) {
  return c.heads > 1 &&
         (view == View::kTransposed || view == View::kPadded || view == View::kBroadcastHeads ||
          view == View::kChannelMajor || (view == View::kFar && c.batch == 1));
}

class Rope : public Operation {
 public:
  std::span<const Operand> operands() const override { return operands_; }
  Layout layout(const Case& /*c*/) const override { return Layout::kBshd; }
  Index terms(const Case& /*c*/) const override { return 1; }

  const char* contradiction(const Case& c) const override {
    if (c.head_dim % 2 != 0) return "RoPE needs an even head_dim";
    if (c.rounding == Rounding::kEager) return "the eager rounding is for op rope-qk";
    return has_elementwise_values(c) ? nullptr : "RoPE's values are normal, offset, outliers, tiny or huge";
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    if (d.merged_heads && parts_heads(c, c.x_view)) return "x_view";
    if (d.merged_heads && parts_heads(c, c.out_view)) return "out_view";
    if (!d.takes_side_type(c, c.table_dtype)) return "table_dtype";
    if (!in_set(d.roundings, c.rounding)) return "rounding";
    return in_set(d.pairings, c.pairing) ? nullptr : "pairing";
  }

  bool is_bounded(const Case& c, size_t output) const override {
    return output == kOutIndex && c.rounding == Rounding::kAny;
  }

 private:
  const std::vector<Operand> operands_ = rope_operands();
};

}  // namespace

const Operation& rope_operation() {
  static const Rope rope;
  return rope;
}

}  // namespace attncheck
