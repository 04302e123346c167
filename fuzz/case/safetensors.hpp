// The safetensors format: an 8-byte length, a JSON header, and the tensors' bytes one after another.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "reference/tensor.hpp"

namespace attncheck {

// A file's header, with its bytes mapped and not yet read.
struct SafetensorsFile {
  struct Entry {
    std::string type;  // "BF16"
    std::vector<Index> shape;
    const std::byte* data;
  };

  std::map<std::string, std::string> metadata;
  std::map<std::string, Entry> tensors;
  std::shared_ptr<const void> mapping;
};

// Throws BadInput unless each tensor's bytes are in the file, and as many as its shape needs.
SafetensorsFile open_safetensors(const std::filesystem::path& path);

}  // namespace attncheck
