#include "fuzz/findings/reproducer.hpp"

#include "fuzz/findings/deduplication.hpp"
#include "fuzz/isolate/head_count.hpp"

namespace attncheck {

bool Reproducer::is_of_kind(const Case& c, const Verdict& verdict) const {
  return shrunk.file.subject.op == c.op && same_kind(shrunk.verdict, verdict);
}

bool Reproducer::passes_tests(const Case& c) const {
  return std::ranges::all_of(tests, [&](const auto& test) { return test(c); });
}

bool Reproducer::accounts_for(const Case& c, const Verdict& verdict) const {
  if (!shrunk.confirmed || !is_of_kind(c, verdict)) return false;
  // An error names its own place.
  if (verdict.failure == Failure::kError && !verdict.cause.empty()) return true;
  Case least = shrunk.file.subject;
  if (has_head_count_rule(shrunk.size_rules)) {
    if (!passes_tests(c)) return false;
    least.batch = least.heads = least.kv_heads = 1;
  }
  if (!contains(c, least)) return false;
  if (shrunk.marginal || is_marginal(verdict)) return true;
  // A crash says little of its cause, and each look at one costs a process.
  return passes_tests(c) && (!verdict.has_wrong_results() ||
                             (has_options_of(c, shrunk.file.subject) && verdict.pass == shrunk.verdict.pass));
}

bool Reproducer::has_cause_of(const Reproducer& other) const {
  if (!same_cause(shrunk, other.shrunk)) return false;
  if (name_one_cause(shrunk, other.shrunk) || !shrunk.confirmed || shrunk.marginal || other.shrunk.marginal)
    return true;
  return passes_tests(other.shrunk.file.subject) && needs_earlier_call() == other.needs_earlier_call();
}

}  // namespace attncheck
