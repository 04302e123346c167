"""The exported gradients are the derivatives of the oracle's forward pass."""

from dataclasses import replace

import numpy as np
import pytest

from oracles.attention import Problem, attend
from oracles.exports import judged_problem
from oracles.slack import attention_slack

STEP = 2.0**-14

SMALL = {
    "op": "attention", "backward": "true", "values": "normal,offset,peaked", "batch": "1..2", "heads": "1..4",
    "q_len": "2..7", "kv_len": "2..7", "head_dim": "1..4", "v_head_dim": "1..4",
}  # fmt: skip

FEATURES = [
    {},
    {"softcap": "1..50"},
    {"causal": "true"},
    {"causal": "true", "prefix": "1..4"},
    {"window_left": "0..3"},
    {"segments": "even,packed,scattered,cross"},
    {"kv_lens": "short,random,zero"},
    {"mask": "random,top-k,rows"},
    {"bias": "normal,minus-inf"},
    {"alibi": "standard,random"},
    {"heads": "4", "kv_heads": "1,2"},
]


def central_differences(problem: Problem, name: str, step: float) -> np.ndarray:
    """Of sum(dO * O) + sum(dLSE * LSE), by each element of one input."""
    tensor, forward = getattr(problem, name), replace(problem, d_out=None)
    slopes = np.empty_like(tensor)
    for index in np.ndindex(tensor.shape):
        nudge = np.zeros_like(tensor)
        nudge[index] = step
        above, below = (attend(replace(forward, **{name: tensor + move})) for move in (nudge, -nudge))
        change = np.sum(problem.d_out * (above["out"] - below["out"]))
        if problem.d_lse is not None:
            seen = np.isfinite(above["lse"])
            change += np.sum(problem.d_lse[seen] * (above["lse"][seen] - below["lse"][seen]))
        slopes[index] = change / (2 * step)
    return slopes


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: ",".join(feature) or "any")
def test_gradients_match_finite_differences(attncheck, feature):
    telling = set()
    for export in attncheck.generated(6, seed=3, **(SMALL | feature)):
        problem = judged_problem(export)
        slack = attention_slack(problem)
        rounding = np.sum(np.abs(problem.d_out) * slack["out"]) / STEP
        if problem.d_lse is not None:
            rounding += np.sum(np.abs(problem.d_lse) * slack["lse"]) / STEP
        for name in "qkv":
            exported = export.tensors[f"d{name}"]
            fine, coarse = (central_differences(problem, name, step) for step in (STEP, 2 * STEP))
            # The truncation error grows with the step's square, so this is three times that of `fine`.
            tolerance = np.abs(coarse - fine).max() + rounding
            assert np.abs(exported - fine).max() <= tolerance, (name, export.case)
            if tolerance < 1e-6 * np.abs(exported).max():
                telling.add(name)
    assert telling == set("qkv")
