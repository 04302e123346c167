#include "fuzz/isolate/history.hpp"

namespace attncheck {

std::vector<const Field*> differences(const Case& earlier, const Case& later) {
  std::vector<const Field*> fields;
  for (const Field& field : case_fields()) {
    if (field.name == "seed" || field.name == "calls" || field.name == "judged_rows" ||
        field.name.starts_with("primed"))
      continue;
    // kv_len, for one, is no difference of its own while it follows q_len.
    const bool follows = field.is_default(earlier) && field.is_default(later);
    if (field.get(earlier) != field.get(later) && !follows) fields.push_back(&field);
  }
  return fields;
}

Case changed_alike(Case earlier, const Case& before, const Case& after) {
  const Case unchanged = earlier;
  for (const Field& field : case_fields()) {
    if (field.get(unchanged) == field.get(before)) field.assign(earlier, field.get(after));
  }
  return canonical(earlier);
}

Statement kept_state(const Case& earlier, const Case& later) {
  Statements changes;
  for (const Field* field : differences(earlier, later))
    changes.emplace_back("setting"_id, field->name, to_text(field->get(earlier)));
  if (changes.empty()) changes.emplace_back("other-values"_id);
  return {"kept-state"_id, changes};
}

Statement failure_rate(std::span<const Index> failed_calls, Index calls) {
  const Index period = failed_calls.size() < 2 ? 0 : failed_calls[1] - failed_calls[0];
  bool periodic = period > 1 && failed_calls.front() <= period && failed_calls.back() + period > calls &&
                  (failed_calls.size() > 3 || failed_calls.front() == period);
  for (size_t n = 1; n < failed_calls.size(); ++n)
    periodic = periodic && failed_calls[n] - failed_calls[n - 1] == period;
  return {"failure-rate"_id, std::ssize(failed_calls), calls,
          periodic ? Statement("periodic"_id, period) : Statement()};
}

}  // namespace attncheck
