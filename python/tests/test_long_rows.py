"""assert_attention on long sums of normal inputs, where the worst-case bound would let errors through."""

import ml_dtypes
import numpy as np
import pytest
from plain_numpy import attend, gradients

import attncheck

BF16 = ml_dtypes.bfloat16

pytestmark = pytest.mark.filterwarnings("error::attncheck.InconclusiveWarning")


def inputs(queries, keys, dim, dtype=BF16):
    random = np.random.default_rng(0)
    lengths = (queries, keys, keys, queries)
    return [random.standard_normal((1, 1, n, dim), np.float32).astype(dtype) for n in lengths]


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_256_dropped_keys_are_seen_among_32768(dtype):
    q, k, v, _ = inputs(1, 32768, 128, dtype)
    attncheck.assert_attention(attend(q, k, v), q, k, v)
    with pytest.raises(AssertionError, match=r"^out\["):
        attncheck.assert_attention(attend(q, k[:, :, :-256], v[:, :, :-256]), q, k, v)


@pytest.mark.parametrize(("keys", "factor"), [(32768, 1.18), (131072, 0), (131072, 0.9)])
def test_a_wrong_factor_of_the_output_fails(keys, factor):
    q, k, v, _ = inputs(1, keys, 32)
    out = attend(q, k, v)
    attncheck.assert_attention(out, q, k, v)
    with pytest.raises(AssertionError, match=r"^out\["):
        attncheck.assert_attention((out * factor).astype(BF16), q, k, v)


@pytest.mark.parametrize(("name", "queries", "keys"), [("dq", 2, 32768), ("dk", 32768, 4), ("dv", 32768, 4)])
def test_a_gradient_that_is_a_tenth_off_fails(name, queries, keys):
    q, k, v, do = inputs(queries, keys, 16)
    out = attend(q, k, v)
    gradient = gradients(do, q, k, v, out, None, features={})[("dq", "dk", "dv").index(name)]
    attncheck.assert_attention(out, q, k, v, do=do, **{name: gradient})
    with pytest.raises(AssertionError, match=rf"^{name}\["):
        attncheck.assert_attention(out, q, k, v, do=do, **{name: (gradient * 1.1).astype(BF16)})


@pytest.mark.parametrize("spread", [0, 2**-9, 2**-6])
def test_roundings_that_follow_v_raise_no_alarm(spread):
    """Weights that are equal, or nearly, round alike: their errors add up, and do not cancel."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, 1, 32768, 1))
    q, k, v = (x.astype(BF16) for x in (np.ones((1, 1, 1, 1)), signs * spread, signs))
    scores = k.astype(float).mT
    for shift in np.linspace(0, 0.01, 6):
        weights = np.exp(scores - scores.max() - shift)
        out = weights.astype(BF16).astype(float) @ v.astype(float) / weights.sum()
        attncheck.assert_attention(out.astype(BF16), q, k, v)
