#pragma once

#include "python/core/module.hpp"

namespace attncheck {

void bind_given_calls(nb::module_& module);

}  // namespace attncheck
