#include "tools/score/score.hpp"

namespace attncheck {

// Model-labelled, from the faults' descriptions. Any other fault counts as one of logic.
bool is_about_rounding(std::string_view fault) {
  constexpr auto kFaults = std::to_array<std::string_view>({"alibi-distance-narrowed",
                                                            "backward-lse-narrowed",
                                                            "bf16-accumulator",
                                                            "bias-narrowed",
                                                            "delta-narrowed",
                                                            "fp16-subnormals-flushed",
                                                            "gradients-truncated",
                                                            "merge-by-rounded-lse",
                                                            "merge-weights-narrowed",
                                                            "mesh-sum-in-input-type",
                                                            "narrow-dq-accumulator",
                                                            "narrow-row-sum",
                                                            "output-truncated",
                                                            "p-in-e4m3-unscaled",
                                                            "append-truncates-int8",
                                                            "p-truncated",
                                                            "qk-angle-bf16",
                                                            "qk-angle-tf32",
                                                            "qk-eager-fused",
                                                            "qk-frequency-narrowed",
                                                            "qk-position-narrowed",
                                                            "rope-one-rounding",
                                                            "rope-sine-rounded",
                                                            "rope-subnormals-flushed",
                                                            "rope-tables-narrowed",
                                                            "rope-ties-away",
                                                            "scale-narrowed",
                                                            "slopes-narrowed",
                                                            "undeclared-tf32",
                                                            "output-narrowed-before-division",
                                                            "output-staged-in-fp8",
                                                            "new-keys-cut-to-e5m2",
                                                            "new-keys-coarser-than-cache",
                                                            "ds-always-fp16",
                                                            "dbias-summed-in-own-type",
                                                            "split-scratch-always-fp16",
                                                            "qk-cos-and-sin-in-bf16",
                                                            "values-staged-in-fp16",
                                                            "dequantised-in-fp16",
                                                            "rope-result-truncated"});
  return std::ranges::count(kFaults, fault) > 0;
}

}  // namespace attncheck
