"""torch.nn.attention.varlen.varlen_attn, which runs FlashAttention-2 on packed sequences."""

import functools
from typing import Any

from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported

from_torch = functools.partial(imported, "PyTorch 2.11 or later", "torch.nn.attention.varlen")
varlen_attn = from_torch("varlen_attn", "scale", "window_size", "return_aux")
AuxRequest = from_torch("AuxRequest")


@attncheck.attention(
    device="cuda",
    dtypes=("bf16", "fp16"),
    head_dims=range(8, 257, 8),
    causal_align="per-sequence",
    backward=True,
    strided={"q": "outer", "k": "outer", "v": "outer", "do": "any"},
    align=16,
    unused_keys="any",
)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_q_len: int,
    max_kv_len: int,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    return_lse: bool,
) -> Any:
    left, right = (-1 if side is None else side for side in window or (None, None))
    return varlen_attn(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len),
        scale=scale,
        window_size=(left, 0 if causal else right),
        return_aux=AuxRequest(lse=return_lse),
    )
