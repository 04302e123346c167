#pragma once

#include <memory>
#include <span>

#include "kernels/common/views.hpp"
#include "kernels/cpu/vector/lanes.hpp"

namespace attncheck::kernels {

// Float32 rows that are whole vectors long. It keeps its memory from one shape to the next.
class Panel {
 public:
  // Leaves the values undefined.
  void reshape(int64_t rows, int64_t columns) {
    rows_ = rows;
    width_ = round_up(columns, kLanes);
    if (rows_ * width_ <= capacity_) return;
    capacity_ = round_up(rows_ * width_, kLineFloats);
    lines_ = std::make_unique_for_overwrite<Line[]>(static_cast<size_t>(capacity_ / kLineFloats));
  }
  void make_zeros(int64_t rows, int64_t columns);
  // `from` must have a multiple of kLanes rows.
  void make_transpose(const Panel& from);

  int64_t rows() const { return rows_; }
  int64_t width() const { return width_; }
  float* operator[](int64_t row) { return reinterpret_cast<float*>(lines_.get()) + row * width_; }
  const float* operator[](int64_t row) const {
    return reinterpret_cast<const float*>(lines_.get()) + row * width_;
  }
  std::span<float> row(int64_t row) { return {(*this)[row], static_cast<size_t>(width_)}; }
  Lanes at(int64_t row, int64_t column) const { return load_lanes((*this)[row] + column); }
  void set(int64_t row, int64_t column, Lanes lanes) { store_lanes((*this)[row] + column, lanes); }

 private:
  static constexpr int64_t kLineFloats = 16;
  struct alignas(kLineFloats * sizeof(float)) Line {
    float values[kLineFloats];
  };

  int64_t rows_ = 0, width_ = 0, capacity_ = 0;
  std::unique_ptr<Line[]> lines_;
};

// Reads `count` elements of a tensor's row, from the offset `start`, and fills the last vector with zeros.
void load_floats(const attncheck_tensor& tensor, int64_t start, int64_t count, float* to);
// Writes the whole row that begins at `start`.
void store_floats(const attncheck_tensor& tensor, int64_t start, const float* from);

}  // namespace attncheck::kernels
