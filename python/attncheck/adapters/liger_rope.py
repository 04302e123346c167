"""Liger's Triton kernel behind liger_rotary_pos_emb."""

from typing import Any

from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported, triton_device

liger_rotary_pos_emb = imported(
    "liger-kernel 0.8.7 or later", "liger_kernel.transformers.rope", "liger_rotary_pos_emb", "rotary_dim"
)


@attncheck.rope(
    device=triton_device(),
    dtypes=("bf16", "fp16", "fp32"),
    # It computes in the tables' type, which in a model is that of Q, or float32 under autocast.
    table_dtypes=("bf16", "fp16", "fp32"),
    supports=lambda case: case.table_dtype in (case.dtype, "fp32"),
    # One program holds all the heads of a token, and Triton takes minutes to compile a much larger one.
    where="heads*rotary_dim<=16384",
    strided=True,
    # It overwrites what is dense in [B, T, H, D] order, and a copy of anything else.
    in_place="maybe",
    backward=True,
    deterministic=True,
    compiles_on=(
        *("dtype", "table_dtype", "shared_tables"),
        *("batch", "heads", "kv_heads", "head_dim", "rotary_dim"),
    ),
)
def apply(q: Tensor, k: Tensor, *, cos: Tensor, sin: Tensor, rotary_dim: int) -> Any:
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=rotary_dim)
