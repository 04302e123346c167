#pragma once

#include <filesystem>

namespace attncheck {

// The cores that this process can keep busy: those of its affinity mask, within its control groups' CPU
// quotas. `root` stands for "/".
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace attncheck
