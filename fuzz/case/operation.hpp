// What both sides of the pipe know of an operation. fuzz/generate/ draws its cases, and fuzz/worker/ judges
// them.
#pragma once

#include "fuzz/case/capabilities.hpp"
#include "fuzz/case/operand.hpp"

namespace attncheck {

class Operation {
 public:
  virtual ~Operation() = default;

  virtual std::span<const Operand> operands() const = 0;
  virtual Layout layout(const Case& c) const = 0;

  // Why the case's fields do not fit together, or nullptr.
  virtual const char* contradiction(const Case& c) const = 0;
  // A field that only this operation has, and that the kernel did not declare; or nullptr.
  virtual const char* undeclared_field(const OpDeclaration& declared, const Case& c) const = 0;

  // How many tokens each result is made from.
  virtual Index terms(const Case& c) const = 0;
  // Whether the case holds that output against a bound, and not bit for bit or not at all.
  virtual bool is_bounded(const Case& c, size_t output) const = 0;

  // Drops what the case's sizes have no room for.
  virtual void fit(Case& /*c*/) const {}
  // Changes the fields that kernels differ on to this kernel's.
  virtual void take_conventions(const OpDeclaration& /*declared*/, Case& /*c*/) const {}
  // Changes its own fields, if that kind of priming call is to differ in them.
  virtual void vary(Priming /*priming*/, Case& /*c*/) const {}
  // Those that capabilities.cpp does not list.
  virtual std::vector<Capability> capabilities() const { return {}; }
};

const Operation& attention_operation();
const Operation& rope_operation();
const Operation& rope_qk_operation();
const Operation& merge_operation();
const Operation& operation_of(Op op);

// The fields that no other operation has.
std::vector<Field> rope_qk_fields();
std::vector<Field> merge_fields();

// The multiplications of a plain implementation, with `overhead` added to each length and head dim.
double plain_work(const Case& c, Index overhead);

}  // namespace attncheck
