// Files that appear whole or not at all, even if the process is killed. All throw std::system_error.
#pragma once

#include <filesystem>
#include <functional>
#include <ostream>

#include "fuzz/case/case_file.hpp"

namespace attncheck {

void write_whole_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write);
void write_json_file(const std::filesystem::path& path, const Json& json);
void copy_whole_file(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace attncheck
