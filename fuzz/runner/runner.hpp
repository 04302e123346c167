// Calls a loaded kernel on a problem's tensors.
#pragma once

#include <cfenv>
#include <functional>
#include <set>

#include "fuzz/case/operation.hpp"
#include "fuzz/device/stage.hpp"
#include "fuzz/judge/judge.hpp"
#include "fuzz/runner/plugin.hpp"
#include "fuzz/storage/stored.hpp"

namespace attncheck {

struct KernelRun {
  Results results;
  std::string forward_path, backward_path;
};

class Runner {
 public:
  // Told "forward", "backward" or "supports" as the kernel's code starts to run, and "" when it has ended.
  using Observer = std::function<void(std::string_view pass, bool may_compile)>;

  // Throws Unavailable or BadInput.
  Runner(const KernelAddress& address, bool exact_allocations, Observer observer = {},
         const Loader& load = load_plugin);

  const Declaration& declaration() const { return plugin_.declaration; }
  Conventions conventions() const;
  // From now on, with these arguments in place of the kernel's own.
  void redeclare(const std::string& arguments);
  Device& device() const { return memory_->device(); }
  GpuRoom room() const;
  const Hooks& hooks() const { return plugin_.hooks; }
  // Throws CutShort if the kernel refuses the case without seeing its tensors.
  void require_support(const Case& c) const;
  // Whether a fault has made this process unfit for another case.
  bool spoiled() const { return spoiled_; }
  void spoil() { spoiled_ = true; }
  // As in CheckOptions.
  bool stays_near() const { return stays_near_; }
  void stay_near(bool stays) { stays_near_ = stays; }

  // `placement` gives the views, the blocks, the launch configuration and whether LSE is returned. With
  // `late` the inputs arrive after a pause, which shows work on the wrong stream. Both throw CutShort.
  KernelRun attention(const Case& placement, const AttentionProblem& problem, bool late = false,
                      const StorageVariation& variation = {});
  KernelRun rope(const Case& placement, const RopeProblem& problem, bool late = false);
  KernelRun call(const Case& placement, const RopeQkProblem& problem, bool late = false);
  KernelRun call(const Case& placement, const MergeProblem& problem, bool late = false);

  // See StageMemory. "" ends it.
  void clear_only(std::string name) { memory_->clear_only(std::move(name)); }
  // Frees the last call's tensors, and the memory that is kept for the next.
  void release_memory();

  // Repeats the last call on the tensors that it left behind, and returns the seconds of each pass.
  std::vector<double> time_last_call(Index config);

 private:
  using Code = std::function<attncheck_status()>;

  // A call's tensors stay until the next one, so that it can be timed.
  struct StagedCall {
    StagedCall(StageMemory& memory, const Case& c) : placement(c), stage(memory, c.align) {}

    // Keeps one of the header's calls, and binds the kernel's functions to it. All but the first may be null.
    template <class Call>
    Call& bind(const Call& call, attncheck_status (*forward)(const Call*, attncheck_context*),
               std::type_identity_t<decltype(forward)> backward,
               std::type_identity_t<decltype(forward)> supports) {
      const auto kept = std::make_shared<Call>(call);
      const auto bound = [&](auto function) -> Code {
        return [=, this] { return function != nullptr ? function(kept.get(), &context) : ATTNCHECK_OK; };
      };
      fields = kept.get();
      config = &kept->config;
      ask_support = bound(supports);
      passes = {bound(forward)};
      if (backward != nullptr) passes.push_back(bound(backward));
      return *kept;
    }

    std::vector<const attncheck_tensor*> outputs_of(Pass pass) const;

    Case placement;
    Stage stage;
    attncheck_context context{};
    void* fields = nullptr;
    int32_t* config = nullptr;
    Code ask_support;
    std::function<size_t()> workspace_bytes = [] { return 0; };
    std::vector<Code> passes;  // by Pass
    bool is_one_rank = false;
  };

  StagedCall& new_call(const Case& placement);
  // Lays the problem's tensors out as the placement says, and runs each pass of the bound call.
  KernelRun run_call(AnyProblem problem, bool late);
  // The same, once the tensors have been named to the stage.
  KernelRun run_passes(bool late);
  KernelRun attention_call(const Case& placement, const AttentionProblem& problem, Index rank, bool late,
                           const StorageVariation& variation = {});
  attncheck_attention& bind_attention(const Case& placement, const AttentionProblem& problem,
                                      const StoredAttention& stored, Index rank);
  void require_pool_left_alone(const Case& placement, const AttentionProblem& problem,
                               const StoredAttention& stored);
  // Leaves the staged call with the values of `stored`, and a replay of the graph as its forward pass.
  void capture_on_other_values(const Case& placement, const AttentionProblem& problem,
                               const StoredAttention& stored);
  KernelRun attention_by_rank(const Case& placement, const AttentionProblem& problem, bool late);

  // Asks whether the kernel takes the call, and gives it the workspace that it wants.
  void prepare();
  void give_workspace(size_t bytes);
  double time_pass(Pass pass);

  attncheck_context new_context() const;
  void start(Stage& stage, bool late);
  // Runs the kernel's code, in its own floating-point mode. With `afterwards`, it then queues that and waits.
  void enter(const char* pass, const Code& code, const std::function<void()>& afterwards = {});
  // One pass on the staged tensors, which are then downloaded.
  void run_pass(const char* pass, const Code& code);
  void require_intact(const char* pass, const std::string& damage);

  Plugin plugin_;
  Declaration as_loaded_;
  std::string redeclared_;
  std::unique_ptr<StageMemory> memory_;
  std::unique_ptr<StagedCall> call_;
  Observer observer_;
  std::fenv_t kernel_float_mode_{};
  bool spoiled_ = false, stays_near_ = false;
  std::string compile_key_;  // of the call
  std::set<std::string> compiled_;
  std::array<double, 2> host_seconds_{};  // that the last timed passes took to launch
};

// The text in a buffer that a kernel may have left without an end.
template <size_t kSize>
std::string text_in(const char (&buffer)[kSize]) {
  return {buffer, std::find(buffer, buffer + kSize, '\0')};
}

}  // namespace attncheck
