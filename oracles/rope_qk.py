"""RoPE as language models call it, as a multiplication of complex numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oracles.arrays import Array, Integers, Reals
from oracles.rope import rotate

# Each result, the tensor that it is made from, and whether that turns back.
RESULTS = {"q_out": ("q", False), "k_out": ("k", False), "dq": ("dq_out", True), "dk": ("dk_out", True)}


def positions_of(tensors: Mapping[str, Array]) -> Integers:
    batch, _, tokens, _ = tensors["q"].shape
    return np.asarray(tensors.get("positions", np.tile(np.arange(tokens), (batch, 1))))


def rows_for_tokens(tensors: Mapping[str, Array], name: str) -> Array:
    """[B, 1, T, R / 2] of a table."""
    positions, table = positions_of(tensors), tensors[name]
    return np.asarray(table[np.arange(len(positions))[:, None] % len(table), positions][:, None])


def phases(tensors: Mapping[str, Array], case: Mapping[str, Any]) -> Array:
    """What each pair is multiplied by: [B, 1, T, R / 2]."""
    if "cos" in tensors:
        cos, sin = (rows_for_tokens(tensors, name).astype(np.float64) for name in ("cos", "sin"))
        return np.asarray(cos + 1j * sin)
    channels = case.get("rotary_dim", case["head_dim"])
    frequencies = float(case.get("theta", 10_000)) ** (-np.arange(0, channels, 2) / channels)
    return np.asarray(np.exp(1j * positions_of(tensors)[:, None, :, None] * frequencies))


def turned(x: Array, factors: Array, pairing: str) -> Reals:
    pairs = factors.shape[-1]
    first, second = (
        (slice(pairs), slice(pairs, 2 * pairs))
        if pairing == "split"
        else (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    )
    out = x.astype(np.float64)
    product = (out[..., first] + 1j * out[..., second]) * factors
    out[..., first], out[..., second] = product.real, product.imag
    return out


def rotate_qk(tensors: Mapping[str, Array], case: Mapping[str, Any]) -> dict[str, Reals]:
    """Every result in float64."""
    factors, pairing = phases(tensors, case), case.get("pairing", "split")
    return {
        name: turned(tensors[source], factors.conj() if turns_back else factors, pairing)
        for name, (source, turns_back) in RESULTS.items()
        if source in tensors
    }


def rounded_part(x: Array, tensors: Mapping[str, Array], case: Mapping[str, Any]) -> Array:
    """The channels of x that turn, bit for bit in the case's order of rounding."""
    batch, heads, tokens, _ = x.shape
    pairs, rounding, pairing = tensors["cos"].shape[-1], case["rounding"], case.get("pairing", "split")
    cos, sin = (
        np.broadcast_to(rows_for_tokens(tensors, name), (batch, heads, tokens, pairs))
        for name in ("cos", "sin")
    )
    merged = x[..., : 2 * pairs].swapaxes(1, 2).reshape(batch, tokens, -1)
    out = rotate(
        merged, cos, sin, rounding=rounding, pairing=pairing, fusion="none" if rounding == "eager" else "sine"
    )
    return out.reshape(batch, tokens, heads, -1).swapaxes(1, 2)
