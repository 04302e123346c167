#pragma once

#include "fuzz/runner/plugin.hpp"
#include "python/core/module.hpp"

namespace attncheck {

struct Entries {
  attncheck_attention_fn forward, backward;
  attncheck_rope_fn rope;
  attncheck_rope_qk_fn rope_qk_forward, rope_qk_backward;
  attncheck_merge_fn merge;
};

// The plug-in that a Session's decorator declares, with these functions. Throws Unavailable.
Plugin plugin_of(nb::handle session, const Entries& entries);

}  // namespace attncheck
