// How failures showed: which outputs were wrong and by how much, or what the message was.
#pragma once

#include "fuzz/case/case_file.hpp"
#include "fuzz/protocol/verdict.hpp"

namespace attncheck {

// Such a failure takes a new worker, which on a GPU holds up all the others.
constexpr bool costs_a_process(Failure failure) {
  return failure == Failure::kMemory || failure == Failure::kCrash || failure == Failure::kHang;
}

// Empty ones say nothing, and so include every failure.
struct Symptoms {
  std::array<double, kOutputNames.size()> errors{};  // the largest relative error of each output
  std::string message{};                             // part of each failure's, with # for each number

  static Symptoms of(const Verdict& failure);

  bool operator==(const Symptoms&) const = default;
  bool empty() const { return *this == Symptoms{}; }
  bool include(const Verdict& failure) const;
  void add(const Symptoms& more);
  // With room for the same bug to show more strongly on other values.
  Symptoms rounded_up() const;
  // Whether the errors agree, as far as another order of the roundings lets them.
  bool match(const Symptoms& other) const;
};

// The members "errors" and "message" of an object. The reader throws BadInput.
Json to_json(const Symptoms& symptoms);
Symptoms symptoms_in(const Json& object);

}  // namespace attncheck
