// Carves tensors out of a workspace. Run without a workspace, it measures how large one must be.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "kernels/common/views.hpp"

namespace attncheck::kernels {

class Arena {
 public:
  Arena() = default;
  explicit Arena(const attncheck_context& context)
      : base_(reinterpret_cast<uintptr_t>(context.workspace)), capacity_(context.workspace_bytes) {}

  void* take_bytes(size_t bytes) {
    const size_t start = used_;
    used_ += static_cast<size_t>(round_up(static_cast<int64_t>(bytes), kAlignment));
    if (used_ > capacity_)
      throw std::invalid_argument("the workspace is smaller than workspace_bytes asked for");
    return reinterpret_cast<void*>(base_ + start);  // NOLINT(performance-no-int-to-ptr)
  }

  // A dense tensor.
  attncheck_tensor take(uint32_t dtype, std::initializer_list<int64_t> shape) {
    attncheck_tensor tensor{nullptr, dtype, static_cast<int32_t>(shape.size()), {}, {}};
    std::copy(shape.begin(), shape.end(), tensor.shape);
    int64_t count = 1;
    for (int axis = tensor.rank - 1; axis >= 0; --axis) {
      tensor.stride[axis] = count;
      count *= tensor.shape[axis];
    }
    tensor.data = take_bytes(static_cast<size_t>(count * element_bytes(dtype)));
    return tensor;
  }

  size_t used() const { return used_; }

 private:
  static constexpr int64_t kAlignment = 256;

  uintptr_t base_ = kAlignment;  // when measuring: an address as aligned as a real one, never dereferenced
  size_t capacity_ = SIZE_MAX;
  size_t used_ = 0;
};

}  // namespace attncheck::kernels
