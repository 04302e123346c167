#pragma once

#include <ostream>

#include "fuzz/case/case_file.hpp"

namespace attncheck {

// Writes the case's inputs, exact results and bounds in the safetensors format. docs/commands.md names the
// tensors.
void export_case(const CaseFile& source, std::ostream& file, int threads = 1);

}  // namespace attncheck
