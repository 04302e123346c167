#include "reference/equations.hpp"

namespace attncheck {

Grid times(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b) {
  Grid product(a.rows(), b.cols());
  product.matrix().noalias() = a.matrix() * b.matrix();
  return product;
}

Grid times_transposed(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b) {
  Grid product(a.rows(), b.rows());
  product.matrix().noalias() = a.matrix() * b.matrix().transpose();
  return product;
}

Grid transposed_times(const Eigen::Ref<const Grid>& a, const Eigen::Ref<const Grid>& b) {
  Grid product(a.cols(), b.cols());
  product.matrix().noalias() = a.matrix().transpose() * b.matrix();
  return product;
}

}  // namespace attncheck
