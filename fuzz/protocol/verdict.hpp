#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fuzz/case/statement.hpp"
#include "fuzz/protocol/picture.hpp"
#include "reference/problem.hpp"

namespace attncheck {

// Only kPass and kFail count as judged.
enum class Outcome : uint8_t { kPass, kFail, kInconclusive, kUnsupported };

enum class Failure : uint8_t { kWrongValues, kNonFinite, kNondeterministic, kMemory, kError, kCrash, kHang };

constexpr std::array<const char*, 7> kFailureNames{
    "wrong-values", "non-finite", "nondeterministic", "memory", "error", "crash", "hang"};

constexpr const char* name_of(Failure failure) { return kFailureNames[static_cast<size_t>(failure)]; }

// How the detail of a fault on a GPU starts.
constexpr const char* kGpuFaultPrefix = "CUDA error: ";

// An error this many times its bound does not hang on the luck of the values.
constexpr double kGrossError = 4;

// The relative_error of NaN or an infinity. It is finite, so that JSON carries it.
constexpr double kNonFiniteError = 3;

struct Verdict {
  Outcome outcome = Outcome::kPass;
  Failure failure = Failure::kWrongValues;
  std::string pass;               // "forward" or "backward", for a failure
  std::string detail;             // one line: the worst element, the error, or why the case was not judged
  Statements explanation;         // of wrong results only when it was asked for
  Statement cause;                // if the explanation names one; of an error, the start of its message
  std::vector<Picture> pictures;  // only when they were asked for

  std::array<double, kOutputNames.size()> error_over_bound{};  // the largest, for each output
  // For each output: the share of its compared elements whose bound is too wide to tell them from zeros.
  std::array<double, kOutputNames.size()> unjudged_share{};
  // For each output with wrong elements: their largest error beyond the bound, over the largest magnitude
  // among the exact values and the kernel's. So it is above 0 and at most 2, or kNonFiniteError. 0 for a
  // right output.
  std::array<double, kOutputNames.size()> relative_error{};
  double judged_share = 1;                  // of the query rows
  std::string forward_path, backward_path;  // as the kernel names them

  std::vector<double> seconds;   // only when asked for: of each pass
  uint32_t peer_rejections = 0;  // only when asked for: one bit for each rule of another suite

  bool failed() const { return outcome == Outcome::kFail; }
  bool has_wrong_results() const {
    return failed() && (failure == Failure::kWrongValues || failure == Failure::kNonFinite);
  }
  bool judged() const { return outcome == Outcome::kPass || failed(); }
};

inline Verdict failed(Failure failure, std::string pass, std::string detail) {
  Verdict verdict;
  verdict.outcome = Outcome::kFail;
  verdict.failure = failure;
  verdict.pass = std::move(pass);
  verdict.detail = std::move(detail);
  return verdict;
}

inline Verdict unsupported(std::string reason) {
  Verdict verdict;
  verdict.outcome = Outcome::kUnsupported;
  verdict.detail = std::move(reason);
  return verdict;
}

}  // namespace attncheck
