// A cause that fits only once another fault or an undeclared rounding is allowed for.
#pragma once

#include "fuzz/probe/hypotheses.hpp"
#include "fuzz/probe/precision.hpp"
#include "fuzz/probe/relatives.hpp"

namespace attncheck {

// The named mistakes, results and gradients that could matter on these cases.
AttentionHypotheses hypotheses_for(const std::vector<AttentionEvidence>& failing, size_t output);

Diagnosis conventions_that_fit_roughly(AttentionHypotheses hypotheses,
                                       const Relatives<AttentionEvidence>& relatives);

// What the sizes have in common at which the kernel makes a mistake that it does not make at others.
Statement sizes_with_mistake(const Hypothesis<AttentionEvidence>& mistake,
                             const Relatives<AttentionEvidence>& relatives);

// In the forward pass: one that fits the shrunk case, and together with another one fits all the rest.
Diagnosis two_mistakes(const std::vector<AttentionEvidence>& failing, size_t output);

// These two may throw CutShort.
Diagnosis mistake_beside_a_rounding(Runner& runner, const Relatives<AttentionEvidence>& relatives,
                                    size_t output, const Observe& observe);
Diagnosis cause_among_several(Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                              const std::vector<AttentionEvidence>& failing, size_t output);

// As plain as the kernel takes it.
Case without_options(const Runner& runner, Case c);

// Unless a case that refutes a cause fails without its options too, the kernel's one mistake is only like
// that.
bool may_have_second_fault(const Runner& runner, const Gatherer<AttentionEvidence>& gatherer,
                           const Case& refuting);

}  // namespace attncheck
