#include "fuzz/worker/built_call.hpp"

#include "fuzz/case/call_file.hpp"
#include "fuzz/probe/effects.hpp"
#include "fuzz/probe/explain.hpp"
#include "fuzz/probe/locate.hpp"
#include "fuzz/probe/one_call.hpp"
#include "fuzz/probe/pictures.hpp"
#include "fuzz/probe/relatives.hpp"
#include "fuzz/probe/storage_causes.hpp"
#include "reference/bad_input.hpp"
#include "reference/masks.hpp"

namespace attncheck {
namespace {

// No input family has prepared its values, so it is judged as assert_attention judges.
class BuiltCall : public BuiltCase {
 public:
  BuiltCall(Runner& runner, const Case& c, const SavedCall& call, int threads)
      : runner_(runner), subject_(c), problem_(build_saved_call(c, call)), threads_(threads) {}

  AnyProblem problem() const override { return &problem_; }
  std::vector<Index> sampled_rows() const override { return judged_.problem.sampled_rows; }

  std::string refusal() const override {
    try {
      validate(problem_);
    } catch (const BadInput& error) {
      return error.what();
    }
    const EmptyRows convention = runner_.conventions().model.empty_rows;
    const bool has_mean = subject_.kv_storage == Storage::kDense && !subject_.new_keys;
    const bool is_defined = convention == EmptyRows::kZero || (convention == EmptyRows::kMean && has_mean);
    return is_defined || std::ranges::max(empty_rows(problem_).values()) == 0
               ? ""
               : "a query sees no key, for which the kernel declares no result";
  }

  KernelRun call(const Case& placement, bool late) override {
    return runner_.attention(placement, problem_, late);
  }

  Verdict judge(const Results& results) override {
    JudgedCall judged =
        judge_given(given_call(subject_, problem_, results), runner_.conventions(), kReplayedPairs, threads_);
    const Verdict verdict = judged.verdict;
    judged_ = as_evidence(subject_, runner_.conventions(), std::move(judged));
    return verdict;
  }

  const PerOutput<Expected>& expected(const Results& /*results*/) override { return judged_.expected; }

  Diagnosis explain(const Results& results, const std::optional<Case>& /*unshrunk*/) override {
    Diagnosis probed;
    if (small_enough(subject_)) {
      // The probes hold each hypothesis against the worst-case bound, so the failure must leave that.
      AttentionEvidence failure = judged_;
      failure.expected = expect(failure.problem, failure.conventions, results.lse);
      if (first_wrong_output(failure) < kOutputs.size())
        probed = with_storage_cause(runner_, failure, explain_attention(runner_, failure, std::nullopt));
    }
    if (probed.cause) return with_effects_marked(probed);
    Diagnosis found = causes_in_call(given_call(subject_, problem_, results), judged_);
    if (!found.cause && !probed.lines.empty()) return probed;
    if (!found.cause) found.lines = {"unknown-cause"_id};
    const Unwritten unwritten =
        runner_.declaration().zeroed_outputs ? Unwritten::kZero : Unwritten::kPoisonOrNan;
    found.lines.insert(found.lines.begin(), locate(judged_, unwritten).where);
    return found;
  }

  std::vector<Picture> draw(const Results& /*results*/) override {
    std::vector<Picture> pictures = draw_errors(judged_);
    if (!judged_.problem.q.empty())
      std::ranges::move(draw_masks(runner_, judged_), std::back_inserter(pictures));
    return pictures;
  }

 private:
  Runner& runner_;
  Case subject_;
  AttentionProblem problem_;
  int threads_;
  AttentionEvidence judged_;
};

}  // namespace

std::unique_ptr<BuiltCase> build_call(Runner& runner, const Case& c, const SavedCall& call, int threads) {
  return std::make_unique<BuiltCall>(runner, c, call, threads);
}

}  // namespace attncheck
