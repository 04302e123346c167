#pragma once

#include <functional>

#include "fuzz/case/scope.hpp"

namespace attncheck {

// The cases in the scope that are one step simpler, boldest first, but those that need a compile last. Every
// chain of steps ends.
std::vector<Case> smaller_neighbours(const Case& c, const Scope& scope);

// Is told the least failing case so far, and those that will be tried next unless one of them fails.
using Announcer = std::function<void(const Case& smallest, const std::vector<Case>& next)>;

// Follows neighbours that still fail until none does, then puts back each default that makes no difference.
Case shrink(
    const Case& failing, const Scope& scope, const std::function<bool(const Case&)>& fails,
    const Announcer& announce = [](auto&&...) {});

// `resized` as it should be after starting from `before`: equal lengths hide the alignment, which must be the
// kernel's once they differ.
Case with_declared_alignment(Case resized, const Case& before, const OpDeclaration& declared);

// Whether the field is one of the sizes of the main tensors.
bool is_shape_field(const Field& field);

}  // namespace attncheck
