#pragma once

#include "fuzz/campaign/result.hpp"

namespace attncheck {

struct TestCase {
  std::string name;
  std::string_view ending{};  // "failure", "error" or "skipped"; empty for a pass
  std::string type{}, message{};
  std::vector<std::string> lines{};
  double seconds = 0;
};

struct TestSuite {
  std::string name;
  std::vector<TestCase> tests{};
  double seconds = 0;
  std::vector<std::pair<std::string, std::string>> properties{};
  std::vector<std::string> output{};
};

std::string junit_text(const TestSuite& suite);

// A failure for each finding, and an error if the run was cut short or judged too little.
std::string junit_text(const RunResult& result);

}  // namespace attncheck
