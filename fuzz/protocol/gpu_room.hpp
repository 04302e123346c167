#pragma once

#include <cstddef>

namespace attncheck {

// What a campaign needs to know to share GPUs among its workers.
struct GpuRoom {
  int gpus = 0;
  size_t free_bytes = 0;   // of this one
  bool exclusive = false;  // it takes one worker at a time
};

}  // namespace attncheck
