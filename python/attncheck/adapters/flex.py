"""Compiled FlexAttention, with every mask as a mask_mod and every score option as a score_mod."""

from typing import Any

import attncheck
from attncheck.adapters._libraries import needing

with needing("PyTorch 2.9 or later"):
    import torch
    from torch import Tensor
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

ON_GPU = torch.cuda.is_available()
OPEN_SIDE = 2**31 - 1

# TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which NVIDIA's containers set, would make it multiply float32 in TF32.
torch.set_float32_matmul_precision("highest")

compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


@attncheck.attention(
    dtypes=("bf16", "fp16", "fp32"),
    bias_dtypes=("bf16", "fp16", "fp32"),
    head_dims=range(16, 257),
    v_head_dims=range(16, 257),
    gqa=True,
    cross=True,
    strided=True,
    shared_rows=True,
    empty_lse="-inf",
    backward=ON_GPU,
    gradients=["bias", "lse"] if ON_GPU else [],
    where=() if ON_GPU else "return_lse=false",
    compiles_on=(
        *("dtype", "shape", "strides", "scale", "softcap", "causal", "prefix", "window", "segments"),
        *("kv_lens", "mask", "bias", "alibi", "return_lse", "dbias", "dlse", "shared_rows"),
    ),
)
def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    causal: bool,
    prefix: int | None,
    window: tuple[int | None, int | None] | None,
    q_segments: Tensor | None,
    kv_segments: Tensor | None,
    kv_lens: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    softcap: float | None,
    return_lse: bool,
) -> Any:
    batch, heads, queries, keys = *q.shape[:3], k.shape[2]
    left, right = (OPEN_SIDE if side is None else side for side in window or (None, None))
    pair_mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    pair_bias = None if bias is None else bias.expand(batch, heads, queries, keys)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j >= 0
        if causal:
            seen = (j <= i) | (j < prefix) if prefix else j <= i
        if window is not None:
            seen = seen & (i - j <= left) & (j - i <= right)
        if q_segments is not None and kv_segments is not None:
            seen = seen & (q_segments[b, i] == kv_segments[b, j])
        if kv_lens is not None:
            seen = seen & (j < kv_lens[b])
        return seen if pair_mask is None else seen & pair_mask[b, h, i, j]

    def modified(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if pair_bias is not None:
            score = score + pair_bias[b, h, i, j]
        return score if alibi_slopes is None else score - alibi_slopes[h] * (i - j).abs()

    blocks = None
    if causal or any(option is not None for option in (window, q_segments, kv_lens, mask)):
        by_batch = any(option is not None for option in (q_segments, kv_lens, mask))
        sizes = (batch if by_batch else None, None if mask is None else heads, queries, keys)
        blocks = create_block_mask(visible, *sizes, device=q.device)
    wanted = AuxRequest(lse=True) if return_lse else None
    result: Any = compiled(
        q, k, v, modified, blocks, scale, enable_gqa=heads != k.shape[1], return_aux=wanted
    )
    return (result[0], result[1].lse) if return_lse else result
