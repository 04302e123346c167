"""assert_attention names a cause from one call's tensors, and gives its numbers."""

import math
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from plain_numpy import attend, gradients

import attncheck

BF16 = ml_dtypes.bfloat16


def tensors(queries, keys, dim, dtype=BF16):
    random = np.random.default_rng(1)
    shapes = ((4, queries), (2, keys), (2, keys), (4, queries))
    return [random.standard_normal((2, *shape, dim), np.float32).astype(dtype) for shape in shapes]


def failure(*arguments, **keywords):
    with pytest.raises(attncheck.WrongResult) as caught:
        attncheck.assert_attention(*arguments, **keywords)
    return caught.value


def padded(x, count):
    return np.concatenate([x, np.zeros_like(x[:, :, :count])], 2)


def other_heads(x):
    return np.tile(x, (1, 2, 1, 1))


CAUSAL, WINDOW = {"causal": True}, {"causal": True, "window": (5, None)}
MISTAKES = {
    "also sees key i+1": (CAUSAL, lambda q, k, v: attend(q, k, v, causal=True, offset=1)),
    "one too wide on the left": (WINDOW, lambda q, k, v: attend(q, k, v, causal=True, window=(6, None))),
    "The causal mask is ignored": (CAUSAL, attend),
    "does not see the last key": ({}, lambda q, k, v: attend(q, k[:, :, :-1], v[:, :, :-1])),
    "past the last multiple of": (
        {},
        lambda q, k, v: attend(q, *(x[:, :, : x.shape[2] // 8 * 8] for x in (k, v))),
    ),
    "3 keys with score 0": ({}, lambda q, k, v: attend(q, padded(k, 3), padded(v, 3))),
    "h % kv_heads": ({}, lambda q, k, v: attend(q, other_heads(k), other_heads(v))),
    "The scores are 1.1": ({}, lambda q, k, v: attend(q, k, v, scale=1.11 * q.shape[-1] ** -0.5)),
    "padded to a power of two": ({}, lambda q, k, v: attend(q, k, v, scale=32**-0.5)),
    "The softcap is ignored": ({"softcap": 2.0}, attend),
    "out is 0.875 times": ({}, lambda q, k, v: (attend(q, k, v) * 0.875).astype(q.dtype)),
}


# The longer call is explained from a sample of its rows.
@pytest.mark.parametrize("tokens", [13, 93])
@pytest.mark.parametrize("cause", MISTAKES)
def test_the_cause_is_named(cause, tokens):
    features, kernel = MISTAKES[cause]
    q, k, v, _ = tensors(tokens, tokens, 24)
    error = failure(kernel(q, k, v), q, k, v, **features)
    assert cause in error.result.cause
    assert error.result.cause in str(error)


@pytest.mark.parametrize(("first", "end"), [(3000, 4000), (1024, 1280), (0, 300)])
def test_a_run_of_keys_that_a_long_row_loses_is_found(first, end):
    q, k, v, _ = tensors(1, 4000, 32)
    kept = (np.arange(4000) < first) | (np.arange(4000) >= end)
    error = failure(attend(q, k[:, :, kept], v[:, :, kept]), q, k, v)
    assert f"does not see key j when j = {first} to {end - 1}" in error.result.cause


def test_a_lost_split_of_a_very_long_row_is_no_matter_of_precision():
    q, k, v = (x[:1, :1] for x in tensors(1, 32768, 32)[:3])
    error = failure(attend(q, k[:, :, :-1024], v[:, :, :-1024]), q, k, v)
    assert "j = 31744 to 32767" in error.result.cause


def test_no_cause_is_named_for_noise():
    q, k, v, noise = tensors(40, 40, 16)
    error = failure((attend(q, k, v) + noise * 0.1).astype(BF16), q, k, v)
    assert error.result.cause == ""
    assert "do not tell the cause" in str(error)


def test_a_mistake_of_the_backward_pass_is_named():
    q, k, v, do = tensors(20, 20, 16)
    out = attend(q, k, v, causal=True)
    dq, dk, dv = gradients(do, q, k, v, out, None, features=CAUSAL)
    error = failure(out, q, k, v, causal=True, do=do, dq=dq, dk=(dk * 4).astype(BF16), dv=dv)
    assert "dk lacks the factor of the scale" in error.result.cause


def test_a_rounding_is_offered_only_where_no_mistake_fits():
    q, k, v, _ = tensors(40, 40, 16)
    q = (q * 16).astype(BF16)
    wide = [x.astype(float).repeat(2, 1) for x in (k, v)]
    scores = (q.astype(float) @ wide[0].mT / 4).astype(BF16).astype(float)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    out = (weights @ wide[1] / weights.sum(-1, keepdims=True)).astype(BF16)
    assert 'precision={"scores"}' in str(failure(out, q, k, v))
    assert "precision=" not in str(failure(attend(q, k, v, scale=0.3), q, k, v))


def test_the_result_has_the_numbers():
    q, k, v, _ = tensors(9, 12, 8)
    out, lse = attend(q, k, v, return_lse=True)
    right = attncheck.assert_attention(out, q, k, v, lse=lse)
    assert (right.passed, right.diagnosis, right.judged_share) == (True, "", 1)
    assert set(right.errors) == {"out", "lse"}
    assert 0 < right.error_over_bound == max(right.errors.values()) <= 1

    out[1, 2, 3, 4] += 1
    wrong = pickle.loads(pickle.dumps(failure(out, q, k, v, lse=lse))).result
    assert wrong.passed is False
    assert wrong.errors["out"] > 50
    assert wrong.errors["lse"] == right.errors["lse"]
    assert 0.2 < wrong.relative_errors["out"] < 1
    out[0, 0, 0, 0] = np.nan
    assert failure(out, q, k, v).result.error_over_bound == math.inf


@pytest.mark.parametrize(("tokens", "dim", "spread"), [(16, 8, 2), (64, 64, 1), (300, 32, 2), (40, 128, 3)])
@pytest.mark.parametrize("factor", [0.99, 1.01])
@pytest.mark.parametrize("with_lse", [False, True])
def test_a_scale_that_is_1_percent_off_is_no_matter_of_precision(tokens, dim, spread, factor, with_lse):
    q, k, v, _ = tensors(tokens, tokens, dim)
    q = (q * spread).astype(BF16)
    out, lse = attend(q, k, v, causal=True, scale=factor * dim**-0.5, return_lse=True)
    error = failure(out, q, k, v, causal=True, **{"lse": lse} if with_lse else {})
    assert "precision" not in str(error)
    assert float(re.search(r"The scores are ([\d.]+) times", str(error))[1]) == pytest.approx(
        factor, abs=1e-3
    )
