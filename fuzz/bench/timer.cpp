#include "fuzz/bench/timer.hpp"

#include <fmt/format.h>

#include <set>

#include "fuzz/inputs/draws.hpp"
#include "fuzz/run/errors.hpp"
#include "fuzz/run/memory.hpp"
#include "reference/fields.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// Elements of K that the judged heads hold together. The reference's cost follows them, not the rows.
constexpr Index kJudgedElements = Index{1} << 22;
constexpr Index kFewestJudgedHeads = 4;

Case without_config(Case c) {
  c.config = 0;
  return c;
}

// A head is judged as a problem of its own, where its elements are at [0,0,...].
Verdict at_head(Verdict verdict, const Case& c, Index head) {
  constexpr std::string_view kOrigin = "[0,0,";
  if (const size_t at = verdict.detail.find(kOrigin); at != std::string::npos)
    verdict.detail.replace(at, kOrigin.size(), fmt::format("[{},{},", head / c.heads, head % c.heads));
  return verdict;
}

}  // namespace

std::vector<Index> judged_heads(const Case& c) {
  const Index all = c.batch * c.heads;
  const Index affordable = kJudgedElements / (std::max(c.q_len, c.kv_len) * c.head_dim);
  const Index count = std::min(all, std::max(kFewestJudgedHeads, affordable));
  const Draw draw = Draw(
      c.seed,
      Stream::kRows)[c.causal ? 3 : 2][c.prefix][c.window_left.value_or(-1)][static_cast<Index>(c.alibi)];
  std::set<Index> heads{0, all - 1};
  for (Index n = 0; std::ssize(heads) < count; ++n) heads.insert(draw[n].below(all));
  return {heads.begin(), heads.end()};
}

Verdict Timer::check(const Case& c, const CheckOptions& options) {
  const bool times = options.task == Task::kTime;
  if ((!times && options.task != Task::kJudgeForTiming) ||
      undeclared_field(runner_.declaration(), c) != nullptr) {
    staged_.reset();
    return check_case(runner_, c, options);
  }
  try {
    if (runner_.declaration().attention.sharding != ATTNCHECK_SHARDING_NONE || !ResidentTensors::can_hold(c))
      return times ? time_staged(c, options.threads) : judge_staged(c, options.threads);
    return times ? time_resident(c, options.threads) : judge_resident(c, options.threads);
  } catch (const CutShort& ended) {
    return ended.verdict;
  } catch (const std::bad_alloc&) {
    return unsupported(kNoMemory);
  }
}

Verdict Timer::judge_staged(const Case& c, int threads) {
  staged_.reset();
  Verdict verdict = check_case(runner_, c, {.threads = threads});
  const bool d_out_has_zero_rows = c.backward && verdict.judged_share < 1;
  if (verdict.outcome == Outcome::kPass && !d_out_has_zero_rows) staged_ = without_config(c);
  return verdict;
}

Verdict Timer::time_staged(const Case& c, int threads) {
  if (std::exchange(staged_, std::nullopt) != without_config(c)) {
    Case every_row = c;
    every_row.judged_rows = c.q_len;
    Verdict called = check_case(runner_, canonical(every_row), {.task = Task::kCall, .threads = threads});
    if (called.outcome != Outcome::kPass) return called;
  }
  return time_last_call(c);
}

Verdict Timer::time_resident(const Case& c, int threads) {
  if (std::exchange(staged_, std::nullopt) != without_config(c)) {
    resident_.load(c, threads);
    resident_.confine_gradients({});  // zeros can run faster than real data
    resident_.describe(runner_.begin_own_call(c, resident_.options()));
  }
  return time_last_call(c);
}

Verdict Timer::time_last_call(const Case& c) {
  Verdict timed;
  timed.seconds = runner_.time_last_call(c.config);
  staged_ = without_config(c);
  return timed;
}

void Timer::choose_sample(const Case& c, int threads) {
  if (sample_.subject == without_config(c)) return;
  sample_ = {std::nullopt, judged_heads(c), {}, {}};
  sample_.problems.resize(sample_.heads.size());
  sample_.expected.resize(sample_.heads.size());
  const Conventions conventions = runner_.conventions();
  run_tasks(std::ssize(sample_.heads), threads, [&](Index n, int /*thread*/) {
    sample_.problems[n] = resident_.problem_of(sample_.heads[n]);
    sample_.expected[n] = expect(sample_.problems[n], conventions);
  });
  sample_.subject = without_config(c);
}

Verdict Timer::call_and_judge_sample(const Case& c, int threads) {
  resident_.describe(runner_.begin_own_call(c, resident_.options()));
  resident_.clear_outputs(runner_.declaration().zeroed_outputs);
  runner_.run_own_call();
  choose_sample(c, threads);
  std::vector<Results> results;
  try {
    results = resident_.results_of(sample_.heads);
  } catch (const CutShort& not_finite) {
    return not_finite.verdict;
  }
  std::vector<Verdict> verdicts(results.size());
  run_tasks(std::ssize(results), threads, [&](Index n, int /*thread*/) {
    verdicts[n] =
        at_head(judge_attention(sample_.problems[n], sample_.expected[n], results[n]), c, sample_.heads[n]);
  });
  const auto failure = std::ranges::find_if(verdicts, &Verdict::failed);
  if (failure != verdicts.end()) return *failure;
  const auto pass = std::ranges::find_if(verdicts, &Verdict::judged);
  return pass != verdicts.end() ? *pass : verdicts.front();
}

Verdict Timer::judge_resident(const Case& c, int threads) {
  staged_.reset();
  runner_.require_support(c);
  resident_.load(c, threads);
  resident_.confine_gradients(judged_heads(c));
  Verdict verdict = call_and_judge_sample(c, threads);
  // Reading the inputs back is slow, so a configuration that passes pays for it once on each shape.
  const bool look_at_inputs = resident_.note_call(c.config) || verdict.failed();
  if (!look_at_inputs || resident_.repair_inputs() == nullptr) return verdict;

  // The damage may be an earlier call's, under another configuration.
  verdict = call_and_judge_sample(c, threads);
  const char* const changed = resident_.repair_inputs();
  if (changed == nullptr) return verdict;
  return failed(Failure::kMemory, "forward", fmt::format("the kernel changed its input {}", changed));
}

}  // namespace attncheck
