"""Liger's Triton kernel behind liger_rotary_pos_emb."""

from typing import Any

import torch
from liger_kernel.transformers.rope import liger_rotary_pos_emb

import attncheck


@attncheck.rope(
    dtypes=("bf16", "fp16", "fp32"),
    strided=True,
    # It overwrites what is dense in [B, T, H, D] order, and a copy of anything else.
    in_place="maybe",
    backward=True,
    deterministic=True,
    compiles_on=("dtype", "batch", "heads", "kv_heads", "head_dim", "rotary_dim", "shared_tables"),
)
def apply(q: torch.Tensor, k: torch.Tensor, *, cos: torch.Tensor, sin: torch.Tensor, rotary_dim: int) -> Any:
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=rotary_dim)
