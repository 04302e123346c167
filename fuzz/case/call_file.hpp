// Saved calls: a user's tensors and options in a safetensors file. docs/bad-layer.md describes the format.
#pragma once

#include "fuzz/case/case_file.hpp"
#include "fuzz/case/declaration.hpp"

namespace attncheck {

constexpr int kCallFormatVersion = 1;

bool has_call_extension(const std::filesystem::path& path);

// Whether a safetensors file that was found in a folder is meant as a call. Others hold the tensors of a
// finding's script, an export of a generated case, or weights. All of these throw BadInput.
bool holds_a_call(const std::filesystem::path& path);

// The case that takes all of the file's tensors; or the generated one that the file is an export of.
CaseFile load_call_file(const std::filesystem::path& path);

// A case file or a saved call, with its path in any error.
CaseFile load_case_or_call(const std::filesystem::path& path);

// That the file has the tensors and the entries that the case takes. No tensor is read.
void require_saved_tensors(const CaseFile& file);

AttentionProblem build_saved_call(const Case& subject, const SavedCall& call);

// The call as a caller would make it to this kernel: with a copy of each tensor whose view it does not
// declare, and with K and V repeated if it declares no grouped heads. Returns what was changed, in words.
std::vector<std::string> adapt_saved_call(const Declaration& declaration, CaseFile& file);

}  // namespace attncheck
