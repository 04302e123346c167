// Kernels that try to derail a run. Most do so only when kv_len is 7, and are right otherwise.
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "kernels/cpu/listing.hpp"

namespace attncheck::kernels {
namespace {

template <void (*kMisdeed)()>
struct AtSeven : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    if (call.k.shape[2] == 7) kMisdeed();
    Flash::forward(call, context);
  }
};

void segfault() { std::raise(SIGSEGV); }
void leave() { std::exit(0); }
void complain() { throw std::runtime_error("bad \x1b[31m <&\"'> \xff\nlaunch"); }
// As a cache does that has kept a plan which failed to build.
void complain_then_segfault() {
  static bool has_complained = false;
  std::exchange(has_complained, true) ? segfault() : complain();
}
void refuse() { throw Unsupported("seven is unlucky"); }

void fail_assertion() {
  std::puts("tile 3 is out of range");
  std::abort();
}

void hang() {
  for (;;) pause();
}

void flood() {
  const std::string noise = "{\"kind\": 2}\n" + std::string(4000, 'x');
  for (int n = 0; n < 2000; ++n) std::fputs(noise.c_str(), n % 2 == 0 ? stdout : stderr);
}

// Fails as a C program would, once the system has no more to give.
void leak() {
  constexpr size_t kBytes = size_t{64} << 20;
  if (mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) ==
      MAP_FAILED)
    std::abort();
}

void find_no_memory() { throw std::bad_alloc(); }

// For the mock driver, whose memory is the host's. Its path names the GPU that it was given.
struct NamesItsGpu : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    Flash::forward(call, context);
    const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
    report_path(context, visible != nullptr ? visible : "any");
  }
};

// The mock driver has no streams. This gives what a launch on stream 0 would: nothing, unless that is the
// caller's.
struct OnStreamZero : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    if (context.stream == nullptr) Flash::forward(call, context);
  }
};

// Its scale is wrong, and it faults on the Q of zeros that only a probe gives it.
struct FaultsInProbe : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    if (*static_cast<const uint16_t*>(call.q.data) == 0) setenv("MOCK_GPU_FAULT", "1", 1);
    Call other = call;
    other.scale *= 3;
    Flash::forward(other, context);
  }
};

// Its scale is as slightly wrong as a rounding, and it faults in the call that FAULTY_CALL numbers.
struct FaultsInCall : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    static int calls = 0;
    if (std::to_string(++calls) == std::getenv("FAULTY_CALL")) setenv("MOCK_GPU_FAULT", "1", 1);
    Call other = call;
    other.scale *= 1.01F;
    Flash::forward(other, context);
  }
};

// A wrong address, which at one size is not mapped.
struct StraysThenFaults : Flash {
  int64_t kv_head_of(const Call& call, int64_t h) const override {
    if (call.q.shape[1] == 6 && call.k.shape[1] == 2) segfault();
    return h % call.k.shape[1];
  }
};

struct WritesPastOut : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    Flash::forward(call, context);
    static_cast<char*>(
        call.out.data)[call.out.shape[0] * call.out.stride[0] * element_bytes(call.out.dtype)] = 0;
  }
};

template <size_t kBytes>
struct WantsWorkspace : Flash {
  size_t workspace_bytes(const Call& /*call*/) const override { return kBytes; }
};

struct RefusesCausal : Flash {
  std::string refusal(const Call& call) const override {
    return call.causal != 0 ? "no causal mask after all" : "";
  }
};

// Keeps the first call's scale for good.
struct CachesScale : Flash {
  float scale(const Call& call) const override {
    static const float first = call.scale;
    return first;
  }
};

struct LosesEveryFifthCall : Flash {
  void forward(const Call& call, attncheck_context& context) const override {
    static int calls = 0;
    if (++calls % 5 != 0) Flash::forward(call, context);
  }
};

// Right on every call, but not with the same bits.
struct AlternatesTiles : Flash {
  int64_t key_tile() const override { return calls % 2 == 0 ? 64 : 8; }
  void forward(const Call& call, attncheck_context& context) const override {
    ++calls;
    Flash::forward(call, context);
  }
  mutable int calls = 0;
};

struct ThreeFaults : AtSeven<segfault> {
  float alibi(const Query& query, int64_t n) const override { return -Flash::alibi(query, n); }
  int64_t kv_head_of(const Call& call, int64_t h) const override { return h % call.k.shape[1]; }
};

// The first fault needs no feature and no size, so every failure has all that it needs.
struct ThreeWrongResults : Flash {
  float scale(const Call& call) const override {
    return call.k.shape[2] % 2 == 1 ? 3 * call.scale : call.scale;
  }
  float alibi(const Query& query, int64_t n) const override { return -Flash::alibi(query, n); }
  int64_t kv_head_of(const Call& call, int64_t h) const override { return h % call.k.shape[1]; }
};

}  // namespace
}  // namespace attncheck::kernels

const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  using namespace attncheck::kernels;
  static const Catalogue catalogue = [] {
    Catalogue kernels;
    kernels.add(cpu_listing<AtSeven<segfault>>("segfault", ""));
    kernels.add(cpu_listing<AtSeven<fail_assertion>>("abort", ""));
    kernels.add(cpu_listing<AtSeven<leave>>("exit", ""));
    kernels.add(cpu_listing<AtSeven<complain>>("error", ""));
    kernels.add(cpu_listing<AtSeven<complain_then_segfault>>("error-then-segfault", ""));
    kernels.add(cpu_listing<AtSeven<refuse>>("refuse", ""));
    kernels.add(cpu_listing<AtSeven<hang>>("hang", ""));
    kernels.add(cpu_listing<AtSeven<flood>>("flood", ""));
    kernels.add(cpu_listing<AtSeven<leak>>("leak", ""));
    kernels.add(cpu_listing<AtSeven<find_no_memory>>("no-memory", ""));
    kernels.add(cpu_listing<WantsWorkspace<size_t{1} << 33>>("large-workspace", ""));
    kernels.add(cpu_listing<WantsWorkspace<size_t{1} << 40>>("absurd-workspace", ""));
    for (Listing on_gpu : {cpu_listing<NamesItsGpu>("on-mock-gpu", ""),
                           cpu_listing<AtSeven<segfault>>("mock-gpu-segfault", ""),
                           cpu_listing<OnStreamZero>("mock-gpu-stream-0", ""),
                           cpu_listing<FaultsInProbe>("mock-gpu-probe-fault", ""),
                           cpu_listing<FaultsInCall>("mock-gpu-late-fault", ""),
                           cpu_listing<WritesPastOut>("mock-gpu-overrun", "")}) {
      on_gpu.device = ATTNCHECK_DEVICE_CUDA;
      kernels.add(on_gpu);
    }
    kernels.add(cpu_listing<RefusesCausal>("refuses-causal", ""));
    kernels.add(cpu_listing<CachesScale>("caches-scale", ""));
    kernels.add(cpu_listing<LosesEveryFifthCall>("loses-calls", ""));
    kernels.add(cpu_listing<AlternatesTiles>("nondeterministic", ""));
    kernels.add(cpu_listing<StraysThenFaults>("strays-then-faults", ""));
    kernels.add(cpu_listing<ThreeFaults>("three-faults", ""));
    kernels.add(cpu_listing<ThreeWrongResults>("three-wrong-results", ""));
    Listing unloadable = cpu_listing("crashes-on-open", "");
    unloadable.require_machine = fail_assertion;
    kernels.add(unloadable);
    Listing typeless = cpu_listing("no-dtypes", "");
    typeless.attention_declaration.dtypes = 0;
    kernels.add(typeless);
    return kernels;
  }();
  return catalogue.at(index);
}
