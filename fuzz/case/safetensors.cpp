#include "fuzz/case/safetensors.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "fuzz/case/json_text.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

constexpr uint64_t kLengthBytes = sizeof(uint64_t);
// The format's own limit.
constexpr uint64_t kLargestHeader = 100'000'000;

std::string_view map_file(const std::filesystem::path& path, std::shared_ptr<const void>& mapping) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw BadInput(fmt::format("cannot be read: {}", std::strerror(errno)));
  const std::unique_ptr<const int, void (*)(const int*)> closing(&descriptor,
                                                                 [](const int* d) { close(*d); });
  struct stat status {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) throw BadInput("it is not a plain file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size < kLengthBytes) throw BadInput(fmt::format("it is cut short: it has only {} bytes", size));
  void* const bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (bytes == MAP_FAILED) throw BadInput(fmt::format("cannot be read: {}", std::strerror(errno)));
  mapping = std::shared_ptr<void>(bytes, [size](void* start) { munmap(start, size); });
  return {static_cast<const char*>(bytes), size};
}

// A type's name has its bits, as "F8_E4M3" and "BF16" do.
double bytes_of_type(const std::string& type) {
  const size_t digits = type.find_first_of("0123456789");
  return digits == std::string::npos ? 1 : static_cast<double>(std::strtol(&type[digits], nullptr, 10)) / 8;
}

SafetensorsFile::Entry read_entry(const std::string& name, const Json& json, std::string_view data) {
  const auto has_counts = [&](const char* key) {
    return json.contains(key) && json[key].is_array() &&
           std::ranges::all_of(json[key], [](const Json& count) {
             return count.is_number_unsigned() && count.get<uint64_t>() <= uint64_t{1} << 53;
           });
  };
  if (!json.contains("dtype") || !json["dtype"].is_string() || !has_counts("shape") ||
      !has_counts("data_offsets") || json["data_offsets"].size() != 2) {
    throw BadInput(
        fmt::format("its header lacks the dtype, the shape or the two data_offsets of {}, or they "
                    "are not whole numbers from 0 up",
                    in_quotes(name)));
  }
  SafetensorsFile::Entry entry{json["dtype"], json["shape"].get<std::vector<Index>>(), nullptr};
  const Index first = json["data_offsets"][0], end = json["data_offsets"][1];
  double needed = bytes_of_type(entry.type);  // so that the product cannot overflow
  for (const Index size : entry.shape) needed *= static_cast<double>(size);
  if (needed != static_cast<double>(end - first)) {
    throw BadInput(fmt::format("the tensor {} has {} bytes, but its type {} and its shape [{}] need {:.0f}",
                               in_quotes(name), end - first, in_quotes(entry.type),
                               fmt::join(entry.shape, ", "), needed));
  }
  if (end > std::ssize(data)) {
    throw BadInput(fmt::format("it is cut short: the tensor {} ends {} bytes past the end of the file",
                               in_quotes(name), end - std::ssize(data)));
  }
  entry.data = reinterpret_cast<const std::byte*>(data.data()) + first;
  return entry;
}

}  // namespace

SafetensorsFile open_safetensors(const std::filesystem::path& path) {
  SafetensorsFile file;
  std::string_view bytes = map_file(path, file.mapping);
  if (bytes.starts_with("version https://git-lfs"))
    throw BadInput("it is a Git LFS pointer, and not the file itself: run git lfs pull");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (length > kLargestHeader || (!bytes.empty() && bytes.front() != '{'))
    throw BadInput("it is not a safetensors file: it does not start with the length of a JSON header");
  if (length > bytes.size())
    throw BadInput(fmt::format("it is cut short: its header has {} of {} bytes", bytes.size(), length));

  const Json header = parse_json(bytes.substr(0, length));
  for (const auto& [name, value] : header.items()) {
    if (name != "__metadata__") {
      file.tensors.emplace(name, read_entry(name, value, bytes.substr(length)));
      continue;
    }
    for (const auto& [key, text] : value.items())
      file.metadata[key] = text.is_string() ? text.get<std::string>() : json_text(text);
  }
  return file;
}

}  // namespace attncheck
