// How much host memory a case takes, and how much there is.
#pragma once

#include <filesystem>
#include <string>

#include "fuzz/case/case.hpp"

namespace attncheck {

inline constexpr const char* kNoMemory = "there is not enough memory for this case";
// Anything less is taken to fit.
constexpr double kLargeBytes = 256e6;

// An estimate of the harness's peak, in bytes. The kernel's own memory and its workspace come on top.
double memory_needed(const Case& c, bool on_gpu = false, int threads = 1);

// Whether the case takes so much that it might not fit, alone or beside another such.
bool is_large(const Case& c);

// What this process can still take without swapping or being killed: the least of what the machine, its
// control groups and its address-space limit leave. `root` stands for "/".
double memory_available(const std::filesystem::path& root = "/");

// Why the case cannot be judged in what is available, or "" if it can.
std::string memory_lacking(const Case& c, bool on_gpu, int threads);

double memory_resident();

}  // namespace attncheck
