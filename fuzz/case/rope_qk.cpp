// RoPE of Q and K, by tables that all heads share or by angles that the kernel forms.
#include "reference/rope_qk.hpp"

#include "fuzz/case/field_builder.hpp"
#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

bool has_k(const Case& c) { return c.with_k; }
bool has_tables(const Case& c) { return c.angles != Angles::kOwn; }
bool has_positions(const Case& c) { return c.positions != Positions::kNone; }

Shape table_shape(const Case& c) {
  if (has_positions(c)) return {1, 1, c.max_position, c.rotary_channels() / 2};
  return {c.shared_tables ? 1 : c.batch, 1, c.q_len, c.rotary_channels() / 2};
}

Operand positions_operand() {
  return {.name = "positions",
          .dims = {Dim::kBatch, Dim::kNone, Dim::kNone, Dim::kQueries},
          .place = offsetof(attncheck_rope_qk, positions),
          .is_used = has_positions,
          .type = DType::kInt64,
          .get =
              [](AnyProblem any) {
                const Tensor<int64_t>& positions = std::get<const RopeQkProblem*>(any)->positions;
                return OperandValues{positions.shape(), DType::kInt64, positions.values().data()};
              },
          .set =
              [](AnyMutableProblem any, const OperandValues& values) {
                Tensor<int64_t>& positions = std::get<RopeQkProblem*>(any)->positions;
                positions = Tensor<int64_t>(values.shape);
                std::copy_n(static_cast<const int64_t*>(values.data), element_count(values.shape),
                            positions.values().begin());
              }};
}

std::vector<Operand> rope_qk_operands() {
  using Call = attncheck_rope_qk;
  using Problem = RopeQkProblem;
  using Row = OperandBuilder;
  const auto table = [](const char* name, size_t place, Tensor<float> Problem::*member, View Case::*view) {
    Operand row = Row(name, {Dim::kBatch, Dim::kNone, Dim::kQueries, Dim::kPairs}, place, member,
                      &Problem::table_dtype, &Case::table_dtype)
                      .when(has_tables)
                      .viewed(view);
    row.own_shape = table_shape;
    return row;
  };
  const Operand q = Row("q", kLikeQ, offsetof(Call, q), &Problem::q).laid_out(&Case::q_view);
  const Operand k = Row("k", kLikeK, offsetof(Call, k), &Problem::k).when(has_k).laid_out(&Case::k_view);
  const Operand dq_out =
      Row("dq_out", kLikeQ, offsetof(Call, dq_out), &Problem::dq_out).in_backward().laid_out(&Case::do_view);
  const Operand dk_out = Row("dk_out", kLikeK, offsetof(Call, dk_out), &Problem::dk_out)
                             .when(has_k)
                             .in_backward()
                             .laid_out(&Case::do_view);
  return {q,
          k,
          positions_operand(),
          table("cos", offsetof(Call, cos), &Problem::cos, &Case::cos_view),
          table("sin", offsetof(Call, sin), &Problem::sin, &Case::sin_view),
          dq_out,
          dk_out,
          output_like(q, kQOutIndex, offsetof(Call, q_out), &Case::dense_out),
          output_like(k, kKOutIndex, offsetof(Call, k_out), &Case::dense_k_out),
          output_like(dq_out, kDqIndex, offsetof(Call, dq), &Case::dense_dq),
          output_like(dk_out, kDkIndex, offsetof(Call, dk), &Case::dense_dk)};
}

Field rotary_dim_field() {
  Field field = FieldBuilder("rotary_dim", &Case::head_dim)
                    .from(2, kMaxHeadDim)
                    .only_for(Op::kRopeQk)
                    .follows(&Case::head_dim);
  field.get = [](const Case& c) { return c.rotary_channels(); };
  field.assign = [](Case& c, const FieldValue& value) {
    c.rotary_dim =
        std::get<Index>(value) == c.head_dim ? std::nullopt : std::optional(std::get<Index>(value));
  };
  return field;
}

bool has_broadcast_input(const Case& c) {
  return is_broadcast(c.q_view) || is_broadcast(c.k_view) || is_broadcast(c.do_view);
}

template <uint32_t kForm>
bool takes(const OpDeclaration& d) {
  return (d.forms & kForm) != 0;
}

class RopeQk : public Operation {
 public:
  std::span<const Operand> operands() const override { return operands_; }
  Layout layout(const Case& c) const override { return c.layout; }
  Index terms(const Case& /*c*/) const override { return 1; }

  const char* contradiction(const Case& c) const override {
    if (c.heads % c.kv_heads != 0) return "heads must be a multiple of kv_heads";
    if (c.rotary_channels() > c.head_dim) return "rotary_dim must be at most head_dim";
    if (c.rotary_channels() % 2 != 0) return "RoPE needs an even rotary_dim, which is head_dim by default";
    if (c.in_place && has_broadcast_input(c)) return "a broadcast view cannot be rotated in place";
    return has_elementwise_values(c) ? nullptr : "RoPE's values are normal, offset, outliers, tiny or huge";
  }

  const char* undeclared_field(const OpDeclaration& d, const Case& c) const override {
    const auto lacks = [&](uint32_t form) { return (d.forms & form) == 0; };
    if (lacks(c.with_k ? ATTNCHECK_ROPE_Q_AND_K : ATTNCHECK_ROPE_Q_ALONE)) return "with_k";
    if (lacks(has_positions(c) ? ATTNCHECK_ROPE_POSITIONS : ATTNCHECK_ROPE_COUNTED)) return "positions";
    if (lacks(has_tables(c) ? ATTNCHECK_ROPE_TABLES : ATTNCHECK_ROPE_THETA)) return "angles";
    if (lacks(c.in_place ? ATTNCHECK_ROPE_IN_PLACE : ATTNCHECK_ROPE_OUT_OF_PLACE)) return "in_place";
    if (c.rotary_dim && lacks(ATTNCHECK_ROPE_PARTIAL)) return "rotary_dim";
    if (c.fused_qkv && (!takes_slices(d) || c.head_dim * element_bytes(c.dtype) % d.align != 0))
      return "fused_qkv";
    if (c.backward && !d.backward) return "backward";
    if (!in_set(d.layouts, c.layout)) return "layout";
    if (has_tables(c) && !d.takes_side_type(c, c.table_dtype)) return "table_dtype";
    if (has_tables(c) && !in_set(d.roundings, c.rounding)) return "rounding";
    return in_set(d.pairings, c.pairing) ? nullptr : "pairing";
  }

  bool is_bounded(const Case& c, size_t output) const override {
    const auto row = std::ranges::find(operands_, output, &Operand::output);
    return row != operands_.end() && element_count(row->shape_in(c)) > 0 &&
           (c.rounding == Rounding::kAny || is_gradient(output));
  }

  void fit(Case& c) const override {
    if (c.rotary_dim >= c.head_dim) c.rotary_dim.reset();
  }

  void take_conventions(const OpDeclaration& d, Case& c) const override {
    c.with_k = c.with_k && takes<ATTNCHECK_ROPE_Q_AND_K>(d);
    c.in_place = c.in_place ? takes<ATTNCHECK_ROPE_IN_PLACE>(d) : !takes<ATTNCHECK_ROPE_OUT_OF_PLACE>(d);
    c = canonical(c);
  }

  void vary(Priming priming, Case& c) const override {
    if (priming == Priming::kOptions) c.theta = c.theta == 10'000 ? 500'000 : 10'000;
    if (priming == Priming::kSideInputs) c.max_position = ceil_div(c.max_position, 2);
    if (priming == Priming::kHeadDim && c.rotary_dim > 2) *c.rotary_dim -= 2;
  }

  std::vector<Capability> capabilities() const override {
    constexpr Op kOp = Op::kRopeQk;
    return {
        type_capability("rope-qk-bf16", kOp, DType::kBf16),
        type_capability("rope-qk-fp16", kOp, DType::kFp16),
        type_capability("rope-qk-fp32", kOp, DType::kFp32),
        {"rope-qk-backward", kOp, [](const Case& c) { return c.backward; },
         [](const OpDeclaration& d) { return d.backward; }},
        {"rope-qk-gqa", kOp, [](const Case& c) { return c.kv_heads != c.heads; },
         takes<ATTNCHECK_ROPE_Q_AND_K>},
        {"rope-qk-positions", kOp, has_positions, takes<ATTNCHECK_ROPE_POSITIONS>},
        {"rope-qk-theta", kOp, std::not_fn(has_tables), takes<ATTNCHECK_ROPE_THETA>},
        {"rope-qk-partial", kOp, [](const Case& c) { return c.rotary_dim.has_value(); },
         [](const OpDeclaration& d) { return takes<ATTNCHECK_ROPE_PARTIAL>(d) && d.head_dims.at_least(3); }},
        {"rope-qk-in_place", kOp, [](const Case& c) { return c.in_place; }, takes<ATTNCHECK_ROPE_IN_PLACE>},
        {"rope-qk-interleaved", kOp, [](const Case& c) { return c.pairing == Pairing::kInterleaved; },
         [](const OpDeclaration& d) { return in_set(d.pairings, Pairing::kInterleaved); }},
        {"rope-qk-strided", kOp, [](const Case& c) { return uses_strides(c) || c.fused_qkv; },
         declares_strides},
    };
  }

 private:
  static bool takes_slices(const OpDeclaration& d) {
    return std::min(d.level_of(&Case::q_view), d.level_of(&Case::k_view)) >= ATTNCHECK_STRIDED_OUTER;
  }

  const std::vector<Operand> operands_ = rope_qk_operands();
};

}  // namespace

std::vector<Field> rope_qk_fields() {
  using Row = FieldBuilder;
  constexpr Op kOp = Op::kRopeQk;
  // Float32 holds every position up to here.
  constexpr Index kMostPositions = Index{1} << 24;
  return {
      Row("with_k", &Case::with_k).only_for(kOp),
      rotary_dim_field(),
      Row("positions", &Case::positions, {"none", "counting", "offset", "packed", "shuffled", "random"})
          .only_for(kOp),
      Row("max_position", &Case::max_position)
          .from(1, kMostPositions)
          .only_for(kOp, has_positions)
          .follows(&Case::q_len),
      Row("angles", &Case::angles, {"random", "model", "scaled", "own"}).only_for(kOp),
      Row("theta", &Case::theta)
          .from(2)
          .only_for(kOp, [](const Case& c) { return c.angles != Angles::kRandom; }),
      Row("shared_tables", &Case::shared_tables)
          .only_for(kOp, [](const Case& c) { return has_tables(c) && !has_positions(c) && c.batch > 1; }),
      Row("in_place", &Case::in_place).only_for(kOp),
      Row("fused_qkv", &Case::fused_qkv).only_for(kOp, has_k),
  };
}

const Operation& rope_qk_operation() {
  static const RopeQk rope;
  return rope;
}

}  // namespace attncheck
