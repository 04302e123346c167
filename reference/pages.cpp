#include "reference/pages.hpp"

#include <sys/mman.h>

namespace attncheck {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

void advise(void* memory, size_t bytes, int advice) {
  if (bytes < 16 * kHugePage) return;
  const size_t skipped = kHugePage - reinterpret_cast<uintptr_t>(memory) % kHugePage;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage, advice);
}

}  // namespace

void prefer_huge_pages(void* memory, size_t bytes) { advise(memory, bytes, MADV_HUGEPAGE); }

void discard_pages(void* memory, size_t bytes) { advise(memory, bytes, MADV_DONTNEED); }

Tensor<float> mostly_zeros(const Shape& shape) {
  Tensor<float> zeros(shape);
  advise(zeros.values().data(), zeros.values().size_bytes(), MADV_NOHUGEPAGE);
  return zeros;
}

}  // namespace attncheck
