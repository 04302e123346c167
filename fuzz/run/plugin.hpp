// Loads a kernel from a shared library.
#pragma once

#include <string>

#include "fuzz/cases/declaration.hpp"

namespace attncheck {

struct KernelAddress {
  std::string library;
  std::string name;  // empty for the library's first kernel
};

// The library's structs at this build's sizes. Fields that the library does not know are zero.
struct Plugin {
  attncheck_kernel kernel{};
  attncheck_attention_declaration attention{};
  attncheck_rope_declaration rope{};
  Declaration declaration;
};

// Throws Unavailable if the library does not load or declares nonsense, and BadInput for an unknown name.
Plugin load_plugin(const KernelAddress& address);

// Every kernel of a library, without opening any.
std::vector<Declaration> declarations_in(const std::string& library);

}  // namespace attncheck
