#pragma once

#include <string>
#include <vector>

#include "fuzz/protocol/request.hpp"

namespace attncheck {

// What starts a worker for the kernel: the executable itself, or Python. Throws Unavailable.
std::vector<std::string> worker_command(const std::string& executable, const KernelAddress& kernel);

// What starts another module of the Python package. Throws Unavailable.
std::vector<std::string> python_command(const std::string& executable, const std::string& module);

// What starts the fork server of a kernel in Python.
std::vector<std::string> fork_server_command(const std::string& executable, const KernelAddress& kernel);

}  // namespace attncheck
