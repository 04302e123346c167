// Turns C++ kernels into the structs that attncheck_get_kernel returns.
#pragma once

#include <deque>
#include <memory>

#include "kernels/common/kernel.hpp"

namespace attncheck::kernels {

// A kernel declares these only if it asks to, with `also_declaring`.
constexpr uint64_t kSinkFeatures = ATTNCHECK_SINKS | ATTNCHECK_D_SINKS;
constexpr uint64_t kOptionalFeatures = kSinkFeatures | ATTNCHECK_D_BIAS | ATTNCHECK_D_LSE;

// Every other feature, every type, head dim, layout and stride, and every exchange and order on meshes of 1
// to 64. Narrow a copy to declare less.
attncheck_attention_declaration full_attention_declaration();
attncheck_rope_declaration full_rope_declaration();

struct Listing {
  const char* name = nullptr;
  const char* description = nullptr;
  uint32_t device = ATTNCHECK_DEVICE_HOST;
  uint32_t flags = ATTNCHECK_DETERMINISTIC;
  std::shared_ptr<const AttentionKernel> attention{};
  std::shared_ptr<const RopeKernel> rope{};
  bool backward = true;
  attncheck_attention_declaration attention_declaration = full_attention_declaration();
  attncheck_rope_declaration rope_declaration = full_rope_declaration();
  void (*require_machine)() = nullptr;  // throws Unsupported on a machine that cannot run the kernel
  std::shared_ptr<const RopeQkKernel> rope_qk{};
  std::shared_ptr<const MergeKernel> merge{};
  attncheck_rope_qk_declaration rope_qk_declaration{};
  attncheck_merge_declaration merge_declaration{};
};

inline Listing also_declaring(uint64_t features, Listing listing) {
  listing.attention_declaration.features |= features;
  return listing;
}

// The kernels of one library.
class Catalogue {
 public:
  void add(Listing listing);
  const attncheck_kernel* at(uint32_t index) const;

 private:
  struct Entry {
    Listing listing;
    attncheck_kernel kernel;
  };
  std::deque<Entry> entries_;  // the structs point into each other, so entries must not move
};

}  // namespace attncheck::kernels
