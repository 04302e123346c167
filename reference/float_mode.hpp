#pragma once

#include <cfenv>

namespace attncheck {

// Round to nearest with subnormals, for one scope. Kernels may leave flush-to-zero on in any thread they use.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&outer_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&outer_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  std::fenv_t outer_{};
};

}  // namespace attncheck
