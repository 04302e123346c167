#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace attncheck {

using Index = int64_t;
using Shape = std::array<Index, 4>;

constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return ceil_div(value, multiple) * multiple; }
constexpr Index element_count(const Shape& shape) { return shape[0] * shape[1] * shape[2] * shape[3]; }

// Memory for std::free. A large block is not touched, so the threads that fill it share its page faults.
// Throws std::bad_alloc.
void* allocate_elements(size_t count, size_t element_bytes, bool zeroed);

// For a tensor of which every element is about to be written.
struct Unset {};

// Dense, row-major, and always [batch, heads, rows, columns]. An empty tensor stands for "not used".
// Tensor<float> also holds BF16 and FP16 values, which are all exact in float32.
template <class T>
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const Shape& shape) : shape_(shape), values_(memory_for(shape, true)) {}
  Tensor(const Shape& shape, Unset /*tag*/) : shape_(shape), values_(memory_for(shape, false)) {}
  Tensor(const Shape& shape, T fill) : Tensor(shape, Unset{}) { std::fill_n(values_.get(), size(), fill); }
  Tensor(const Tensor& other) : Tensor(other.empty() ? Shape{} : other.shape_, Unset{}) {
    shape_ = other.shape_;
    std::copy_n(other.values_.get(), size(), values_.get());
  }
  Tensor(Tensor&&) noexcept = default;
  Tensor& operator=(Tensor other) noexcept {
    shape_ = other.shape_;
    values_.swap(other.values_);
    return *this;
  }

  const Shape& shape() const { return shape_; }
  Index batch() const { return shape_[0]; }
  Index heads() const { return shape_[1]; }
  Index rows() const { return shape_[2]; }
  Index columns() const { return shape_[3]; }
  bool empty() const { return values_ == nullptr; }

  std::span<T> values() { return {values_.get(), size()}; }
  std::span<const T> values() const { return {values_.get(), size()}; }

  // A batch or head axis of size 1 is broadcast.
  T* row(Index b, Index h, Index i) { return values_.get() + row_offset(b, h, i); }
  const T* row(Index b, Index h, Index i) const { return values_.get() + row_offset(b, h, i); }
  T& operator()(Index b, Index h, Index i, Index c) { return row(b, h, i)[c]; }
  const T& operator()(Index b, Index h, Index i, Index c) const { return row(b, h, i)[c]; }

  bool operator==(const Tensor& other) const {
    return shape_ == other.shape_ && std::ranges::equal(values(), other.values());
  }

 private:
  // Not a std::vector, which visits each element to make and to destroy it unless the optimiser steps in.
  struct Free {
    void operator()(T* values) const { std::free(values); }
  };

  static T* memory_for(const Shape& shape, bool zeroed) {
    const auto count = static_cast<size_t>(element_count(shape));
    return count > 0 ? static_cast<T*>(allocate_elements(count, sizeof(T), zeroed)) : nullptr;
  }

  size_t size() const { return empty() ? 0 : static_cast<size_t>(element_count(shape_)); }

  Index row_offset(Index b, Index h, Index i) const {
    return (((batch() == 1 ? 0 : b) * heads() + (heads() == 1 ? 0 : h)) * rows() + i) * columns();
  }

  Shape shape_{};
  std::unique_ptr<T, Free> values_;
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
