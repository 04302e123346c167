#include "fuzz/case/operation.hpp"

namespace attncheck {
namespace {

bool has_too_large_tensor(const Case& c) {
  return std::ranges::any_of(operation_of(c.op).operands(), [&](const Operand& operand) {
    double count = 1;  // so that the product cannot overflow
    for (const Index size : operand.shape_in(c)) count *= static_cast<double>(size);
    return count > static_cast<double>(kMaxTensorElements);
  });
}

}  // namespace

const Operation& operation_of(Op op) {
  switch (op) {
    case Op::kRope: return rope_operation();
    case Op::kRopeQk: return rope_qk_operation();
    case Op::kMerge: return merge_operation();
    case Op::kAttention: break;
  }
  return attention_operation();
}

const char* contradiction(const Case& c) {
  if (const char* reason = operation_of(c.op).contradiction(c)) return reason;
  if ((c.align & (c.align - 1)) != 0) return "align must be a power of two";
  if (is_broadcast(c.out_view)) return "out_view cannot be a broadcast: its elements would overlap";
  return has_too_large_tensor(c) ? "a tensor would have more than 2^31 elements" : nullptr;
}

double plain_work(const Case& c, Index overhead) {
  double work = static_cast<double>(c.batch) * static_cast<double>(c.heads);
  for (const Index size : {c.q_len, operation_of(c.op).terms(c), c.head_dim + overhead})
    work *= static_cast<double>(size + overhead);
  return work;
}

}  // namespace attncheck
