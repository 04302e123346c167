"""The oracle's sinks and side gradients, against closed forms and finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from oracles.attention import Problem, attend

STEP = 2.0**-17


def small_problem(**options) -> Problem:
    """Its first two queries see no key."""
    normal = np.random.default_rng(0).normal
    return Problem(
        q=normal(size=(2, 4, 5, 3)), k=normal(size=(2, 2, 3, 3)), v=normal(size=(2, 2, 3, 2)),
        d_out=normal(size=(2, 4, 5, 2)), q_tokens=np.arange(5), kv_tokens=np.arange(3), q_offset=-2,
        scale=0.7, softcap=1.5, causal=True, **options,
    )  # fmt: skip


SINKS = np.array([-1.0, 0.0, 0.5, 2.0])


def loss(problem: Problem) -> float:
    results = attend(replace(problem, d_out=None))
    total = np.sum(problem.d_out * results["out"])
    if problem.d_lse is None:
        return total
    return total + np.sum(problem.d_lse * np.where(np.isfinite(results["lse"]), results["lse"], 0))


def assert_differentiates(problem: Problem, *names: str) -> None:
    results = attend(problem)
    for name in names:
        tensor = getattr(problem, name)
        slopes = np.empty_like(tensor)
        for index in np.ndindex(tensor.shape):
            nudge = np.zeros_like(tensor)
            nudge[index] = STEP
            above, below = (loss(replace(problem, **{name: tensor + move})) for move in (nudge, -nudge))
            slopes[index] = (above - below) / (2 * STEP)
        assert np.abs(slopes).max() > 0.01
        np.testing.assert_allclose(results[f"d{name}"], slopes, rtol=0, atol=1e-7, strict=True)


@pytest.mark.parametrize("sinks", [SINKS, np.array([-1e4, -100, 100, 1e4])], ids=["near", "far"])
def test_a_sink_scales_the_output_by_a_sigmoid(sinks):
    plain, sunk = attend(small_problem()), attend(small_problem(sinks=sinks))
    lse = np.logaddexp(plain["lse"], sinks[:, None])
    np.testing.assert_allclose(sunk["lse"], lse, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(sunk["out"], plain["out"] * np.exp(plain["lse"] - lse)[..., None], rtol=1e-12)
    assert (sunk["lse"][:, :, :2] == sinks[:, None]).all()


def test_a_sink_outside_lse_changes_lse_alone():
    expected = attend(small_problem(sinks=SINKS)) | {"lse": attend(small_problem())["lse"]}
    np.testing.assert_equal(attend(small_problem(sinks=SINKS, sink_in_lse=False)), expected)


def test_gradients_with_sinks():
    assert_differentiates(small_problem(sinks=SINKS), "q", "k", "v", "sinks")


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
@pytest.mark.parametrize("leading", [(1, 1), (2, 1), (1, 4), (2, 4)], ids=str)
def test_the_gradient_of_a_bias(leading, sinks):
    bias = np.random.default_rng(1).normal(size=(*leading, 5, 3))
    bias[..., 4, 0] = -np.inf
    problem = small_problem(bias=bias, sinks=sinks)
    assert_differentiates(problem, "bias")
    assert not attend(problem)["dbias"][..., [0, 1, 4], 0].any()


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
def test_a_gradient_that_flows_in_through_lse(sinks):
    normal = np.random.default_rng(2).normal
    problem = small_problem(d_lse=normal(size=(2, 4, 5)), bias=normal(size=(1, 4, 5, 3)), sinks=sinks)
    assert_differentiates(problem, "q", "k", "v", "bias", *([] if sinks is None else ["sinks"]))
