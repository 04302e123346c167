"""Merging two partial results, as attention over two keys whose scores are the LSEs."""

import numpy as np

from oracles.arrays import Array, Reals


def merge(out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, base: float) -> dict[str, Reals]:
    """Each out is [..., D] and each LSE [...]. An infinite LSE marks a side without keys."""
    scores = np.stack([lse_a, lse_b]).astype(np.float64) * np.log(base)
    is_empty = np.isinf(scores)
    scores[is_empty] = -np.inf
    lse = np.logaddexp(*scores)
    with np.errstate(invalid="ignore"):
        terms = np.exp(scores - lse)[..., None] * np.stack([out_a, out_b]).astype(np.float64)
    return {"out": np.where(is_empty[..., None], 0, terms).sum(axis=0), "lse": lse / np.log(base)}
