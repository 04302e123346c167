"""flash-linear-attention's Triton rotary_embedding, on one tensor whose positions count from 0."""

from typing import Any

import torch
from fla.modules.rotary import rotary_embedding

import attncheck


@attncheck.rope(
    dtypes=("bf16", "fp16", "fp32"),
    head_dims=range(2, 257, 2),
    layout="bshd",
    rounding="single",
    strided=True,
    backward=True,
    deterministic=True,
    supports=lambda case: case.batch == 1 or case.shared_tables,
    compiles_on=("dtype", "shape"),
)
def apply(q: torch.Tensor, *, cos: torch.Tensor, sin: torch.Tensor, rotary_dim: int) -> Any:
    # The tables' width tells it rotary_dim.
    return rotary_embedding(q, cos[0], sin[0])
