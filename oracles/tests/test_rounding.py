"""The reference's rounding to BF16 and FP16, against ml_dtypes and NumPy."""

import ctypes

import numpy as np
import pytest

from oracles.exports import DTYPES

TYPE_CODES = {"bf16": 0, "fp16": 1}


@pytest.fixture(scope="module")
def reference_round(attncheck):
    function = ctypes.CDLL(str(attncheck.path.with_name("librounding_probe.so"))).attncheck_round
    function.argtypes = [ctypes.c_int, np.ctypeslib.ndpointer(np.float32, flags="C"), ctypes.c_int64]
    function.restype = None

    def rounded(dtype: str, values: np.ndarray) -> np.ndarray:
        result = values.copy()
        function(TYPE_CODES[dtype], result, result.size)
        return result

    return rounded


def wrongly_rounded(reference_round, dtype: str, bits: np.ndarray) -> list[str]:
    values = bits.astype(np.uint32).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        wanted = values.astype(DTYPES[dtype]).astype(np.float32)
    found = reference_round(dtype, values)
    right = np.where(np.isnan(values), np.isnan(found), found.view(np.uint32) == wanted.view(np.uint32))
    return [hex(pattern) for pattern in bits[~right][:10]]


@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_around_every_value_and_every_tie(reference_round, dtype):
    infinity = int(np.array(np.inf, DTYPES[dtype]).view(np.uint16))
    values = np.arange(infinity, dtype=np.uint16).view(DTYPES[dtype]).astype(np.float64)
    gaps = np.diff(values)
    # The last tie is where rounding overflows.
    ties = values + np.append(gaps, gaps[-1]) / 2
    centres = np.concatenate([values, ties, [np.finfo(np.float32).max, np.inf]]).astype(np.float32)
    # Stepping below zero or above infinity reaches the NaNs.
    bits = (centres.view(np.uint32)[:, None].astype(np.int64) + np.arange(-3, 4)).ravel() % 2**31
    assert wrongly_rounded(reference_round, dtype, np.concatenate([bits, bits + 2**31])) == []


@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_across_all_exponents(reference_round, dtype):
    assert wrongly_rounded(reference_round, dtype, np.arange(0, 2**32, 4099)) == []


@pytest.mark.soak
@pytest.mark.parametrize("dtype", TYPE_CODES)
def test_every_float32(reference_round, dtype):
    for first in range(0, 2**32, 2**22):
        assert wrongly_rounded(reference_round, dtype, np.arange(first, first + 2**22)) == []
