// Where each kind of view puts a tensor's elements.
#pragma once

#include "fuzz/case/case.hpp"

namespace attncheck {

// A multiple of every device's page size.
constexpr size_t kPageBytes = size_t{1} << 21;

struct Geometry {
  Shape stride{};        // in elements
  Index lead_bytes = 0;  // from a 256-byte boundary to the first element

  // A `far` view is cut along one axis into slabs that lie far apart. Any other is one slab.
  int slab_axis = 0;
  Index slabs = 1;
  Index slab_bytes = 0;  // from a slab's first element to past its last
};

Geometry geometry_of(const Shape& shape, Index element_bytes, View view, Layout layout, Index align);

}  // namespace attncheck
