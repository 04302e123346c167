"""The public C++ shard plan, against NumPy's padding, splitting and slicing."""

import ctypes
import itertools

import numpy as np
import pytest

from oracles.attention import PADDING
from oracles.shards import Mesh, block_maps, deal

ORDERS = ["contiguous", "zigzag", "striped"]


@pytest.fixture(scope="module")
def probe(attncheck):
    library = ctypes.CDLL(str(attncheck.path.with_name("libshard_probe.so")))

    def call(name, *inputs, shape):
        arrays = [np.ascontiguousarray(array, np.int64) for array in (*inputs, np.full(shape, -7))]
        function = getattr(library, f"attncheck_shard_{name}")
        function.restype = None
        function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        return arrays[-1]

    return call


@pytest.mark.parametrize("order", ORDERS)
def test_lengths_positions_and_places(probe, order):
    for length, ranks, block in itertools.product(
        [*range(1, 20), 126, 512], [1, 2, 3, 7, 8, 64], [1, 3, 128]
    ):
        plan = [length, ranks, block, ORDERS.index(order)]
        shards, unblocked = (
            np.array(deal(length, ranks, order, block)),
            np.array(deal(length, ranks, order, 1)),
        )
        lengths = [unblocked.size, unblocked.shape[1], shards.shape[1], *(shards != PADDING).sum(axis=1)]
        assert probe("lengths", plan, shape=3 + ranks).tolist() == lengths, plan
        assert np.array_equal(probe("positions", plan, shape=shards.shape), shards), plan
        rank, slot = probe("places", plan, shape=(length, 2)).T
        assert np.array_equal(shards[rank, slot], np.arange(length)), plan


@pytest.mark.parametrize("order", ORDERS)
def test_block_maps(probe, order):
    random, classes = np.random.default_rng(0), set()
    for _ in range(200):
        q_len, kv_len, ranks, block_q, block_kv = random.integers(1, [40, 40, 6, 5, 5]).tolist()
        mask = np.tri(q_len, kv_len, random.integers(-5, 5), bool) & (random.random((q_len, kv_len)) < 0.98)
        expected = block_maps(mask, Mesh(ranks, order, block_q, block_kv))
        queries, keys = (
            [n, ranks, b, ORDERS.index(order)] for n, b in [(q_len, block_q), (kv_len, block_kv)]
        )
        assert np.array_equal(probe("block_maps", queries, keys, mask, shape=expected.shape), expected)
        classes |= set(expected.flat)
    assert classes == {0, 1, 2}
