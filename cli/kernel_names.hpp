// From the KERNEL argument to a library and a kernel in it.
#pragma once

#include "fuzz/runner/plugin.hpp"

namespace attncheck {

struct BuiltIn {
  std::string name;  // as the user writes it, such as "cpu" or "fault:head-dim-cap"
  KernelAddress address;
  std::string description;
  bool on_gpu;
};

enum class Shelf : uint8_t { kKernels, kVariants, kFaults };

// Those of this build.
std::vector<BuiltIn> built_ins(Shelf shelf);

// Throws BadInput for an unknown name or a missing file, and Unavailable for what this build lacks.
KernelAddress resolve_kernel(const std::string& name);

std::string own_executable();

// Whether it is a kernel of the user's, and not a built-in one.
bool names_a_file(const std::string& name);

}  // namespace attncheck
