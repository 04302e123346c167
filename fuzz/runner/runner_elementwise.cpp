// The calls of RoPE on Q and K, and of merges.
#include <cstring>

#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/runner.hpp"
#include "reference/merge.hpp"
#include "reference/rope_qk.hpp"

namespace attncheck {
namespace {

// The heads of Q, K and V side by side. V has K's values, which must still be there afterwards.
Tensor<float> fused_qkv(const RopeQkProblem& p) {
  Tensor<float> qkv({p.q.batch(), p.q.heads() + 2 * p.k.heads(), p.q.rows(), p.q.columns()});
  for_each_row(qkv.shape(), [&](Index b, Index h, Index t) {
    const float* const row =
        h < p.q.heads() ? p.q.row(b, h, t) : p.k.row(b, (h - p.q.heads()) % p.k.heads(), t);
    std::copy_n(row, qkv.columns(), qkv.row(b, h, t));
  });
  return qkv;
}

class RopeQkStorage {
 public:
  RopeQkStorage(const Case& c, const RopeQkProblem& problem, Stage& stage, attncheck_rope_qk& call)
      : c_(c), problem_(problem), stage_(stage), call_(call) {
    if (c.fused_qkv) stage_qkv();
    for (const Operand& operand : rope_qk_operation().operands()) {
      if (!operand.output && !operand.get(&problem).empty()) stage_input(operand);
    }
  }

  // After the call. Throws CutShort.
  void require_v_intact() const {
    if (v_ == nullptr || !c_.in_place) return;
    const Tensor<float> v = stage_.read(*v_);
    if (std::memcmp(v.values().data(), problem_.k.values().data(), v.values().size_bytes()) != 0)
      throw CutShort(
          failed(Failure::kMemory, "forward", "the kernel changed V, which follows k in the QKV tensor"));
  }

 private:
  TensorSpec spec_of(const Operand& operand) const {
    const OperandValues values = operand.get(&problem_);
    return {operand.name,
            values.shape,
            values.type,
            operand.view_in(c_),
            operand.follows_layout ? c_.layout : Layout::kBhsd,
            operand.dims};
  }

  void stage_qkv() {
    values_ = fused_qkv(problem_);
    qkv_ = &stage_.unlisted();
    const TensorSpec spec{"the QKV tensor", values_.shape(), c_.dtype, View::kDense, Layout::kBshd};
    c_.in_place ? stage_.in_out(*qkv_, spec, values_.values().data())
                : stage_.input(*qkv_, spec, values_.values().data());
    v_ = &stage_.unlisted();
    stage_.alias(*v_, {"v", problem_.k.shape(), c_.dtype}, *qkv_, {0, c_.heads + c_.kv_heads, 0, 0});
  }

  // With its result, if it is rotated.
  void stage_input(const Operand& operand) {
    const std::span operands = rope_qk_operation().operands();
    const auto result = std::ranges::find_if(operands, [&](const Operand& other) {
      return other.output && other.pass == operand.pass && other.dims == operand.dims;
    });
    const TensorSpec spec = spec_of(operand);
    const void* const values = operand.get(&problem_).data;
    attncheck_tensor& tensor = operand.in_call(&call_);
    if (result == operands.end()) return stage_.input(tensor, spec, values);
    attncheck_tensor& rotated = result->in_call(&call_);
    if (!c_.in_place) stage_.output(rotated, spec_of(*result));
    if (c_.fused_qkv && operand.pass == Pass::kForward) {
      const Shape origin{0, &tensor == &call_.k ? c_.heads : 0, 0, 0};
      stage_.alias(tensor, spec, *qkv_, origin);
      if (c_.in_place) stage_.alias(rotated, spec, *qkv_, origin);
    } else if (c_.in_place) {
      stage_.in_out(rotated, spec, values);
      stage_.alias(tensor, spec, rotated, {});
    } else {
      stage_.input(tensor, spec, values);
    }
  }

  const Case& c_;
  const RopeQkProblem& problem_;
  Stage& stage_;
  attncheck_rope_qk& call_;
  Tensor<float> values_;
  attncheck_tensor *qkv_ = nullptr, *v_ = nullptr;
};

}  // namespace

KernelRun Runner::call(const Case& placement, const RopeQkProblem& problem, bool late) {
  const attncheck_rope_qk_declaration& kernel = plugin_.rope_qk;
  attncheck_rope_qk options{};
  options.size = sizeof options;
  options.theta = problem.theta.value_or(0);
  options.rotary_dim = problem.rotary_dim;
  options.rounding = bit_of(problem.rounding);
  options.pairing = bit_of(problem.pairing);
  options.in_place = placement.in_place ? 1 : 0;
  options.config = static_cast<int32_t>(placement.config);
  StagedCall& staged = new_call(placement);
  attncheck_rope_qk& call =
      staged.bind(options, kernel.forward, placement.backward ? kernel.backward : nullptr, kernel.supports);
  const RopeQkStorage storage(placement, problem, staged.stage, call);
  staged.stage.lay_out(declaration().zeroed_outputs);
  prepare();
  KernelRun run = run_passes(late);
  storage.require_v_intact();
  return run;
}

KernelRun Runner::call(const Case& placement, const MergeProblem& problem, bool late) {
  attncheck_merge options{};
  options.size = sizeof options;
  options.config = static_cast<int32_t>(placement.config);
  Case with_lse = placement;
  with_lse.return_lse = true;
  new_call(with_lse).bind(options, plugin_.merge.merge, nullptr, plugin_.merge.supports);
  return run_call(&problem, late);
}

}  // namespace attncheck
