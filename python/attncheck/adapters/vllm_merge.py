"""vLLM's Triton merge_attn_states."""

import torch
from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported, triton_device

merge_attn_states = imported(
    "vLLM 0.36", "vllm.v1.attention.ops.triton_merge_attn_states", "merge_attn_states", "output_lse"
)


@attncheck.merge(
    device=triton_device(),
    dtypes=("bf16", "fp16", "fp32"),
    empty_lse="+inf",
    deterministic=True,
    compiles_on=("dtype", "head_dim"),
)
def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.empty_like(out_a), torch.empty_like(lse_a)
    merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
    return out, lse
