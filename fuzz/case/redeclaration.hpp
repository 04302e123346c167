// Judging a kernel under other conventions and roundings than it declares. They are written as the
// decorator's arguments, like a diagnosis's remedy: layout="bshd", lse_base=2, precision={"scores", "dp"}
#pragma once

#include "fuzz/case/declaration.hpp"

namespace attncheck {

// An argument of the decorator on which correct kernels differ.
struct Convention {
  std::string_view name;
  std::vector<std::string_view> values;  // as Python writes them, without quotes
  // Nothing if the kernel takes several values, and is told which.
  std::function<std::optional<size_t>(const Declaration&)> get;
  std::function<void(Declaration&, size_t value)> set;

  // lse_base=2
  std::string argument(size_t value) const;
};

std::span<const Convention> declarable_conventions();

// precision={"scores", "dp"}
std::string precision_argument(const Precision& precision);

// Every rounding that can be declared.
std::string widest_arguments();

struct Argument {
  std::string_view name;
  std::vector<std::string_view> values;  // one, except of `precision`
};

// Views of the text. Throws BadInput if it is no list of arguments.
std::vector<Argument> arguments_in(std::string_view text);

// The later of two arguments with one name holds.
std::string joined_arguments(const std::string& first, const std::string& second);

// Throws BadInput if an argument is neither a convention nor `precision`, or has no such value.
Declaration redeclared(Declaration declaration, std::string_view arguments);

// As in_conventions_of, with those that change what the case asks too.
Case conforming_to(const Declaration& declaration, Case c);

}  // namespace attncheck
