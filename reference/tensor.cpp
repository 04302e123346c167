#include "reference/tensor.hpp"

#include <sys/mman.h>

#include <new>

namespace attncheck {

void* allocate_elements(size_t count, size_t element_bytes, bool zeroed) {
  constexpr size_t kHugePage = size_t{2} << 20;
  void* const memory =
      zeroed ? std::calloc(count, element_bytes) : reallocarray(nullptr, count, element_bytes);
  if (memory == nullptr) throw std::bad_alloc();
  const size_t bytes = count * element_bytes;
  if (bytes >= 16 * kHugePage) {
    const size_t skipped = kHugePage - reinterpret_cast<uintptr_t>(memory) % kHugePage;
    madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return memory;
}

}  // namespace attncheck
