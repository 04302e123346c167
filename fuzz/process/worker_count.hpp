// How many workers a machine holds, and which GPU each one gets.
#pragma once

#include "fuzz/process/worker.hpp"

namespace attncheck {

// At most `jobs`, and at least one. `host_bytes` is the memory that the machine has left.
int workers_that_fit(int jobs, const Declaration& declaration, const GpuRoom& room, double host_bytes);

// The GPUs in `allowed` (a value of CUDA_VISIBLE_DEVICES, or null for all), turned so that each worker has
// another one first. A kernel that uses several still sees them all.
std::string visible_gpus(int worker, int gpus, const char* allowed);

std::vector<WorkerOptions> spread_over_gpus(const WorkerOptions& options, int workers, int gpus);

}  // namespace attncheck
