#pragma once

#include <gtest/gtest.h>

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/scope.hpp"
#include "fuzz/runner/plugin.hpp"
#include "reference/bad_input.hpp"

namespace attncheck::testing {

// "cpu", "faults" or "variants", and a kernel in it.
inline KernelAddress built_in(const std::string& library, const std::string& name = "") {
  return {ATTNCHECK_BUILD_DIR "/plugins/" + library + ".so", name};
}

inline Scope cpu_scope(const std::vector<std::string>& where = {}) {
  return {load_plugin(built_in("cpu")).declaration, parse_conditions(where)};
}

// The fields of a case file, without the braces.
inline Case case_of(const std::string& fields) { return parse_case_file("{" + fields + "}").subject; }

template <class Action>
std::string complaint_of(const Action& action) {
  try {
    action();
  } catch (const BadInput& error) {
    return error.what();
  }
  return "no complaint";
}

inline ::testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << '"' << part << "\" is not in: " << text;
}

}  // namespace attncheck::testing
