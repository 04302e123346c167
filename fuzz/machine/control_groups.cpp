#include "fuzz/machine/control_groups.hpp"

#include <fstream>
#include <limits>

namespace attncheck {

std::vector<ControlGroup> control_groups(const std::string& controller, const std::filesystem::path& root) {
  std::vector<ControlGroup> groups;
  std::ifstream lines(root / "proc/self/cgroup");
  // "0::/path", or "4:cpu,cpuacct:/path".
  for (std::string line; std::getline(lines, line);) {
    const size_t names = line.find(':') + 1, path = line.find(":/");
    if (path == std::string::npos || path < names) continue;
    const std::string controllers = line.substr(names, path - names);
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    // A container may see its own group as the top folder, so those on the way need not exist.
    const std::filesystem::path mount = root / "sys/fs/cgroup" / (unified ? "" : controller);
    for (std::filesystem::path group = line.substr(path + 1);; group = group.parent_path()) {
      groups.push_back({mount / group.relative_path(), unified});
      if (!group.has_relative_path()) break;
    }
  }
  return groups;
}

double number_in(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  double number = 0;
  return file >> number ? number : std::numeric_limits<double>::infinity();
}

}  // namespace attncheck
