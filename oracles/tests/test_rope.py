"""The oracle's fused multiply-add, and LTX-2's tables."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from oracles.exports import DTYPES
from oracles.rope import fma, ltx2_angles, rotate
from oracles.slack import EPS


def nearest_float32(exact: Fraction) -> np.float32:
    guess = np.float32(float(exact))
    candidates = [guess, *(np.nextafter(guess, np.float32(end)) for end in (-np.inf, np.inf))]
    return min(candidates, key=lambda value: (abs(Fraction(float(value)) - exact), value.view(np.uint32) & 1))


def fma_in_fractions(a, b, c) -> np.ndarray:
    triples = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    return np.array([nearest_float32(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in triples])


@pytest.mark.parametrize("size", [1, 2.0**-70], ids=["normal", "subnormal"])
def test_fma_on_random_values(size):
    random = np.random.default_rng(0)
    a, b = (size * random.standard_normal((2, 1000))).astype(np.float32)
    c = (size**2 * random.standard_normal(1000) * 2.0 ** random.integers(-30, 30, 1000)).astype(np.float32)
    assert np.array_equal(fma(a, b, c), fma_in_fractions(a, b, c))


def test_fma_where_rounding_twice_goes_wrong():
    # Each product of two odd 13-bit numbers above 2^24 is a tie in float32, which a tiny addend breaks.
    a = np.arange(4097, 4497, 2, dtype=np.float32)
    b = np.full_like(a, 4099)
    c = np.resize(np.float32([2.0**-60, 2.0**-60, -(2.0**-60)]), a.shape)
    exact = fma_in_fractions(a, b, c)
    assert not np.array_equal((a.astype(np.float64) * b + c).astype(np.float32), exact)
    assert np.array_equal(fma(a, b, c), exact)


def test_tables_that_do_not_fit_are_refused():
    table = np.ones((1, 3, 2, 4), np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        rotate(
            np.ones((1, 3, 16), np.float32), table, table, rounding="single", pairing="split", fusion="sine"
        )


@pytest.mark.parametrize("table_dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "tokens", "head_dim"), [(32, 126, 64), (32, 385, 128), (3, 1152, 10), (2, 30, 4), (1, 5, 4)]
)
def test_ltx2_tables_follow_the_formula(attncheck, heads, tokens, head_dim, table_dtype):
    export = attncheck.export(
        op="rope",
        tables="ltx2",
        table_dtype=table_dtype,
        batch=2,
        heads=heads,
        q_len=tokens,
        head_dim=head_dim,
    )
    angles = ltx2_angles(heads, tokens, head_dim)
    narrow, single = ml_dtypes.finfo(DTYPES[table_dtype]), np.finfo(np.float32)
    # The highest frequency is exp(log(10000)) times pi / 2, and exp magnifies the rounding of its argument.
    angle_error = np.pi / 2 * 10000 * EPS * (2 * np.log(10000) + 4)
    for name, exact in (("cos", np.cos(angles)), ("sin", np.sin(angles))):
        # A table may be rounded to float32 on its way to a narrower type.
        relative = (float(narrow.eps) + (0 if table_dtype == "fp32" else float(single.eps))) / 2
        tolerance = relative * np.abs(exact) + float(narrow.smallest_subnormal) / 2 + angle_error
        table = export.tensors[name].astype(np.float64)
        assert table.shape == (2, *exact.shape)
        assert (np.abs(table - exact) <= tolerance).all(), name


@pytest.mark.parametrize("seed", range(4))
def test_packed_tables_count_positions_that_restart(attncheck, seed):
    shape = {"batch": 3, "heads": 2, "q_len": 600, "head_dim": 16}
    tensors = attncheck.export(op="rope", tables="packed", table_dtype="fp32", seed=seed, **shape).tensors
    frequencies = 10000.0 ** -(np.arange(8) / 8)
    # The slowest channel turns by less than a quarter, so it gives the position.
    positions = np.rint(np.arcsin(tensors["sin"][..., -1].astype(np.float64)) / frequencies[-1])
    assert ((np.diff(positions) == 1) | (positions[..., 1:] == 0)).all()
    assert not positions[..., 0].any()
    assert (positions[0] != positions[1]).any()
    for name, function in (("cos", np.cos), ("sin", np.sin)):
        assert np.abs(tensors[name] - function(positions[..., None] * frequencies)).max() < 2.0**-24
