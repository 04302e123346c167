#pragma once

#include <stdexcept>

#include "fuzz/protocol/verdict.hpp"

namespace attncheck {

// The kernel cannot be judged on this machine: it did not load, or its GPU is missing.
struct Unavailable : std::runtime_error {
  explicit Unavailable(const std::string& reason, std::vector<std::string> more = {})
      : std::runtime_error(reason), notes(std::move(more)) {}

  std::vector<std::string> notes;  // further lines, such as a traceback
};

// The kernel loaded, and only a call showed that it needs a device that is missing.
struct LacksDevice : Unavailable {
  using Unavailable::Unavailable;
};

// A refusal's `pass` names the part of the kernel that refused: "forward", "backward" or this. It is empty
// where attncheck itself left the case out.
inline constexpr const char* kSupports = "supports";

// A case ended before there were results to compare: the kernel refused it, failed, or damaged memory.
struct CutShort : std::exception {
  explicit CutShort(Verdict why, bool spoils = false) : verdict(std::move(why)), spoils_process(spoils) {}
  const char* what() const noexcept override { return verdict.detail.c_str(); }

  Verdict verdict;
  bool spoils_process;
};

}  // namespace attncheck
