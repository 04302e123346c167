// What the system is told about large blocks from malloc, so that they take less time or less memory.
#pragma once

#include "reference/tensor.hpp"

namespace attncheck {

// A large block is then mapped in huge pages, which take fewer faults.
void prefer_huge_pages(void* memory, size_t bytes);

// Gives the memory of its whole pages back. Their contents are lost.
void discard_pages(void* memory, size_t bytes);

// Zeros that take memory only where they are written over.
Tensor<float> mostly_zeros(const Shape& shape);

}  // namespace attncheck
