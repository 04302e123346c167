#include "reports/whole_file.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>

#include "fuzz/case/json_text.hpp"

namespace attncheck {

namespace fs = std::filesystem;

void write_whole_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  std::error_code ignored;
  // A pipe or a device cannot be replaced, only written to.
  const bool special = fs::is_other(fs::status(path, ignored));
  const fs::path draft = special ? path : fs::path(fmt::format("{}.{}.part", path.string(), getpid()));
  try {
    std::ofstream file(draft, std::ios::binary);
    if (file) write(file);
    file.close();
    if (!file || (!special && std::rename(draft.c_str(), path.c_str()) != 0)) {
      throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
    }
  } catch (...) {
    if (!special) fs::remove(draft, ignored);
    throw;
  }
}

void write_json_file(const fs::path& path, const Json& json) {
  write_whole_file(path, [&](std::ostream& file) { file << json_text(json, 2) << '\n'; });
}

void copy_whole_file(const fs::path& from, const fs::path& to) {
  std::ifstream source(from, std::ios::binary);
  if (!source) throw std::system_error(errno, std::generic_category(), "cannot read " + from.string());
  write_whole_file(to, [&](std::ostream& file) {
    std::array<char, 1 << 16> chunk{};
    while (source.read(chunk.data(), chunk.size()).gcount() > 0) file.write(chunk.data(), source.gcount());
  });
}

}  // namespace attncheck
