#pragma once

#include <cstdlib>
#include <string_view>

namespace attncheck {

// Where the processor has it, unless ATTNCHECK_AVX512 is 0. It changes no input bit.
inline bool uses_avx512() {
#ifdef __x86_64__
  static const bool chosen = [] {
    const char* const setting = std::getenv("ATTNCHECK_AVX512");
    return __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           (setting == nullptr || std::string_view(setting) != "0");
  }();
  return chosen;
#else
  return false;
#endif
}

}  // namespace attncheck
