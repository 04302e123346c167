#include "fuzz/worker/built_case.hpp"

#include "fuzz/inputs/inputs.hpp"
#include "fuzz/judge/stored_new_keys.hpp"
#include "fuzz/judge/suspect_rows.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/elementwise.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/pictures.hpp"
#include "fuzz/probe/slot_readback.hpp"
#include "fuzz/probe/storage_causes.hpp"
#include "fuzz/worker/invariance.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

class BuiltAttention : public BuiltCase {
 public:
  BuiltAttention(Runner& runner, const Case& c, int threads)
      : runner_(runner), threads_(threads), seen_{c, build_attention(c), runner.conventions(), {}, {}} {}

  AnyProblem problem() const override { return &seen_.problem; }
  std::vector<Index> sampled_rows() const override { return seen_.problem.sampled_rows; }

  std::string refusal() const override {
    const EmptyRows convention = seen_.conventions.model.empty_rows;
    // Packed and paged keys have no padded length to take a mean over.
    const bool has_no_mean = seen_.subject.kv_storage != Storage::kDense || seen_.subject.new_keys;
    if (convention == EmptyRows::kZero || (convention == EmptyRows::kMean && !has_no_mean) ||
        std::ranges::max(empty_rows(seen_.problem).values()) == 0)
      return {};
    return convention == EmptyRows::kNever ? "a query sees no key, and the kernel declares that none does"
                                           : "a query sees no key, and a mean is defined only for dense keys";
  }

  std::optional<Verdict> further_failure(const Results& results) override {
    // Codes do not show how an append rounds. Only the cache is judged here.
    if (seen_.subject.appends && seen_.subject.kv_dtype && !has_inexact_new_keys())
      runner_.attention(seen_.subject, seen_.problem, false, {.new_keys_between_codes = true});
    return find_variance(runner_, seen_.subject, seen_.problem, results);
  }

  KernelRun call(const Case& placement, bool late) override {
    return runner_.attention(placement, seen_.problem, late);
  }

  Verdict judge(const Results& results) override {
    add_suspect_rows(seen_.problem, results);
    if (is_judged_by_head(seen_.subject) && seen_.expected.out.exact.empty())
      return judge_attention_by_head(seen_.problem, seen_.conventions, results, threads_);
    return judge_attention(seen_.problem, expected(results), results);
  }

  // Only a returned LSE and a larger sample change it, unless the results choose among forms of the new keys.
  const PerOutput<Expected>& expected(const Results& results) override {
    const Tensor<double>& known = seen_.expected.out.exact;
    const Index rows = seen_.problem.sampled_rows.empty() ? seen_.subject.q_len : std::ssize(sampled_rows());
    if (known.rows() != rows || results.lse != returned_lse_ || has_inexact_new_keys()) {
      returned_lse_ = results.lse;
      const auto expect_of = [&](const AttentionProblem& p) {
        return expect(p, seen_.conventions, results.lse, threads_);
      };
      seen_.expected = expect_of(seen_.problem);
      if (has_inexact_new_keys()) allow_stored_new_keys(seen_.problem, results, expect_of, seen_.expected);
    }
    return seen_.expected;
  }

  Diagnosis explain(const Results& results, const std::optional<Case>& unshrunk) override {
    return with_effects_marked(with_storage_cause(runner_, evidence(results),
                                                  explain_attention(runner_, evidence(results), unshrunk)));
  }

  Statement measure_roundings(const Results& results) override {
    return attncheck::measure_roundings(runner_, evidence(results));
  }

  std::vector<Picture> draw(const Results& results) override {
    std::vector<Picture> pictures = draw_errors(evidence(results));
    std::ranges::move(draw_masks(runner_, seen_), std::back_inserter(pictures));
    std::ranges::move(draw_slots(runner_, seen_), std::back_inserter(pictures));
    return pictures;
  }

 private:
  bool has_inexact_new_keys() const { return seen_.subject.new_values != NewValues::kCodes; }

  const AttentionEvidence& evidence(const Results& results) {
    expected(results);
    seen_.results = results;
    return seen_;
  }

  Runner& runner_;
  int threads_;
  AttentionEvidence seen_;
  Tensor<float> returned_lse_;
};

class BuiltRope : public BuiltCase {
 public:
  BuiltRope(Runner& runner, const Case& c) : runner_(runner), subject_(c), problem_(build_rope(c)) {}

  AnyProblem problem() const override { return &problem_; }
  KernelRun call(const Case& placement, bool late) override {
    return runner_.rope(placement, problem_, late);
  }
  Verdict judge(const Results& results) override { return judge_rope(problem_, results.out); }

  const PerOutput<Expected>& expected(const Results& results) override {
    expected_.out = expect(problem_, results.out);
    return expected_;
  }

  Diagnosis explain(const Results& results, const std::optional<Case>& /*unshrunk*/) override {
    return explain_rope(runner_, {subject_, problem_, results.out});
  }

  std::vector<Picture> draw(const Results& results) override {
    return draw_errors(RopeEvidence{subject_, problem_, results.out});
  }

 private:
  Runner& runner_;
  Case subject_;
  RopeProblem problem_;
  PerOutput<Expected> expected_;
};

template <class Problem>
class BuiltElementwise : public BuiltCase {
 public:
  BuiltElementwise(Runner& runner, const Case& c)
      : runner_(runner), subject_(c), problem_(problem_for<Problem>(runner.declaration(), c)) {}

  AnyProblem problem() const override { return &problem_; }
  KernelRun call(const Case& placement, bool late) override {
    return runner_.call(placement, problem_, late);
  }
  Verdict judge(const Results& results) override { return judge_elementwise(problem_, results); }
  const PerOutput<Expected>& expected(const Results& results) override {
    return expected_ = expect(problem_, results);
  }
  std::vector<Picture> draw(const Results& results) override {
    return draw_errors(subject_, results, expected(results));
  }

  Diagnosis explain(const Results& results, const std::optional<Case>& /*unshrunk*/) override {
    return with_effects_marked(explain_elementwise(runner_, Observed<Problem>{subject_, problem_, results}));
  }

 private:
  Runner& runner_;
  Case subject_;
  Problem problem_;
  PerOutput<Expected> expected_;
};

}  // namespace

std::unique_ptr<BuiltCase> build_case(Runner& runner, const Case& c, int threads) {
  switch (c.op) {
    case Op::kRope: return std::make_unique<BuiltRope>(runner, c);
    case Op::kRopeQk: return std::make_unique<BuiltElementwise<RopeQkProblem>>(runner, c);
    case Op::kMerge: return std::make_unique<BuiltElementwise<MergeProblem>>(runner, c);
    case Op::kAttention: break;
  }
  return std::make_unique<BuiltAttention>(runner, c, threads);
}

}  // namespace attncheck
