"""Kernels that are subtly wrong, for watched_model.py."""

from collections.abc import Callable

import torch
from torch import Tensor

import attncheck

NAMES = ["high_scale", "sees_next_key", "loses_a_tiles_last_key", "phantom_key"]


def kernel_with(
    factor: float = 1, hides: Callable[[Tensor, Tensor], Tensor] = torch.lt, phantoms: int = 0
) -> attncheck.Kernel:
    """`hides` takes the positions of the queries and of the keys."""

    @attncheck.attention(
        gqa=True, cross=True, strided=True, causal_align="bottom-right", where="q_len<=kv_len"
    )
    def kernel(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
        scores, keys = factor * scale * (q.float() @ k.mT), torch.arange(k.shape[2])
        if causal:
            scores = scores.masked_fill(hides(keys[-q.shape[2] :, None], keys), -torch.inf)
        weights = torch.nn.functional.pad(scores, (0, phantoms)).softmax(-1)
        return (weights[..., : k.shape[2]] @ v).to(q.dtype)

    return kernel


high_scale = kernel_with(factor=1.01)
sees_next_key = kernel_with(hides=lambda i, j: j > i + 1)
loses_a_tiles_last_key = kernel_with(hides=lambda i, j: (j > i) | ((j % 64 == 63) & (j < i)))
phantom_key = kernel_with(phantoms=1)
