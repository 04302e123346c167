// Where the limits of this process's control groups are, in either version.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace attncheck {

struct ControlGroup {
  std::filesystem::path folder;
  bool unified;  // version 2
};

// This process's groups under that controller, and all above them. `root` stands for "/".
std::vector<ControlGroup> control_groups(const std::string& controller, const std::filesystem::path& root);

// The number after `key` in a file of words, or its first number. Infinite if there is none, as for "max".
double number_in(const std::filesystem::path& path, const std::string& key = {});

}  // namespace attncheck
