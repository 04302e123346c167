#pragma once

#include "fuzz/worker/built_case.hpp"

namespace attncheck {

// For those who use the core's check for ends of their own.
struct CheckHooks {
  // In place of build_case.
  std::function<std::shared_ptr<BuiltCase>(const Case&)> build{};
  std::function<void(BuiltCase&, const Results&, Verdict&)> after_judging{};
  bool keeps_call = false;  // on the device, however large it is, so that it can be timed
};

// Builds the case's inputs, runs the kernel on them, and judges its results.
Verdict check_case(Runner& runner, const Case& c, const CheckOptions& options = {},
                   const CheckHooks& hooks = {});

}  // namespace attncheck
