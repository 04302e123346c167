"""A flash attention kernel with one bug, which docs/tutorial.md finds and fixes."""

import torch
import triton
import triton.language as tl

import attncheck


@triton.jit
def forward(Q, K, V, Out, scale, length, DIM: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    tiles = tl.cdiv(length, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64) * length * DIM + tl.arange(0, DIM)[None, :]
    rows = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)[:, None]
    q = tl.load(Q + head + rows * DIM, rows < length, 0.0)

    highest = tl.full((TILE,), -float("inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    out = tl.zeros((TILE, DIM), tl.float32)
    start = 0
    # With NumPy 2.4, Triton 3.6's interpreter cannot run a `for` whose end is an argument.
    while start < length:
        keys = start + tl.arange(0, TILE)[:, None]
        k = tl.load(K + head + keys * DIM, keys < length, 0.0)
        v = tl.load(V + head + keys * DIM, keys < length, 0.0)
        scores = scale * tl.dot(q, k.T)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * rescale + tl.sum(weights, 1)
        out = out * rescale[:, None] + tl.dot(weights.to(v.dtype), v)
        highest = higher
        start += TILE
    tl.store(Out + head + rows * DIM, (out / total[:, None]).to(q.dtype), rows < length)


@attncheck.attention(dtypes=["fp16"], head_dims=[16, 32, 64, 128], where=["q_len<=256", "batch*heads<=4"])
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, scale: float) -> torch.Tensor:
    batch, heads, length, dim = q.shape
    out = torch.empty_like(q)
    forward[(batch * heads * triton.cdiv(length, 64),)](q, k, v, out, scale, length, dim, 64)
    return out
