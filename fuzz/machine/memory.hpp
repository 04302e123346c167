// How much host memory a case takes, and how much there is.
#pragma once

#include <filesystem>
#include <string>

#include "fuzz/case/case.hpp"

namespace attncheck {

inline constexpr const char* kNoMemory = "there is not enough memory for this case";
// Anything less is taken to fit.
constexpr double kLargeBytes = 256e6;

// Whether its dK and dV are compared a KV head at a time, and their exact values and bounds are not kept.
bool is_judged_by_head(const Case& c);

// Whether the memory of its call is given back before the reference starts.
bool is_huge(const Case& c);

// An estimate of the harness's peak, in bytes. The kernel's own memory and its workspace come on top.
// `keeps_all` is for those who ask more than a verdict, and so hold the call and every exact value at once.
double memory_needed(const Case& c, bool on_gpu = false, int threads = 1, bool keeps_all = false);

// Whether the case takes so much that it might not fit, alone or beside another such.
bool is_large(const Case& c);

// What this process can still take without swapping or being killed: the least of what the machine, its
// control groups and its address-space limit leave. `root` stands for "/".
double memory_available(const std::filesystem::path& root = "/");

// Why the case cannot be judged in what is available, or "" if it can.
std::string memory_lacking(const Case& c, bool on_gpu, int threads, bool keeps_all);

double memory_resident();

}  // namespace attncheck
