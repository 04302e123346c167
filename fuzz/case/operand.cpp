#include "fuzz/case/operand.hpp"

namespace attncheck {
namespace {

Index size_of(Dim dim, const Case& c) {
  switch (dim) {
    case Dim::kBatch: return c.batch;
    case Dim::kHeads: return c.heads;
    case Dim::kKvHeads: return c.kv_heads;
    case Dim::kQueries: return c.q_len;
    case Dim::kKeys: return c.kv_len;
    case Dim::kChannels: return c.head_dim;
    case Dim::kValueChannels: return c.v_head_dim;
    case Dim::kPairs: return c.head_dim / 2;
    case Dim::kNone: break;
  }
  return 1;
}

}  // namespace

Shape pair_shape(const Case& c, Axes axes) {
  const bool batch = axes == Axes::kBatch || axes == Axes::kBoth;
  const bool heads = axes == Axes::kHeads || axes == Axes::kBoth;
  return {batch ? c.batch : 1, heads ? c.heads : 1, c.q_len, c.kv_len};
}

Shape Operand::shape_in(const Case& c) const {
  if ((pass == Pass::kBackward && !c.backward) || (is_used != nullptr && !is_used(c))) return {};
  if (own_shape != nullptr) return own_shape(c);
  return own_axes != nullptr ? pair_shape(c, c.*own_axes) : whole_shape(c);
}

Shape Operand::whole_shape(const Case& c) const {
  return {size_of(dims[0], c), size_of(dims[1], c), size_of(dims[2], c), size_of(dims[3], c)};
}

DType Operand::type_in(const Case& c) const {
  const DType* const fixed = std::get_if<DType>(&type);
  return fixed != nullptr ? *fixed : c.*std::get<DType Case::*>(type);
}

View Operand::view_in(const Case& c) const {
  return view == nullptr || (stays_dense != nullptr && c.*stays_dense) ? View::kDense : c.*view;
}

OperandBuilder::OperandBuilder(size_t output, size_t place, std::variant<DType, DType Case::*> type)
    : operand_{.name = kOutputs[output].name,
               .dims = kOutputs[output].dims,
               .place = place,
               .pass = kOutputs[output].pass,
               .output = output,
               .type = type} {
  operand_.get = [output](AnyProblem any) {
    const Output::Form form = kOutputs[output].form(*std::get<const AttentionProblem*>(any));
    return OperandValues{form.shape, form.type};
  };
}

OperandBuilder::OperandBuilder(const char* name, Dims dims, size_t place,
                               std::variant<DType, DType Case::*> type)
    : operand_{.name = name,
               .dims = dims,
               .place = place,
               .is_used = [](const Case&) { return false; },
               .type = type,
               .get = [](AnyProblem) { return OperandValues{}; },
               .set = [](AnyMutableProblem, const OperandValues&) {}} {}

OperandBuilder& OperandBuilder::shaped(Shape (*own_shape)(const Case&)) {
  operand_.own_shape = own_shape;
  return *this;
}

Operand output_like(Operand input, size_t output, size_t place, bool Case::*stays_dense) {
  input.name = kOutputNames[output];
  input.place = place;
  input.output = output;
  if (input.view != nullptr) input.view = &Case::out_view;
  input.stays_dense = stays_dense;
  input.set = {};
  return input;
}

OperandBuilder& OperandBuilder::when(bool (*is_used)(const Case&)) {
  operand_.is_used = is_used;
  return *this;
}

OperandBuilder& OperandBuilder::wanted_by(bool AttentionProblem::*flag) {
  operand_.set = [=](AnyMutableProblem any, const OperandValues& values) {
    std::get<AttentionProblem*>(any)->*flag = !values.empty();
  };
  return *this;
}

OperandBuilder& OperandBuilder::in_backward() {
  operand_.pass = Pass::kBackward;
  return *this;
}

OperandBuilder& OperandBuilder::shared_but_for(Axes Case::*own_axes) {
  operand_.own_axes = own_axes;
  return *this;
}

OperandBuilder& OperandBuilder::viewed(View Case::*view) {
  operand_.view = view;
  return *this;
}

OperandBuilder& OperandBuilder::laid_out(View Case::*view) {
  operand_.follows_layout = true;
  return viewed(view);
}

OperandBuilder& OperandBuilder::in_out_view_unless(bool Case::*stays_dense) {
  operand_.stays_dense = stays_dense;
  return laid_out(&Case::out_view);
}

}  // namespace attncheck
