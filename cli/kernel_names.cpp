#include "cli/kernel_names.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "fuzz/protocol/errors.hpp"
#include "reference/bad_input.hpp"
#include "reference/spelling.hpp"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

struct Library {
  Shelf shelf;
  const char* file;
  const char* prefix;
};

constexpr std::array<Library, 6> kLibraries{{{Shelf::kKernels, "cpu.so", ""},
                                             {Shelf::kKernels, "cuda.so", ""},
                                             {Shelf::kVariants, "variants.so", "variant:"},
                                             {Shelf::kVariants, "cuda_variants.so", "variant:"},
                                             {Shelf::kFaults, "faults.so", "fault:"},
                                             {Shelf::kFaults, "cuda_faults.so", "fault:"}}};

struct Adapter {
  const char *name, *module, *function, *description;
  bool needs_gpu;
};

constexpr auto kAdapters = std::to_array<Adapter>(
    {{"torch-cudnn", "sdpa", "cudnn", "PyTorch's scaled_dot_product_attention on cuDNN", true},
     {"torch-flash", "sdpa", "flash", "the same on FlashAttention-2, or on PyTorch's CPU kernel", false},
     {"torch-efficient", "sdpa", "efficient", "the same on the memory-efficient kernel", true},
     {"torch-math", "sdpa", "math", "the same, unfused", false},
     {"torch-flex", "flex", "flex", "compiled FlexAttention", false},
     {"torch-varlen", "varlen", "varlen", "PyTorch's varlen_attn, on packed sequences", true},
     {"jax-xla", "jax_nn", "xla", "jax.nn.dot_product_attention on XLA", false},
     {"jax-cudnn", "jax_nn", "cudnn", "the same on cuDNN", true},
     {"jax-pallas", "pallas", "pallas", "JAX's Pallas attention for GPUs", true},
     {"jax-pallas-paged", "pallas_paged", "paged", "JAX's Pallas paged attention for GPUs", true},
     {"vllm", "vllm_triton", "unified", "vLLM's Triton unified attention", true},
     {"vllm-merge", "vllm_merge", "merge", "vLLM's Triton merge_attn_states", true},
     {"sglang-decode", "sglang_triton", "decode", "SGLang's Triton decode attention", true},
     {"sglang-extend", "sglang_triton", "extend", "SGLang's Triton extend attention", true},
     {"flashinfer-decode", "flashinfer_paged", "decode", "FlashInfer's paged decode", true},
     {"flashinfer-prefill", "flashinfer_paged", "prefill", "FlashInfer's paged prefill", true},
     {"transformers-rope", "transformers_rope", "apply", "transformers' apply_rotary_pos_emb", false},
     {"liger-rope", "liger_rope", "apply", "Liger's Triton RoPE", true},
     {"fla-rope", "fla_rope", "apply", "flash-linear-attention's Triton RoPE", true},
     {"onnxruntime-rope", "onnxruntime_rope", "apply", "ONNX Runtime's RotaryEmbedding, on the CPU", false}});

fs::path plugin_path(const char* file) { return fs::path(own_executable()).parent_path() / "plugins" / file; }

bool names_cuda_built_in(const std::string& name) {
  return name == "cuda" || name.starts_with("cuda-") || name.starts_with("fault:cuda-") ||
         name.starts_with("variant:cuda-");
}

bool is_source_file(const fs::path& path) {
  return std::ranges::count(std::array{".c", ".cc", ".cpp", ".cu"}, path.extension()) > 0;
}

// "path/lib.so", "path/lib.so:NAME" or "path/file.py:NAME". A colon may also be part of the path.
KernelAddress file_address(const std::string& name) {
  std::error_code ignored;
  const size_t colon =
      fs::is_regular_file(name, ignored) ? name.size() : std::min(name.rfind(':'), name.size());
  const std::string path = name.substr(0, colon);
  if (!fs::is_regular_file(path, ignored))
    throw Unavailable(fmt::format("the kernel did not load: there is no file {}", in_quotes(path)));
  return {fs::absolute(path), name.substr(std::min(colon + 1, name.size())), path.ends_with(".py")};
}

}  // namespace

std::string own_executable() { return fs::read_symlink("/proc/self/exe"); }

std::vector<BuiltIn> built_ins(Shelf shelf) {
  std::vector<BuiltIn> kernels;
  for (const Library& library : kLibraries) {
    const fs::path path = plugin_path(library.file);
    if (library.shelf != shelf || !fs::exists(path)) continue;
    for (const Declaration& kernel : declarations_in(path)) {
      kernels.push_back(
          {library.prefix + kernel.name, {path, kernel.name}, kernel.description, kernel.on_gpu});
    }
  }
  for (const Adapter& adapter : std::span(kAdapters).first(shelf == Shelf::kKernels ? kAdapters.size() : 0)) {
    kernels.push_back({adapter.name,
                       {std::string("attncheck.adapters.") + adapter.module, adapter.function, true},
                       adapter.description,
                       adapter.needs_gpu});
  }
  return kernels;
}

bool names_a_file(const std::string& name) {
  return name.find('/') != std::string::npos || name.find(".so") != std::string::npos ||
         name.find(".py") != std::string::npos;
}

KernelAddress resolve_kernel(const std::string& name) {
  if (is_source_file(name)) {
    throw BadInput(fmt::format(
        "{} is source code: compile it into a shared library, and give that (see docs/plug-ins.md)",
        in_quotes(name)));
  }
  if (names_a_file(name)) return file_address(name);

  const Shelf shelf = name.starts_with("fault:")     ? Shelf::kFaults
                      : name.starts_with("variant:") ? Shelf::kVariants
                                                     : Shelf::kKernels;
  const std::vector<BuiltIn> kernels = built_ins(shelf);
  std::vector<std::string_view> names;
  for (const BuiltIn& kernel : kernels) {
    if (kernel.name == name) return kernel.address;
    names.push_back(kernel.name);
  }
  if (names_cuda_built_in(name) && !fs::exists(plugin_path("cuda.so"))) {
    throw Unavailable(
        "no GPU kernels: this attncheck was built without its own CUDA kernels, which yours do not need. "
        "To get them, run `ATTNCHECK_CUDA=ON pip install .` or `make` in its source folder, "
        "with nvcc 12.3 or later");
  }
  if (!fs::exists(plugin_path("cpu.so")))
    throw Unavailable(fmt::format("the built-in kernels are missing from {}", plugin_path("").string()));
  throw BadInput(unknown_name("kernel", name, names) +
                 " (yours is file.py:function or ./lib.so, and `attncheck list` has the built-in ones)");
}

}  // namespace attncheck
