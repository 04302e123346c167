// Loads a kernel from a shared library.
#pragma once

#include <functional>
#include <string>

#include "fuzz/case/declaration.hpp"
#include "fuzz/judge/judge.hpp"
#include "fuzz/protocol/request.hpp"

namespace attncheck {

// What a kernel in Python is told beyond the header's call. Each may be empty.
struct Hooks {
  std::function<void(const Case&)> require_support;  // throws CutShort
  std::function<void(const Case&)> before_call;
  std::function<void(Layout)> change_layout;
  // The next forward pass is to be captured in a graph, and the one after it replayed.
  std::function<void()> before_capture;
  // The most that the framework held on a GPU since this was last asked, beyond what it held then.
  std::function<double()> peak_bytes;
  std::function<void()> before_timing;  // of the last call
  // From now on each call joins the script at that path, before it is made. "" ends that.
  std::function<void(const std::string& path, bool copy_source)> record_calls;
  // What the last call should have given, on those query rows if they are a sample.
  std::function<void(const PerOutput<Expected>&, const std::vector<Index>& rows)> record_expected;
};

// The library's structs at this build's sizes. Fields that the library does not know are zero.
struct Plugin {
  attncheck_kernel kernel{};
  attncheck_attention_declaration attention{};
  attncheck_rope_declaration rope{};
  attncheck_rope_qk_declaration rope_qk{};
  attncheck_merge_declaration merge{};
  Declaration declaration;
  Hooks hooks;
  bool spans_gpus = false;  // it opens several, and communicates among them
};

using Loader = std::function<Plugin(const KernelAddress&)>;

// Throws Unavailable if it declares nonsense.
Plugin read_plugin(const attncheck_kernel* theirs);

// Throws Unavailable if the library does not load or declares nonsense, and BadInput for an unknown name.
Plugin load_plugin(const KernelAddress& address);

// Every kernel of a library, without opening any.
std::vector<Declaration> declarations_in(const std::string& library);

}  // namespace attncheck
