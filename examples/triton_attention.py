"""attncheck gate examples/triton_attention.py:attention
attncheck tune examples/triton_attention.py:attention"""

import torch
import triton
import triton.language as tl
from torch import Tensor

import attncheck


@triton.jit(do_not_specialize=["queries", "keys"])
def forward(  # type: ignore[no-untyped-def]  # Triton evaluates annotations
    q_start,
    k_start,
    v_start,
    out_start,
    scale,
    queries,
    keys,
    WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    TILE_Q: tl.constexpr,
    TILE_KV: tl.constexpr,
):
    tiles = tl.cdiv(queries, TILE_Q)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE_Q
    rows = first + tl.arange(0, TILE_Q)[:, None]
    channels = tl.arange(0, WIDTH)[None, :]
    own = (head * queries + rows) * WIDTH + channels
    q = tl.load(q_start + own, rows < queries, 0.0)

    highest = tl.full((TILE_Q,), -float("inf"), tl.float32)
    total = tl.zeros((TILE_Q,), tl.float32)
    out = tl.zeros((TILE_Q, WIDTH), tl.float32)
    end = tl.minimum(keys, first + TILE_Q) if CAUSAL else keys
    for start in range(0, end, TILE_KV):
        columns = start + tl.arange(0, TILE_KV)
        theirs = (head * keys + columns[:, None]) * WIDTH + channels
        k = tl.load(k_start + theirs, columns[:, None] < keys, 0.0)
        v = tl.load(v_start + theirs, columns[:, None] < keys, 0.0)
        limit = tl.minimum(keys, rows + 1) if CAUSAL else keys
        scores = tl.where(columns[None, :] < limit, scale * tl.dot(q, k.T), -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * fade + tl.sum(weights, 1)
        out = out * fade[:, None] + tl.dot(weights.to(v.dtype), v)
        highest = higher
    tl.store(out_start + own, (out / total[:, None]).to(q.dtype), rows < queries)


@attncheck.attention(
    dtypes=["bf16", "fp16"],
    head_dims=[16, 32, 64, 128],
    cross=True,
    compiles_on=["dtype", "head_dim", "causal", "config"],
    configs={
        "64x64-4-warps": {"TILE_Q": 64, "TILE_KV": 64, "num_warps": 4},
        "128x64-4-warps": {"TILE_Q": 128, "TILE_KV": 64, "num_warps": 4},
        "128x64-8-warps": {"TILE_Q": 128, "TILE_KV": 64, "num_warps": 8},
    },
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, config: dict[str, int]
) -> Tensor:
    batch, heads, queries, width = q.shape
    out = torch.empty_like(q)
    grid = (batch * heads * triton.cdiv(queries, config["TILE_Q"]),)
    forward[grid](q, k, v, out, scale, queries, k.shape[2], width, causal, **config)
    return out
