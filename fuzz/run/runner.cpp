#include "fuzz/run/runner.hpp"

#include <fmt/format.h>

#include "fuzz/run/errors.hpp"
#include "reference/float_mode.hpp"

namespace attncheck {

Runner::Runner(const KernelAddress& address, bool exact_allocations, Observer observer, const Loader& load)
    : observer_(std::move(observer)) {
  // Loading a library built with -ffast-math turns flush-to-zero on. That mode is the kernel's, not ours.
  const DefaultFloatMode restored;
  plugin_ = load(address);
  memory_ = std::make_unique<StageMemory>(declaration().on_gpu ? open_gpu() : open_host(), exact_allocations);
  attncheck_context context = new_context();
  if (plugin_.kernel.open != nullptr && plugin_.kernel.open(&context) != ATTNCHECK_OK) {
    throw Unavailable(fmt::format("the kernel refuses this machine: {}", text_in(context.message)));
  }
  std::fegetenv(&kernel_float_mode_);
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
  require_support(placement);
  if (plugin_.hooks.before_call) plugin_.hooks.before_call(placement);
  compile_key_ = compile_key(declaration(), placement);
  call_.reset();
  call_ = std::make_unique<StagedCall>(*memory_, placement);
  call_->context = new_context();
  return *call_;
}

void Runner::run_pass(const char* pass, const std::function<attncheck_status()>& code) {
  call_->stage.dirty_workspace();
  enter(pass, code, [&] { call_->stage.download(); });
  if (!compile_key_.empty()) compiled_.insert(compile_key_ + pass);
}

void Runner::enter(const char* pass, const std::function<attncheck_status()>& code,
                   const std::function<void()>& afterwards) {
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
  error.cause = message.substr(0, std::min(message.find_first_of("0123456789"), kTellingLetters));
  throw CutShort(error);
}

void Runner::require_intact(const char* pass, const std::string& damage) {
  if (damage.empty()) return;
  // On the host, a write that reached a guard band may have gone past it, into our own memory.
  spoiled_ = !declaration().on_gpu;
  throw CutShort(failed(Failure::kMemory, pass, damage));
}

KernelRun Runner::rope(const Case& placement, const RopeProblem& problem, bool late) {
  StagedCall& staged = new_call(placement);
  attncheck_rope& call = staged.rope;
  call.size = sizeof call;
  call.rounding = bit_of(problem.rounding);
  call.pairing = bit_of(problem.pairing);
  call.config = static_cast<int32_t>(placement.config);

  Stage& stage = staged.stage;
  const uint32_t table_type = bit_of(problem.table_dtype);
  stage.input(call.x, {"x", problem.x.shape(), bit_of(problem.dtype), placement.x_view, Layout::kBshd},
              problem.x.values().data());
  stage.input(call.cos, {"cos", problem.cos.shape(), table_type, placement.cos_view},
              problem.cos.values().data());
  stage.input(call.sin, {"sin", problem.sin.shape(), table_type, placement.sin_view},
              problem.sin.values().data());
  stage.output(call.out,
               {"out", problem.x.shape(), bit_of(problem.dtype), placement.out_view, Layout::kBshd});
  stage.lay_out(declaration().zeroed_outputs);

  attncheck_context& context = staged.context;
  if (plugin_.rope.supports != nullptr)
    enter("forward", [&] { return plugin_.rope.supports(&call, &context); });
  start(stage, late);
  run_pass("forward", [&] { return plugin_.rope.rope(&call, &context); });
  require_intact("forward", stage.damage());
  KernelRun run;
  run.results.out = stage.read(call.out);
  run.forward_path = text_in(context.path);
  return run;
}

}  // namespace attncheck
