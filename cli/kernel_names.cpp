#include "cli/kernel_names.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "fuzz/run/errors.hpp"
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

fs::path plugin_path(const char* file) { return fs::path(own_executable()).parent_path() / "plugins" / file; }

bool names_cuda_built_in(const std::string& name) {
  return name == "cuda" || name == "cuda-portable" || name == "cuda-hopper" ||
         name.starts_with("fault:cuda-") || name.starts_with("variant:cuda-");
}

// "path/lib.so" or "path/lib.so:NAME". A colon may also be part of the path.
KernelAddress library_address(const std::string& name) {
  const size_t colon = name.rfind(':');
  std::error_code ignored;
  if (fs::is_regular_file(name, ignored)) return {fs::absolute(name), ""};
  if (colon != std::string::npos && fs::is_regular_file(name.substr(0, colon), ignored)) {
    return {fs::absolute(name.substr(0, colon)), name.substr(colon + 1)};
  }
  throw Unavailable(fmt::format("the kernel did not load: there is no file {}", in_quotes(name)));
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
  return kernels;
}

KernelAddress resolve_kernel(const std::string& name) {
  const bool is_path = name.find('/') != std::string::npos || name.find(".so") != std::string::npos;
  if (name.ends_with(".py") || name.find(".py:") != std::string::npos ||
      (!is_path && (name.starts_with("torch-") || name.starts_with("jax-")))) {
    throw Unavailable(
        "the kernel did not load: this attncheck cannot judge Python kernels, only shared libraries");
  }
  if (is_path) return library_address(name);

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
        "no GPU kernels: this attncheck was built without CUDA, which needs nvcc 12.3 or later");
  }
  if (kernels.empty())
    throw Unavailable(fmt::format("the built-in kernels are missing from {}", plugin_path("").string()));
  throw BadInput(unknown_name("kernel", name, names));
}

}  // namespace attncheck
