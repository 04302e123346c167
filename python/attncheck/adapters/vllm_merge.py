"""vLLM's Triton merge_attn_states."""

import torch
from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

import attncheck


@attncheck.merge(
    dtypes=("bf16", "fp16", "fp32"), empty_lse="+inf", deterministic=True, compiles_on=("dtype", "head_dim")
)
def merge(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = torch.empty_like(out_a), torch.empty_like(lse_a)
    merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
    return out, lse
