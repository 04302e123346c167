// What the tensors of one call tell of a failure, with no kernel to call again.
#pragma once

#include "fuzz/judge/given_results.hpp"
#include "fuzz/probe/evidence.hpp"

namespace attncheck {

// `failure` is what judge_given made of the call. Returns the cause, or nothing; not the location.
Diagnosis causes_in_call(const GivenCall& call, const AttentionEvidence& failure);

AttentionEvidence as_evidence(const Case& subject, const Conventions& conventions, JudgedCall judged);

// Masks that kernels apply by mistake. Where a kernel can be called, its mask is read back instead.
Mistakes mask_mistakes(const Case& c);
// Those of them that move one edge by one key.
Mistakes moved_edges(const Case& c);

// That the run of keys is lost without which a row of O comes nearest to the kernel's: the first keys, the
// last ones, or one block. No row of the evidence is left out of its sample.
Mistake likeliest_lost_keys(const AttentionEvidence& evidence, Index b, Index h, Index i);

}  // namespace attncheck
