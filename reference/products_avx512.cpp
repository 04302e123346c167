// Compiled for AVX-512, with Eigen under another name so that the linker keeps its two forms apart. For the
// same reason this file must include nothing else.
#include "reference/eigen_product.hpp"

namespace attncheck {

void add_with_avx512(const Product& product) { add_with_eigen(product); }

}  // namespace attncheck
