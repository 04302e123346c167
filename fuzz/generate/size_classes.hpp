// The classes of sizes that coverage counts: of one size, and of several together.
#pragma once

#include "fuzz/case/declaration.hpp"

namespace attncheck {

struct SizeClass {
  struct Range {
    Index first = 1, last = INT32_MAX;
    bool contains(Index size) const { return first <= size && size <= last; }
  };

  std::string label;
  Range batch{}, group{}, q_len{}, kv_len{}, head_dim{}, mesh{};
  bool attention_only = true;

  bool contains(const Case& c) const;
  bool is_declared(const Declaration& declaration) const;
};

std::span<const SizeClass> size_classes();

}  // namespace attncheck
