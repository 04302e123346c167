// A call on tensors that a user has, in memory or in a file. They are read where they lie, a part at a time.
#pragma once

#include <memory>

#include "fuzz/case/operand.hpp"
#include "fuzz/case/saved_call.hpp"

namespace attncheck {

// As the user has it.
struct RawTensor {
  const std::byte* data;
  DType type;
  std::vector<Index> shape, stride;  // in elements
};

// With an operand's four axes, of which one of size 1 is broadcast.
struct GivenTensor {
  const std::byte* data;
  DType type;
  Shape shape, stride;
};

struct GivenCall {
  Case subject;  // its sizes, types and options are the call's, and its recipes are the nearest ones
  std::map<std::string, GivenTensor> tensors{};  // inputs and results, by their operands' names
  std::shared_ptr<const void> storage{};         // that they lie in, unless the caller keeps it
};

using CallOptions = std::map<std::string, FieldValue>;

// The fields of a case that a call's tensors do not tell.
std::vector<std::string_view> call_option_names();

// Throws BadInput, naming what does not fit.
GivenCall given_call(const CallOptions& options, const std::map<std::string, RawTensor>& tensors);

// It refers to the problem and the results.
GivenCall given_call(const Case& subject, const AttentionProblem& problem,
                     const PerOutput<Tensor<float>>& results);

// With the operand's four axes. Throws BadInput if it has too few or too many.
GivenTensor with_four_axes(const Operand& operand, const RawTensor& raw, Layout layout);

Index Case::*size_field(Dim dim);

// The case at the sizes of the picks.
Case picked_case(Case c, const Picks& picks);

// The picked entries of a tensor of real numbers.
Tensor<float> gather(const GivenTensor& tensor, const Dims& dims, const Shape& shape, const Picks& picks);

// The options of `c`, with no tensors but those that the case lists.
AttentionProblem options_of_case(const Case& c);

// A call of its own, with the sizes and options of `c` and the picked entries of the tensors.
AttentionProblem problem_of(const GivenCall& call, const Case& c, const Picks& picks = {});

}  // namespace attncheck
