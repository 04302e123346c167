#pragma once

#include "fuzz/runner/runner.hpp"

namespace attncheck {

// check_case, or something that is built on it.
using Checker = std::function<Verdict(Runner&, const Case&, const CheckOptions&)>;

// Makes a process that the campaign has started end with it, and dump no core.
void prepare_process();

// A worker's whole life: loads one kernel, and judges the cases that arrive on its channel.
[[noreturn]] void serve(const Loader& load, const Checker& check);

}  // namespace attncheck
