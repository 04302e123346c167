// The tensors and the scalar options of a call. Staging, export, memory estimates and the Python package all
// loop over these rows.
#pragma once

#include <attncheck/plugin.h>

#include "fuzz/case/fields.hpp"

namespace attncheck {

struct RopeQkProblem;
struct MergeProblem;
using AnyProblem =
    std::variant<const AttentionProblem*, const RopeProblem*, const RopeQkProblem*, const MergeProblem*>;
using AnyMutableProblem = std::variant<AttentionProblem*, RopeProblem*, RopeQkProblem*, MergeProblem*>;

// A dense tensor of a problem. An output has no data, and a tensor that is not used has no elements.
struct OperandValues {
  Shape shape{};
  DType type = DType::kFp32;
  const void* data = nullptr;  // floats for every floating-point type

  bool empty() const { return element_count(shape) == 0; }
};

struct Operand {
  const char* name;
  Dims dims;
  size_t place;  // the offset of its attncheck_tensor in the call
  Pass pass = Pass::kForward;
  std::optional<size_t> output{};  // its index in kOutputs

  bool (*is_used)(const Case&) = nullptr;  // otherwise always
  std::variant<DType, DType Case::*> type = &Case::dtype;
  Axes Case::*own_axes = nullptr;             // if batch rows or heads may share it
  Shape (*own_shape)(const Case&) = nullptr;  // if other axes may be shared
  View Case::*view = nullptr;                 // otherwise dense
  bool Case::*stays_dense = nullptr;          // if it shares its view with other outputs
  bool follows_layout = false;

  std::function<OperandValues(AnyProblem)> get{};
  std::function<void(AnyMutableProblem, const OperandValues&)>
      set{};  // copies an input, or asks for an output

  // At the case's sizes, and not shared.
  Shape whole_shape(const Case& c) const;
  // Zeros if the case does not use it.
  Shape shape_in(const Case& c) const;
  DType type_in(const Case& c) const;
  View view_in(const Case& c) const;

  attncheck_tensor& in_call(void* call) const {
    return *reinterpret_cast<attncheck_tensor*>(static_cast<std::byte*>(call) + place);
  }
  const attncheck_tensor& in_call(const void* call) const { return in_call(const_cast<void*>(call)); }
};

class OperandBuilder {
 public:
  // An input of floating-point values, in the type that the case and the problem name.
  template <class Problem>
  OperandBuilder(const char* name, Dims dims, size_t place, Tensor<float> Problem::*member,
                 DType Problem::*type = &Problem::dtype, DType Case::*drawn_type = &Case::dtype)
      : operand_{.name = name, .dims = dims, .place = place, .type = drawn_type} {
    operand_.get = [=](AnyProblem any) {
      const Problem& p = *std::get<const Problem*>(any);
      return OperandValues{(p.*member).shape(), p.*type, (p.*member).values().data()};
    };
    operand_.set = [=](AnyMutableProblem any, const OperandValues& values) {
      copy(values, std::get<Problem*>(any)->*member);
    };
  }

  // An input of attention that always has this type.
  template <class Container>
  OperandBuilder(const char* name, Dims dims, size_t place, Container AttentionProblem::*member, DType type)
      : operand_{.name = name, .dims = dims, .place = place, .type = type} {
    operand_.get = [=](AnyProblem any) {
      return values_of(std::get<const AttentionProblem*>(any)->*member, type);
    };
    operand_.set = [=](AnyMutableProblem any, const OperandValues& values) {
      copy(values, std::get<AttentionProblem*>(any)->*member);
    };
  }

  // An input that no problem holds: fuzz/storage/ makes it.
  OperandBuilder(const char* name, Dims dims, size_t place, std::variant<DType, DType Case::*> type);

  // An output of attention.
  OperandBuilder(size_t output, size_t place, std::variant<DType, DType Case::*> type = &Case::dtype);

  OperandBuilder& when(bool (*is_used)(const Case&));
  OperandBuilder& wanted_by(bool AttentionProblem::*flag);
  OperandBuilder& in_backward();
  OperandBuilder& shared_but_for(Axes Case::*own_axes);
  OperandBuilder& shaped(Shape (*own_shape)(const Case&));
  OperandBuilder& viewed(View Case::*view);
  OperandBuilder& laid_out(View Case::*view);
  OperandBuilder& in_out_view_unless(bool Case::*stays_dense);

  operator Operand() const { return operand_; }  // NOLINT(google-explicit-constructor)

 private:
  template <class T>
  static OperandValues values_of(const Tensor<T>& tensor, DType type) {
    return {tensor.shape(), type, tensor.values().data()};
  }
  template <class T>
  static OperandValues values_of(const std::vector<T>& list, DType type) {
    return {{1, 1, 1, std::ssize(list)}, type, list.data()};
  }
  template <class T>
  static void copy(const OperandValues& values, Tensor<T>& tensor) {
    tensor = Tensor<T>(values.shape, Unset{});
    std::copy_n(static_cast<const T*>(values.data), element_count(values.shape), tensor.values().begin());
  }
  template <class T>
  static void copy(const OperandValues& values, std::vector<T>& list) {
    const T* const first = static_cast<const T*>(values.data);
    list.assign(first, first + element_count(values.shape));
  }

  Operand operand_;
};

// An output with the shape and the type of an input.
Operand output_like(Operand input, size_t output, size_t place, bool Case::*stays_dense = nullptr);

// A scalar argument of attention. Python has None where the header has `off`.
struct Option {
  template <class Held, class Passed>
  Option(const char* own_name, Held AttentionProblem::*member, Passed attncheck_attention::*field,
         std::optional<std::type_identity_t<Passed>> off = {})
      : name(own_name) {
    using Value = std::conditional_t<std::is_same_v<Held, bool>, bool,
                                     std::conditional_t<std::is_floating_point_v<Passed>, double, Index>>;
    write = [=](const AttentionProblem& p, attncheck_attention& call) {
      call.*field = std::optional<Passed>(p.*member).value_or(off.value_or(0));
    };
    read = [=](const attncheck_attention& call) {
      return call.*field == off ? FieldValue() : FieldValue(static_cast<Value>(call.*field));
    };
    set = [=](AttentionProblem& p, const FieldValue& value) {
      const Value* const given = std::get_if<Value>(&value);
      p.*member = given != nullptr ? Held(static_cast<Passed>(*given)) : AttentionProblem{}.*member;
    };
  }

  FieldValue get(const AttentionProblem& problem) const {
    attncheck_attention call{};
    write(problem, call);
    return read(call);
  }

  const char* name;
  std::function<void(const AttentionProblem&, attncheck_attention&)> write;
  std::function<FieldValue(const attncheck_attention&)> read;
  std::function<void(AttentionProblem&, const FieldValue&)> set;
};

}  // namespace attncheck
