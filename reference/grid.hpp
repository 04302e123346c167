// A float64 matrix that keeps its memory from one block of rows to the next.
#pragma once

#include <Eigen/Core>

#include "reference/pages.hpp"

namespace attncheck {

// Some columns of a row. A long row goes through a series of steps one of these at a time, so that it stays
// in the cache.
struct Stretch {
  Index first = 0, count = 0;
};

constexpr Index kStretchColumns = 1024;

template <class Work>
void for_each_stretch(Index columns, const Work& work) {
  for (Index first = 0; first < columns; first += kStretchColumns)
    work(Stretch{first, std::min(kStretchColumns, columns - first)});
}

class Grid {
 public:
  using Row = Eigen::Array<double, 1, Eigen::Dynamic>;

  // The elements are then undefined.
  void reshape(Index rows, Index columns) {
    rows_ = rows;
    columns_ = columns;
    // An odd number of cache lines, so that the rows do not compete for the same sets of a cache.
    pitch_ = round_up(columns, 8) | 8;
    if (rows * pitch_ <= memory_.size()) return;
    memory_.resize(std::max(rows * pitch_, 2 * memory_.size()));
    prefer_huge_pages(memory_.data(), static_cast<size_t>(memory_.size()) * sizeof(double));
  }

  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index pitch() const { return pitch_; }

  double* operator[](Index r) { return memory_.data() + r * pitch_; }
  const double* operator[](Index r) const { return memory_.data() + r * pitch_; }
  auto row(Index r) { return Row::MapAligned((*this)[r], columns_); }
  auto row(Index r) const { return Row::MapAligned((*this)[r], columns_); }
  auto row(Index r, Stretch part) { return Row::MapAligned((*this)[r] + part.first, part.count); }
  auto row(Index r, Stretch part) const { return Row::MapAligned((*this)[r] + part.first, part.count); }

 private:
  Index rows_ = 0, columns_ = 0, pitch_ = 0;
  Row memory_;
};

using Column = Eigen::ArrayXd;  // one entry for each row of a Grid

}  // namespace attncheck
