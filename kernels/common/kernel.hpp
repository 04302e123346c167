// The C++ face of the plug-in header, for this project's own kernels. Failures are exceptions here.
#pragma once

#include <attncheck/plugin.h>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace attncheck::kernels {

// Thrown for a call, or a machine, that a kernel does not serve. Any other exception is an error.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  // Why the kernel cannot take the call, or "" if it can. Like workspace_bytes, it reads no element.
  virtual std::string refusal(const attncheck_attention& /*call*/) const { return {}; }
  virtual size_t workspace_bytes(const attncheck_attention& /*call*/) const { return 0; }
  // Whether the positions may be [B, S]. One call can then serve several ranks, with their batch rows
  // stacked.
  virtual bool takes_positions_by_batch() const { return false; }
  virtual void forward(const attncheck_attention& call, attncheck_context& context) const = 0;
  virtual void backward(const attncheck_attention& call, attncheck_context& context) const = 0;
};

class RopeKernel {
 public:
  virtual ~RopeKernel() = default;

  virtual std::string refusal(const attncheck_rope& /*call*/) const { return {}; }
  virtual void apply(const attncheck_rope& call, attncheck_context& context) const = 0;
};

class RopeQkKernel {
 public:
  virtual ~RopeQkKernel() = default;

  virtual void forward(const attncheck_rope_qk& call, attncheck_context& context) const = 0;
  virtual void backward(const attncheck_rope_qk& call, attncheck_context& context) const = 0;
};

class MergeKernel {
 public:
  virtual ~MergeKernel() = default;

  virtual void merge(const attncheck_merge& call, attncheck_context& context) const = 0;
};

inline void report_path(attncheck_context& context, const char* path) {
  std::snprintf(context.path, sizeof context.path, "%s", path);
}

}  // namespace attncheck::kernels
