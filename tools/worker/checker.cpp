#include "tools/worker/checker.hpp"

#include "fuzz/judge/elementwise.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/protocol/errors.hpp"
#include "tools/worker/peer_rules.hpp"

namespace attncheck {
namespace {

Case without_config(Case c) {
  c.config = 0;
  return c;
}

void apply_peer_rules(BuiltCase& built, const Results& results, Verdict& verdict) {
  verdict.peer_rejections = std::visit(
      [&](const auto* problem) { return peer_rejections(*problem, built.expected(results), results); },
      built.problem());
}

}  // namespace

Verdict ToolChecker::operator()(Runner& runner, const Case& c, const CheckOptions& options) {
  if (options.task == Task::kJudgeForTiming) return judge_for_timing(runner, c, options.threads);
  built_.reset();
  if (options.task == Task::kTime) return time(runner, c, options.threads);
  staged_.reset();
  return check_case(runner, c, options, {.after_judging = options.peer_rules ? apply_peer_rules : nullptr});
}

Verdict ToolChecker::judge_for_timing(Runner& runner, const Case& c, int threads) {
  staged_.reset();
  if (std::exchange(built_for_, without_config(c)) != without_config(c)) built_.reset();
  const auto build = [&](const Case& subject) {
    if (!built_) built_ = build_case(runner, subject, threads);
    return built_;
  };
  Verdict verdict = check_case(runner, c, {.threads = threads}, {.build = build, .keeps_call = true});
  // Zeros can run faster than real data.
  const bool d_out_has_zero_rows = c.backward && verdict.judged_share < 1;
  if (verdict.outcome == Outcome::kPass && !d_out_has_zero_rows) staged_ = without_config(c);
  return verdict;
}

Verdict ToolChecker::time(Runner& runner, const Case& c, int threads) {
  if (std::exchange(staged_, std::nullopt) != without_config(c)) {
    Case every_row = c;
    every_row.judged_rows = c.q_len;
    Verdict called = check_case(runner, canonical(every_row), {.task = Task::kCall, .threads = threads});
    if (called.outcome != Outcome::kPass) return called;
  }
  try {
    Verdict timed;
    timed.seconds = runner.time_last_call(c.config);
    staged_ = without_config(c);
    return timed;
  } catch (const CutShort& ended) {
    return ended.verdict;
  } catch (const std::bad_alloc&) {
    return unsupported(kNoMemory);
  }
}

}  // namespace attncheck
