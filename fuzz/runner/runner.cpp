#include "fuzz/runner/runner.hpp"

#include <fmt/format.h>

#include <utility>

#include "fuzz/case/redeclaration.hpp"
#include "fuzz/inputs/inputs.hpp"
#include "fuzz/machine/memory.hpp"
#include "fuzz/protocol/errors.hpp"
#include "fuzz/runner/allocations.hpp"
#include "reference/float_mode.hpp"

namespace attncheck {

Runner::Runner(const KernelAddress& address, bool exact_allocations, Observer observer, const Loader& load)
    : observer_(std::move(observer)) {
  // Loading a library built with -ffast-math turns flush-to-zero on. That mode is the kernel's, not ours.
  const DefaultFloatMode restored;
  plugin_ = load(address);
  as_loaded_ = plugin_.declaration;
  memory_ = std::make_unique<StageMemory>(declaration().on_gpu ? open_gpu() : open_host(), exact_allocations);
  attncheck_context context = new_context();
  if (plugin_.kernel.open != nullptr && plugin_.kernel.open(&context) != ATTNCHECK_OK) {
    throw Unavailable(fmt::format("the kernel refuses this machine: {}", text_in(context.message)));
  }
  std::fegetenv(&kernel_float_mode_);
}

void Runner::redeclare(const std::string& arguments) {
  if (std::exchange(redeclared_, arguments) == arguments) return;
  const Op op = declaration().rope_qk.offered ? Op::kRopeQk : Op::kAttention;
  const uint32_t before = declaration().of(op).layouts;
  plugin_.declaration = redeclared(as_loaded_, arguments);
  if (const uint32_t now = declaration().of(op).layouts; now != before && plugin_.hooks.change_layout)
    plugin_.hooks.change_layout(static_cast<Layout>(std::countr_zero(now)));
}

Conventions Runner::conventions() const {
  const OpDeclaration& d = declaration().attention;
  return {d.model(), d.lse_base == ATTNCHECK_LSE_BASE_2, static_cast<EmptyLse>(d.empty_lse)};
}

// Each copy of such a kernel would take memory on every GPU and in /dev/shm, and their collectives would
// hold each other up.
GpuRoom Runner::room() const {
  return plugin_.spans_gpus ? GpuRoom{.gpus = 1, .exclusive = true} : device().room();
}

attncheck_context Runner::new_context() const {
  attncheck_context context{};
  context.size = sizeof context;
  context.user = plugin_.kernel.user;
  context.stream = memory_->device().stream();
  return context;
}

void Runner::start(Stage& stage, bool late) {
  if (late) memory_->device().delay();
  stage.upload();
}

void Runner::require_support(const Case& c) const {
  if (!plugin_.hooks.require_support) return;
  const auto tell = [&](std::string_view pass) {
    if (observer_) observer_(pass, false);
  };
  tell(kSupports);
  try {
    plugin_.hooks.require_support(c);
  } catch (CutShort& ended) {
    if (!ended.verdict.failed()) ended.verdict.pass = kSupports;
    tell("");
    throw;
  }
  tell("");
}

void Runner::release_memory() {
  call_.reset();
  memory_->release();
}

Runner::StagedCall& Runner::new_call(const Case& placement) {
  // After a fault on the GPU every call of the driver would fail, and seem to be ours.
  if (spoiled_) throw CutShort(unsupported("an earlier call has made the process unfit"));
  require_support(placement);
  if (plugin_.hooks.before_call) plugin_.hooks.before_call(placement);
  compile_key_ = compile_key(declaration(), placement);
  call_.reset();
  call_ = std::make_unique<StagedCall>(*memory_, placement);
  call_->context = new_context();
  return *call_;
}

void Runner::run_pass(const char* pass, const Code& code) {
  call_->stage.dirty_workspace();
  enter(pass, code, [&] { call_->stage.download(); });
  if (!compile_key_.empty()) compiled_.insert(compile_key_ + pass);
}

void Runner::enter(const char* pass, const Code& code, const std::function<void()>& afterwards) {
  attncheck_context& context = call_->context;
  context.message[0] = context.path[0] = '\0';
  if (observer_)
    observer_(pass, afterwards && !compile_key_.empty() && !compiled_.contains(compile_key_ + pass));
  std::optional<CutShort> raised;
  attncheck_status status = ATTNCHECK_ERROR;
  {
    const DefaultFloatMode restored;
    std::fesetenv(&kernel_float_mode_);
    try {
      status = code();
    } catch (const CutShort& ended) {
      raised = ended;
    } catch (const Unavailable&) {
      throw;
    } catch (const std::exception& error) {
      std::snprintf(context.message, sizeof context.message, "uncaught exception: %s", error.what());
    }
    std::fegetenv(&kernel_float_mode_);
  }
  std::optional<DeviceFault> fault;
  if (afterwards) {
    afterwards();
    fault = memory_->device().finish();
  }
  if (observer_) observer_("", false);

  if (fault) {
    spoiled_ = true;
    throw CutShort(failed(fault->in_memory ? Failure::kMemory : Failure::kCrash, pass, fault->text));
  }
  const std::string message = text_in(context.message);
  if (!raised && status == ATTNCHECK_UNSUPPORTED)
    raised.emplace(unsupported(message.empty() ? "the kernel refused it" : message));
  if (raised) {
    if (!raised->verdict.failed()) raised->verdict.pass = afterwards ? pass : kSupports;
    spoiled_ = spoiled_ || raised->spoils_process;
    throw CutShort(raised->verdict);
  }
  if (status == ATTNCHECK_OK) return;
  Verdict error = failed(
      Failure::kError, pass,
      "the kernel returned an error: " + (message.empty() ? fmt::format("status {}", status) : message));
  // A message says what went wrong first, and then for which sizes or types.
  constexpr size_t kTellingLetters = 24;
  error.cause = verbatim(message.substr(0, std::min(message.find_first_of("0123456789"), kTellingLetters)));
  throw CutShort(error);
}

void Runner::require_intact(const char* pass, const std::string& damage) {
  if (damage.empty()) return;
  // On the host, a write that reached a guard band may have gone past it, into our own memory.
  spoiled_ = !declaration().on_gpu;
  throw CutShort(failed(Failure::kMemory, pass, damage));
}

void Runner::prepare() {
  size_t wanted = 0;
  enter("forward", [&] {
    const attncheck_status status = call_->ask_support();
    if (status == ATTNCHECK_OK) wanted = call_->workspace_bytes();
    return status;
  });
  give_workspace(wanted);
}

void Runner::give_workspace(size_t bytes) {
  // The host would grant more than it has, and end the process that fills it.
  const auto wanted = static_cast<double>(bytes);
  if (is_absurd(wanted, call_->placement) &&
      wanted >
          (declaration().on_gpu ? static_cast<double>(device().room().free_bytes) : memory_available())) {
    Verdict absurd =
        failed(Failure::kError, "forward",
               fmt::format("the kernel asks for a workspace of {} bytes, far more than this case could need",
                           bytes));
    absurd.cause = verbatim("workspace");
    throw CutShort(absurd);
  }
  if (!declaration().on_gpu && wanted > kLargeBytes && wanted > memory_available()) throw std::bad_alloc();
  call_->context.workspace_bytes = bytes;
  call_->context.workspace = call_->stage.allocate_workspace(bytes);
}

std::vector<const attncheck_tensor*> Runner::StagedCall::outputs_of(Pass pass) const {
  std::vector<const attncheck_tensor*> outputs;
  for (const Operand& operand : operation_of(placement.op).operands()) {
    if (operand.output && operand.pass == pass) outputs.push_back(&operand.in_call(fields));
  }
  return outputs;
}

KernelRun Runner::run_call(AnyProblem problem, bool late) {
  const Case& c = call_->placement;
  const Operation& operation = operation_of(c.op);
  Stage& stage = call_->stage;
  for (const Operand& operand : operation.operands()) {
    const OperandValues values = operand.get(problem);
    if (values.empty() || (operand.output == kLseIndex && !c.return_lse)) continue;
    const TensorSpec spec{operand.name,
                          values.shape,
                          values.type,
                          operand.view_in(c),
                          operand.follows_layout ? operation.layout(c) : Layout::kBhsd,
                          operand.dims};
    if (operand.output) {
      stage.output(operand.in_call(call_->fields), spec);
    } else {
      stage.input(operand.in_call(call_->fields), spec, values.data);
    }
  }
  stage.lay_out(declaration().zeroed_outputs);
  prepare();
  return run_passes(late);
}

KernelRun Runner::run_passes(bool late) {
  const Case& c = call_->placement;
  const Operation& operation = operation_of(c.op);
  Stage& stage = call_->stage;
  const bool has_backward = call_->passes.size() > 1;
  KernelRun run;
  for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
    const bool is_forward = pass == Pass::kForward;
    if (!is_forward && !has_backward) break;
    if (is_forward || late) start(stage, late);
    run_pass(name_of(pass), call_->passes[static_cast<size_t>(pass)]);
    require_intact(name_of(pass),
                   is_forward ? stage.damage(call_->outputs_of(Pass::kBackward)) : stage.damage());
    if (!is_forward || !has_backward) stage.keep_only(call_->outputs_of(pass));
    for (const Operand& operand : operation.operands()) {
      if (!operand.output || operand.pass != pass || (operand.output == kLseIndex && !c.return_lse)) continue;
      // dO is zero outside the judged rows, and so is a right dQ.
      const bool sparse = operand.output == kDqIndex && judged_row_count(c) < c.q_len / 16;
      *each_output(run.results)[*operand.output] = stage.read(operand.in_call(call_->fields), sparse);
    }
    (is_forward ? run.forward_path : run.backward_path) = text_in(call_->context.path);
  }
  return run;
}

KernelRun Runner::rope(const Case& placement, const RopeProblem& problem, bool late) {
  attncheck_rope call{};
  call.size = sizeof call;
  call.rounding = bit_of(problem.rounding);
  call.pairing = bit_of(problem.pairing);
  call.config = static_cast<int32_t>(placement.config);
  new_call(placement).bind(call, plugin_.rope.rope, nullptr, plugin_.rope.supports);
  return run_call(&problem, late);
}

}  // namespace attncheck
