"""One rank of zigzag context parallelism. attncheck starts the ranks, deals the shards, gathers the result.

attncheck gate examples/torch_distributed.py:attention
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import attncheck


def gathered(shard: Tensor, group: dist.ProcessGroup, axis: int) -> Tensor:
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return torch.cat(shards, axis)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, queries: Tensor, keys: Tensor) -> Tensor:
    visible = keys >= 0  # -1 is padding
    if causal:
        # A padding query's result is dropped, but it must see a key, or its NaN would reach dK and dV.
        visible = visible & (keys <= queries.clamp(min=0)[:, None])
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights: Tensor = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return weights @ v


def gradients(
    do: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: None,
    *,
    causal: bool,
    group: dist.ProcessGroup,
    rank: int,
    q_positions: Tensor,
    kv_positions: Tensor,
) -> Any:
    whole = [x.float().requires_grad_() for x in (q, gathered(k, group, 2), gathered(v, group, 2))]
    with torch.enable_grad():
        again = attend(whole[0], whole[1], whole[2], causal, q_positions, gathered(kv_positions, group, 0))
    dq, dk, dv = (x.contiguous() for x in torch.autograd.grad(again, whole, do.float()))
    for share in (dk, dv):
        dist.all_reduce(share, group=group)
    return [x.to(q.dtype) for x in (dq, dk.chunk(group.size(), 2)[rank], dv.chunk(group.size(), 2)[rank])]


@attncheck.attention(
    sharding="zigzag", meshes=[1, 2, 3], head_dims=range(8, 129, 8), cross=True, backward=gradients
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    group: dist.ProcessGroup,
    rank: int,
    q_positions: Tensor,
    kv_positions: Tensor,
) -> Tensor:
    k, v, keys = gathered(k, group, 2), gathered(v, group, 2), gathered(kv_positions, group, 0)
    return attend(q.float(), k.float(), v.float(), causal, q_positions, keys).to(q.dtype)
