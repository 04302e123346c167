#pragma once

#include "fuzz/run/plugin.hpp"

namespace attncheck {

// The argument that makes the executable a worker.
constexpr const char* kWorkerArgument = "--internal-worker";

// Makes a process that the campaign has started end with it, and dump no core.
void prepare_process();

// A worker's whole life: loads one kernel, and judges the cases that arrive on its channel.
[[noreturn]] void serve(const Loader& load = load_plugin);

}  // namespace attncheck
