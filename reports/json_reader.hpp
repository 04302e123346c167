// Reads report.json back. Fields that came later than the first reports may be absent, and unknown ones are
// passed over.
#pragma once

#include <filesystem>

#include "fuzz/campaign/result.hpp"

namespace attncheck {

// Both throw BadInput, with the field and the cause.
RunResult parse_report(std::string_view text);
RunResult load_report(const std::filesystem::path& file);

}  // namespace attncheck
