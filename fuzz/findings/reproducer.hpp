#pragma once

#include "fuzz/findings/finding.hpp"
#include "fuzz/isolate/conditions.hpp"

namespace attncheck {

// A shrunk failure that belongs to a finding, and tells which other failures do.
struct Reproducer {
  Finding shrunk;
  SizeTests tests{};
  size_t finding = 0;

  bool is_of_kind(const Case& c, const Verdict& verdict) const;
  bool passes_tests(const Case& c) const;
  bool needs_earlier_call() const { return shrunk.file.subject.primed || !shrunk.file.after.empty(); }
  // Whether that failure has all that this one needs.
  bool accounts_for(const Case& c, const Verdict& verdict) const;
  bool has_cause_of(const Reproducer& other) const;
};

}  // namespace attncheck
