#include "fuzz/process/command.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "fuzz/protocol/errors.hpp"
#include "fuzz/protocol/messages.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

bool can_run(const std::string& program) {
  const auto is_program = [](const fs::path& path) {
    return access(path.c_str(), X_OK) == 0 && !fs::is_directory(path);
  };
  if (program.find('/') != std::string::npos) return is_program(program);
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_program(fs::path(folder) / program)) return true;
  }
  return false;
}

// The package lies beside the executable, except in a wheel, where the executable lies within the package.
fs::path launch_script(const fs::path& executable) {
  const fs::path folder = executable.parent_path();
  for (const fs::path& package : {folder / "python" / "attncheck", folder.parent_path()}) {
    if (fs::exists(package / "_launch.py")) return package / "_launch.py";
  }
  throw Unavailable(fmt::format("the kernel did not load: attncheck's Python package is missing from {}",
                                (folder / "python").string()));
}

}  // namespace

std::vector<std::string> python_command(const std::string& executable, const std::string& module) {
  const char* chosen = std::getenv("ATTNCHECK_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  if (!can_run(python)) {
    throw Unavailable(
        fmt::format("the kernel did not load: there is no program {}; name a Python in ATTNCHECK_PYTHON",
                    in_quotes(python)));
  }
  // Unbuffered, so that a finding has what the kernel printed before it crashed.
  return {python, "-u", launch_script(executable), module};
}

std::vector<std::string> worker_command(const std::string& executable, const KernelAddress& kernel) {
  if (kernel.in_python) return python_command(executable, "_worker");
  return {executable, kWorkerArgument};
}

std::vector<std::string> fork_server_command(const std::string& executable, const KernelAddress& kernel) {
  std::vector<std::string> command = python_command(executable, "_fork_server");
  command.push_back(kernel.library);
  return command;
}

}  // namespace attncheck
