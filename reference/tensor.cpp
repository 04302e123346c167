#include "reference/tensor.hpp"

#include <new>

#include "reference/pages.hpp"

namespace attncheck {

void* allocate_elements(size_t count, size_t element_bytes, bool zeroed) {
  void* const memory =
      zeroed ? std::calloc(count, element_bytes) : reallocarray(nullptr, count, element_bytes);
  if (memory == nullptr) throw std::bad_alloc();
  prefer_huge_pages(memory, count * element_bytes);
  return memory;
}

}  // namespace attncheck
