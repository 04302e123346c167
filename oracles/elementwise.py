"""Holds an export of RoPE on Q and K, or of a merge, against the oracles."""

import math

import numpy as np

from oracles.agreement import beyond_slack, other_bits
from oracles.exports import Export
from oracles.merge import merge
from oracles.rope_qk import RESULTS, positions_of, rotate_qk, rounded_part

# Some roundings of float64, which are far below any of float32.
SLACK = 2.0**-48


def rope_qk_disagreements(export: Export) -> list[str]:
    tensors, case = export.tensors, export.case
    exact = rotate_qk(tensors, case)
    # An angle's own error grows with the position.
    growth = 1 if "cos" in tensors else 1 + positions_of(tensors)[:, None, :, None]
    slack = {
        name: SLACK
        * growth
        * np.abs(tensors[RESULTS[name][0]].astype(np.float64)).max(axis=-1, keepdims=True)
        for name in exact
    }
    lines = beyond_slack(tensors, exact, slack)
    for name in "qk" if "rounding" in case else ():
        if name in tensors:
            ours = rounded_part(tensors[name], tensors, case)
            lines += other_bits(f"{name}_out_rounded", tensors.get(f"{name}_out_rounded"), ours)
    return lines


def merge_disagreements(export: Export) -> list[str]:
    tensors = export.tensors
    out_a, lse_a, out_b, lse_b = (tensors[name] for name in ("out_a", "lse_a", "out_b", "lse_b"))
    exact = merge(out_a, lse_a, out_b, lse_b, 2 if export.case.get("lse_base") == "two" else math.e)
    exponents = 1 + np.nan_to_num(np.abs([lse_a, lse_b]), posinf=0).astype(np.float64).sum(axis=0)
    sizes = np.nan_to_num(np.abs([out_a.astype(np.float64), out_b.astype(np.float64)])).sum(axis=0)
    return beyond_slack(
        tensors, exact, {"out": SLACK * exponents[..., None] * sizes, "lse": SLACK * exponents}
    )
