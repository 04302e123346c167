// attncheck replaces only files that it wrote, which it knows by how they begin, and none that a command
// reads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "reference/bad_input.hpp"

namespace attncheck {

using Paths = std::vector<std::filesystem::path>;

enum class OwnFile : uint8_t { kReport, kPage, kSummary, kJunit, kBaseline, kExport };

// Whether nothing is there, or an empty file, or a file of this kind that attncheck wrote. A link is none.
bool is_replaceable(const std::filesystem::path& path, OwnFile kind);

// Whether the file is a report.json that has the exit code 1.
bool reports_a_finding(const std::filesystem::path& path);

// The first of `files` that is one of `inputs`, under whatever links; or an empty path.
std::filesystem::path first_input_among(const Paths& files, const Paths& inputs);

// Where to write the output that `option` names: at `path`, or where it links to. Throws BadInput if that is
// not replaceable, or is one of the inputs.
std::filesystem::path checked_output(const char* option, const std::filesystem::path& path, OwnFile kind,
                                     const Paths& inputs);

}  // namespace attncheck
