"""transformers' apply_rotary_pos_emb, as Llama and most other models have it."""

from typing import Any

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import attncheck


@attncheck.rope(
    dtypes=("bf16", "fp16", "fp32"), rounding="eager", strided=True, backward=True, deterministic=True
)
def apply(q: torch.Tensor, k: torch.Tensor, *, cos: torch.Tensor, sin: torch.Tensor) -> Any:
    # Its tables hold each angle twice.
    return apply_rotary_pos_emb(q, k, cos.tile(2), sin.tile(2))
