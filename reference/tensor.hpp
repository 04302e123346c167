#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <vector>

namespace attncheck {

using Index = int64_t;
using Shape = std::array<Index, 4>;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }
constexpr Index element_count(const Shape& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

// Zeroed memory for std::free. A large block is not touched, so the threads that fill it share its page
// faults. Throws std::bad_alloc.
void* allocate_zeroed(size_t count, size_t element_bytes);

// Dense, row-major, and always [batch, heads, rows, columns]. An empty tensor stands for "not used".
// Tensor<float> also holds BF16 and FP16 values, which are all exact in float32.
template <class T>
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const Shape& shape) : shape_(shape), values_(static_cast<size_t>(element_count(shape))) {}
  Tensor(const Shape& shape, T fill)
      : shape_(shape), values_(static_cast<size_t>(element_count(shape)), fill) {}

  const Shape& shape() const { return shape_; }
  Index batch() const { return shape_[0]; }
  Index heads() const { return shape_[1]; }
  Index rows() const { return shape_[2]; }
  Index columns() const { return shape_[3]; }
  bool empty() const { return values_.empty(); }

  std::span<T> values() { return values_; }
  std::span<const T> values() const { return values_; }

  // A batch or head axis of size 1 is broadcast.
  T* row(Index b, Index h, Index i) { return values_.data() + row_offset(b, h, i); }
  const T* row(Index b, Index h, Index i) const { return values_.data() + row_offset(b, h, i); }
  T& operator()(Index b, Index h, Index i, Index c) { return row(b, h, i)[c]; }
  const T& operator()(Index b, Index h, Index i, Index c) const { return row(b, h, i)[c]; }

  bool operator==(const Tensor&) const = default;

 private:
  template <class U>
  struct Zeroed {
    using value_type = U;
    U* allocate(size_t count) { return static_cast<U*>(allocate_zeroed(count, sizeof(U))); }
    void deallocate(U* values, size_t /*count*/) { std::free(values); }
    void construct(U* /*already_zero*/) {}
    bool operator==(const Zeroed&) const = default;
  };

  Index row_offset(Index b, Index h, Index i) const {
    return (((batch() == 1 ? 0 : b) * heads() + (heads() == 1 ? 0 : h)) * rows() + i) * columns();
  }

  Shape shape_{};
  std::vector<T, Zeroed<T>> values_;
};

// Calls visit(b, h, i) for each row, in memory order.
template <class Visit>
void for_each_row(const Shape& shape, Visit&& visit) {
  for (Index b = 0; b < shape[0]; ++b) {
    for (Index h = 0; h < shape[1]; ++h) {
      for (Index i = 0; i < shape[2]; ++i) visit(b, h, i);
    }
  }
}

}  // namespace attncheck
