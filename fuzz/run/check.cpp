#include "fuzz/run/check.hpp"

#include <fmt/format.h>

#include <cstring>

#include "fuzz/cases/priming.hpp"
#include "fuzz/diagnosis/explain.hpp"
#include "fuzz/diagnosis/pictures.hpp"
#include "fuzz/diagnosis/wording.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/suspect_rows.hpp"
#include "fuzz/run/errors.hpp"
#include "fuzz/run/memory.hpp"
#include "fuzz/score/peer_rules.hpp"
#include "reference/masks.hpp"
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
template <class Call, class Judge>
Judged call_and_judge(const Case& c, bool deterministic, const Call& call, const Judge& judge) {
  KernelRun first = call(false);
  Judged checked{judge(first.results), std::move(first.results)};
  for (Index number = 2; number <= c.calls && !checked.verdict.failed(); ++number) {
    Results again = call(true).results;
    const std::optional<size_t> changed = first_difference(checked.results, again);
    if (!changed) continue;
    if (Verdict verdict = judge(again); verdict.failed()) {
      verdict.detail += fmt::format(", on call {} of the same inputs", number);
      checked = {verdict, std::move(again)};
    } else if (deterministic) {
      checked.verdict =
          failed(Failure::kNondeterministic, *changed < 2 ? "forward" : "backward",
                 fmt::format("the kernel is declared deterministic, but call {} gave other bits in {}",
                             number, kOutputNames[*changed]));
    }
  }
  checked.verdict.forward_path = first.forward_path;
  checked.verdict.backward_path = first.backward_path;
  return checked;
}

bool has_forbidden_row(const Runner& runner, const AttentionProblem& problem) {
  return runner.conventions().model.empty_rows == EmptyRows::kNever &&
         std::ranges::max(empty_rows(problem).values()) != 0;
}

void call_unjudged(Runner& runner, const Case& c) {
  if (c.op == Op::kRope) {
    runner.rope(c, build_rope(c));
  } else if (const AttentionProblem problem = build_attention(c); !has_forbidden_row(runner, problem)) {
    runner.attention(c, problem);
  }
}

// A priming call that the kernel refuses leaves the case itself to be judged.
void prime(Runner& runner, const Case& c) {
  try {
    call_unjudged(runner, priming_case(c, runner.declaration()));
  } catch (const CutShort& ended) {
    if (ended.verdict.failed()) throw;
  }
}

bool records(const Runner& runner, const CheckOptions& options) {
  return !options.script.empty() && runner.hooks().record_calls;
}

// Told before anything is allocated: the system would sooner kill a process than refuse it memory.
void require_memory(const Runner& runner, const Case& c, int threads) {
  const std::string lack = memory_lacking(c, runner.declaration().on_gpu, threads);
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

// What the values seemed to tell was chance, so only their place is kept.
void blame_the_stream(Verdict& verdict) {
  verdict.explanation.resize(std::min<size_t>(1, verdict.explanation.size()));
  verdict.explanation.emplace_back(
      "It passes when its inputs come on stream 0, so it launches on CUDA's default stream and not on the "
      "caller's. Launch on the context's stream, or in PyTorch on at::cuda::getCurrentCUDAStream().");
}

Verdict check_attention(Runner& runner, const Case& c, const CheckOptions& options) {
  AttentionProblem problem = build_attention(c);
  const Conventions conventions = runner.conventions();
  if (has_forbidden_row(runner, problem)) {
    return unsupported("a query sees no key, and the kernel declares that none does");
  }

  PerOutput<Expected> expected;
  Judged checked = call_and_judge(
      c, runner.declaration().deterministic, [&](bool late) { return runner.attention(c, problem, late); },
      [&](const Results& results) {
        add_suspect_rows(problem, results);
        expected = expect(problem, conventions, results.lse, options.threads);
        return judge_attention(problem, expected, results);
      });
  if (records(runner, options) && checked.verdict.has_wrong_results())
    runner.hooks().record_expected(expected, problem.sampled_rows);
  if (options.peer_rules)
    checked.verdict.peer_rejections = peer_rejections(problem, expected, checked.results);
  if (!checked.verdict.has_wrong_results() || !(options.explain || options.draw)) return checked.verdict;

  const AttentionEvidence evidence{c, problem, conventions, std::move(expected), std::move(checked.results)};
  if (options.explain) {
    checked.verdict.explanation = explain_attention(runner, evidence, options.unshrunk);
    const auto fails = [&] {
      const Results results = runner.attention(c, problem, true).results;
      return judge_attention(problem, expect(problem, conventions, results.lse, options.threads), results)
          .failed();
    };
    if (needs_default_stream(runner, fails)) blame_the_stream(checked.verdict);
  }
  checked.verdict.cause = cause_in(checked.verdict.explanation);
  if (options.draw) {
    checked.verdict.pictures = draw_errors(evidence);
    std::ranges::move(draw_masks(runner, evidence), std::back_inserter(checked.verdict.pictures));
  }
  return checked.verdict;
}

Verdict check_rope(Runner& runner, const Case& c, const CheckOptions& options) {
  const RopeProblem problem = build_rope(c);
  Judged checked = call_and_judge(
      c, runner.declaration().deterministic, [&](bool late) { return runner.rope(c, problem, late); },
      [&](const Results& results) { return judge_rope(problem, results.out); });
  if (records(runner, options) && checked.verdict.has_wrong_results()) {
    PerOutput<Expected> expected;
    expected.out = expect(problem, checked.results.out);
    runner.hooks().record_expected(expected, {});
  }
  if (options.peer_rules) checked.verdict.peer_rejections = peer_rejections(problem, checked.results.out);
  if (options.explain && checked.verdict.has_wrong_results()) {
    checked.verdict.explanation = explain_rope(runner, {c, problem, checked.results.out});
    const auto fails = [&] {
      return judge_rope(problem, runner.rope(c, problem, true).results.out).failed();
    };
    if (needs_default_stream(runner, fails)) blame_the_stream(checked.verdict);
    checked.verdict.cause = cause_in(checked.verdict.explanation);
  }
  if (options.draw && checked.verdict.has_wrong_results())
    checked.verdict.pictures = draw_errors(RopeEvidence{c, problem, checked.results.out});
  return checked.verdict;
}

}  // namespace

Verdict check_case(Runner& runner, const Case& c, const CheckOptions& options) {
  if (const char* field = undeclared_field(runner.declaration(), c)) {
    return unsupported(fmt::format("the kernel does not declare this {}", field));
  }
  try {
    runner.require_support(c);
    require_memory(runner, c, options.threads);
    const ThreadAllowance allowance(options.threads);
    if (runner.hooks().record_calls) runner.hooks().record_calls(options.script, options.copy_source);
    if (options.task == Task::kCall) {
      call_unjudged(runner, c);
      return {};
    }
    if (c.primed) prime(runner, c);
    return c.op == Op::kAttention ? check_attention(runner, c, options) : check_rope(runner, c, options);
  } catch (const CutShort& ended) {
    return ended.verdict;
  } catch (const std::bad_alloc&) {
    runner.spoil();  // the kernel may have leaked it
    return unsupported(kNoMemory);
  }
}

}  // namespace attncheck
