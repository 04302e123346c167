#include "fuzz/worker/check.hpp"

#include <fmt/format.h>

#include <cstring>

#include "fuzz/case/priming.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/probe/cache_readback.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/appending.hpp"
#include "fuzz/worker/built_call.hpp"
#include "reference/parallel.hpp"

namespace attncheck {
namespace {

// The first output whose bits differ.
std::optional<size_t> first_difference(const Results& a, const Results& b) {
  for (size_t output = 0; output < kOutputNames.size(); ++output) {
    const std::span first = each_output(a)[output]->values();
    const std::span second = each_output(b)[output]->values();
    if (!first.empty() && std::memcmp(first.data(), second.data(), first.size_bytes()) != 0) return output;
  }
  return std::nullopt;
}

struct Judged {
  Verdict verdict;
  Results results;
};

// Makes the case's calls, and stops at the first that fails.
Judged call_and_judge(Runner& runner, BuiltCase& built, const Case& c, bool keeps_call) {
  KernelRun first = built.call(c, false);
  // The reference needs the room that the staged tensors took.
  if (!keeps_call && is_huge(c)) runner.release_memory();
  Judged checked{built.judge(first.results), std::move(first.results)};
  for (Index number = 2; number <= c.calls && !checked.verdict.failed(); ++number) {
    Results again = built.call(c, true).results;
    const std::optional<size_t> changed = first_difference(checked.results, again);
    if (!changed) continue;
    if (Verdict verdict = built.judge(again); verdict.failed()) {
      verdict.detail += fmt::format(", on call {} of the same inputs", number);
      checked = {verdict, std::move(again)};
    } else if (runner.declaration().deterministic) {
      checked.verdict =
          failed(Failure::kNondeterministic, name_of(kOutputs[*changed].pass),
                 fmt::format("the kernel is declared deterministic, but call {} gave other bits in {}",
                             number, kOutputNames[*changed]));
    }
  }
  if (!checked.verdict.failed())
    checked.verdict = built.further_failure(checked.results).value_or(checked.verdict);
  checked.verdict.forward_path = first.forward_path;
  checked.verdict.backward_path = first.backward_path;
  return checked;
}

void call_unjudged(Runner& runner, const Case& c) {
  if (const std::unique_ptr<BuiltCase> built = build_case(runner, c, 1); built->refusal().empty())
    built->call(c, false);
}

// A priming call that the kernel refuses leaves the case itself to be judged.
void prime(Runner& runner, const Case& c) {
  try {
    call_unjudged(runner, priming_case(c, runner.declaration()));
  } catch (const CutShort& ended) {
    if (ended.verdict.failed()) throw;
  }
}

// Told before anything is allocated: the system would sooner kill a process than refuse it memory.
void require_memory(const Runner& runner, const Case& c, const CheckOptions& options,
                    const CheckHooks& hooks) {
  const bool keeps_all = options.explain || options.draw || options.task == Task::kMeasure || options.call ||
                         !options.script.empty() || hooks.keeps_call || hooks.after_judging;
  const std::string lack = memory_lacking(c, runner.declaration().on_gpu, options.threads, keeps_all);
  if (!lack.empty()) throw CutShort(unsupported(lack));
}

// Whether the kernel is right only if its inputs come on CUDA's default stream. `fails` makes one call.
bool needs_default_stream(Runner& runner, const std::function<bool()>& fails) {
  constexpr int kCalls = 3;
  if (!runner.declaration().on_gpu) return false;
  const auto count_failures = [&](bool on_default_stream) {
    runner.device().use_default_stream(on_default_stream);
    int failures = 0;
    for (int call = 0; call < kCalls; ++call) {
      try {
        failures += fails() ? 1 : 0;
      } catch (const CutShort&) {
        ++failures;
      }
    }
    runner.device().use_default_stream(false);
    return failures;
  };
  return count_failures(false) > 1 && count_failures(true) == 0;
}

Verdict check_built(Runner& runner, BuiltCase& built, const Case& c, const CheckOptions& options,
                    const CheckHooks& hooks) {
  if (std::string reason = built.refusal(); !reason.empty()) return unsupported(std::move(reason));
  auto [verdict, results] = call_and_judge(runner, built, c, hooks.keeps_call);
  if (hooks.after_judging) hooks.after_judging(built, results, verdict);
  if (!verdict.has_wrong_results()) return verdict;

  if (!options.script.empty() && runner.hooks().record_expected)
    runner.hooks().record_expected(built.expected(results), built.sampled_rows());
  if (options.task == Task::kMeasure) verdict.cause = built.measure_roundings(results);
  if (options.explain) {
    Diagnosis found = built.explain(results, options.unshrunk);
    if (needs_default_stream(runner, [&] { return built.judge(built.call(c, true).results).failed(); })) {
      // What the values seemed to tell was chance, so only their place is kept.
      found.cause = "default-stream"_id;
      found.lines = {found.lines.front(), found.cause};
    }
    verdict.explanation = std::move(found.lines);
    verdict.cause = std::move(found.cause);
  }
  if (options.draw) verdict.pictures = built.draw(results);
  return verdict;
}

}  // namespace

Verdict check_case(Runner& runner, const Case& c, const CheckOptions& options, const CheckHooks& hooks) {
  if (const char* field = undeclared_field(runner.declaration(), c)) {
    return unsupported(fmt::format("the kernel does not declare this {}", field));
  }
  try {
    runner.require_support(c);
    require_memory(runner, c, options, hooks);
    const ThreadAllowance allowance(options.threads);
    if (runner.hooks().record_calls) runner.hooks().record_calls(options.script, options.copy_source);
    if (options.task == Task::kCall) {
      call_unjudged(runner, c);
      return {};
    }
    if (c.primed) prime(runner, c);
    runner.stay_near(options.stays_near);
    const std::shared_ptr<BuiltCase> built = options.call
                                                 ? build_call(runner, c, *options.call, options.threads)
                                             : hooks.build ? hooks.build(c)
                                                           : build_case(runner, c, options.threads);
    return check_built(runner, *built, c, options, hooks);
  } catch (const WrongCache& wrong) {
    Verdict verdict = wrong.verdict;
    if (options.explain && !options.call)
      verdict.explanation =
          (wrong.is_unsaturated ? Diagnosis(verdict.cause) : explain_appending(runner, c)).lines;
    return verdict;
  } catch (const CutShort& ended) {
    return ended.verdict;
  } catch (const std::bad_alloc&) {
    runner.spoil();  // the kernel may have leaked it
    return unsupported(kNoMemory);
  }
}

}  // namespace attncheck
