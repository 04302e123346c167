#include "fuzz/isolate/history.hpp"

#include <fmt/format.h>

#include "fuzz/protocol/wording.hpp"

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

std::string kept_state_sentence(const Case& earlier, const Case& later) {
  std::vector<std::string> changes;
  for (const Field* field : differences(earlier, later))
    changes.push_back(fmt::format("{}={}", field->name, to_text(field->get(earlier))));
  return fmt::format("It fails only after an earlier call with {}: something is kept from that call.",
                     changes.empty() ? "the same shapes and other values" : listed(changes));
}

std::string rate_sentence(std::span<const Index> failed_calls, Index calls) {
  std::string text = fmt::format("It does not fail on every call: {} of {} single calls failed.",
                                 failed_calls.size(), calls);
  if (failed_calls.size() < 2) return text;
  const Index period = failed_calls[1] - failed_calls[0];
  bool periodic = period > 1 && failed_calls.front() <= period && failed_calls.back() + period > calls &&
                  (failed_calls.size() > 3 || failed_calls.front() == period);
  for (size_t n = 1; n < failed_calls.size(); ++n)
    periodic = periodic && failed_calls[n] - failed_calls[n - 1] == period;
  if (periodic)
    text += fmt::format(" They are {} calls apart, as when a counter or a ring of buffers wraps.", period);
  return text;
}

}  // namespace attncheck
