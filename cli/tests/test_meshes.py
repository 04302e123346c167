"""Every exchange and order, and the mesh cases that the generators reach."""

import itertools
import json

import numpy as np
import pytest

from oracles.attention import PADDING
from oracles.exports import load
from oracles.shards import deal

SCHEMES = list(itertools.product(["all-gather", "ring", "ulysses"], ["contiguous", "zigzag", "striped"]))
TOP_K = {"batch": 2, "heads": 2, "q_len": 512, "mask": "top-k", "top_k": 32}
CASES = {
    "ltx2": {"heads": 32, "q_len": 126, "mesh": 8, "block_q": 16, "block_kv": 16, "values": "negative"},
    "top-k-on-2": {**TOP_K, "mesh": 2},
    "top-k-on-4": {**TOP_K, "mesh": 4},
    "heads-that-do-not-divide": {"heads": 6, "kv_heads": 2, "q_len": 37, "mesh": 5, "causal": True},
    "more-ranks-than-tokens": {"q_len": 9, "mesh": 64, "block_q": 2, "block_kv": 2, "segments": "packed"},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernel", ["cpu", "cuda"])
def test_every_scheme_passes(attncheck, request, kernel, name):
    if kernel == "cuda":
        request.getfixturevalue("gpu")
    fields = {**CASES[name], "backward": True, "return_lse": True}
    files = [
        attncheck.case(f"{exchange}-{order}.json", exchange=exchange, shard_order=order, **fields)
        for exchange, order in SCHEMES
    ]
    run = attncheck.reported("replay", kernel, *files)
    assert (run.code, run.report["passed"]) == (0, len(SCHEMES)), run.out


def generated(attncheck, count, *conditions):
    run = attncheck("generate", "cpu", "--cases", count, *(f"--where={text}" for text in conditions))
    defaults = {"mesh": 1, "exchange": "all-gather", "shard_order": "contiguous", "block_kv": 128}
    cases = [json.loads(line) for line in run.out.splitlines()]
    return [defaults | case for case in cases if case.get("mesh", 1) > 1]


def key_shards(case):
    return [keys[keys != PADDING] for keys in deal(case["kv_len"], case["mesh"], case["shard_order"], 1)]


def test_a_gate_reaches_awkward_meshes_under_every_scheme(attncheck):
    cases = generated(attncheck, 3000)
    kinds = {
        "ragged": lambda case: case["kv_len"] % case["mesh"] and case["kv_len"] % case["block_kv"],
        "odd": lambda case: case["mesh"] % 2,
        "wide": lambda case: case["mesh"] > 16,
        "longer than the sequence": lambda case: case["mesh"] > case["kv_len"],
        "a shard of padding": lambda case: not all(map(len, key_shards(case))),
        "score levels": lambda case: case["values"] == "shard-levels",
    }
    for name, holds in kinds.items():
        assert {(case["exchange"], case["shard_order"]) for case in cases if holds(case)} == set(SCHEMES), (
            name
        )


def exported(attncheck, *conditions):
    """Small contiguous cases, each with its shards of keys and its tensors."""
    small = ("mesh=2..4", "shard_order=contiguous", "q_len=8..40", "kv_len=8..40", "heads=1", "head_dim=8")
    for case in generated(attncheck, 30, *small, *conditions):
        assert attncheck("export", attncheck.case(**case), "-o", "tensors").code == 0
        yield [keys for keys in key_shards(case) if len(keys)], load(attncheck.folder / "tensors").tensors


def test_segments_cross_shard_edges(attncheck):
    assert any(
        tensors["kv_segments"].flat[keys[0] - 1] == tensors["kv_segments"].flat[keys[0]]
        for shards, tensors in exported(attncheck, "segments=packed")
        for keys in shards[1:]
    )


def test_masks_hide_whole_shards(attncheck):
    assert any(
        np.any(tensors["mask"]) and not np.any(tensors["mask"][..., keys])
        for shards, tensors in exported(attncheck, "mask=blocks,left-pad")
        for keys in shards
    )
