"""RoPE, bit for bit, and LTX-2's tables."""

import math
from typing import Literal

import numpy as np

from oracles.arrays import Array, Reals, Singles

# Which product goes into the addition unrounded.
Fusion = Literal["sine", "none", "cosine"]


def fma(a: Singles, b: Singles, c: Singles) -> Singles:
    """a * b + c, rounded to float32 once."""
    with np.errstate(over="ignore", invalid="ignore"):
        product, addend = a.astype(np.float64) * b, c.astype(np.float64)  # both exact
        total = product + addend
        # Knuth's two-sum: what the rounding to float64 lost.
        from_addend = total - product
        lost = (product - (total - from_addend)) + (addend - from_addend)
        # Rounding to odd keeps an inexact sum off float32's ties, so the second rounding does no harm.
        inexact_and_even = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
        return np.where(inexact_and_even, np.nextafter(total, lost * np.inf), total).astype(np.float32)


def _pairs(x: Array, cos: Array, pairing: str) -> tuple[Array, Array]:
    """Views of the first and second channels of [B, T, H * D], each in the tables' shape."""
    batch, heads, tokens, half = cos.shape
    if x.shape != (batch, tokens, heads * 2 * half):
        raise ValueError(f"tables of shape {cos.shape} do not fit x of shape {x.shape}")
    by_head = x.reshape(batch, tokens, heads, 2 * half).swapaxes(1, 2)
    if pairing == "split":
        return by_head[..., :half], by_head[..., half:]
    return by_head[..., 0::2], by_head[..., 1::2]


def rotate(x: Array, cos: Array, sin: Array, *, rounding: str, pairing: str, fusion: Fusion) -> Array:
    """x rotated in float32 arithmetic, in x's type. `rounding` is "bf16-ordered", "single" or "eager"."""
    cosine, sine = cos.astype(np.float32), sin.astype(np.float32)

    def combine(own: Singles, partner: Singles) -> Singles:
        if rounding == "eager":
            # Two types that differ are promoted to float32.
            kind = x.dtype if cos.dtype == x.dtype else np.dtype(np.float32)
            first, second = (
                (u * v).astype(kind).astype(np.float32) for u, v in ((own, cosine), (partner, sine))
            )
            return first + second
        if fusion == "cosine":
            return fma(own, cosine, partner * sine)
        product = own * cosine
        if rounding == "bf16-ordered":
            product = product.astype(x.dtype).astype(np.float32)
        return fma(partner, sine, product) if fusion == "sine" else product + partner * sine

    a, b = _pairs(x.astype(np.float32), cos, pairing)
    out = np.empty(x.shape, x.dtype)
    first, second = _pairs(out, cos, pairing)
    with np.errstate(over="ignore", invalid="ignore"):
        first[...], second[...] = combine(a, -b), combine(b, a)
    return out


def rotate_exactly(x: Array, cos: Array, sin: Array, *, pairing: str) -> Reals:
    """In float64, where both products are exact and so only their sum is rounded."""
    cosine, sine = cos.astype(np.float64), sin.astype(np.float64)
    a, b = _pairs(x.astype(np.float64), cos, pairing)
    out = np.empty(x.shape)
    first, second = _pairs(out, cos, pairing)
    first[...], second[...] = a * cosine - b * sine, b * cosine + a * sine
    return out


def ltx2_angles(heads: int, tokens: int, head_dim: int) -> Reals:
    """[H, T, D / 2], for tokens that fill frames of 16 rows and 24 columns."""
    grid = (math.ceil(tokens / (16 * 24)), 16, 24)
    indices = np.stack(np.unravel_index(np.arange(tokens), grid), axis=1)
    positions = (2 * indices + 1) / np.array(grid) - 1
    count = heads * head_dim // (2 * len(grid))
    frequencies = np.pi / 2 * 10000 ** np.linspace(0, 1, count)
    columns = (frequencies[None, :, None] * positions[:, None, :]).reshape(tokens, count * len(grid))
    # An angle of 0 is the identity.
    padded = np.pad(columns, ((0, 0), (heads * head_dim // 2 - columns.shape[1], 0)))
    return np.asarray(padded.reshape(tokens, heads, head_dim // 2).swapaxes(0, 1))
