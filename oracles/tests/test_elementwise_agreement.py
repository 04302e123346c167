"""The reference and the oracles agree on RoPE of Q and K, and on merges."""

import dataclasses
import json

import numpy as np
import pytest

from oracles.attention import Problem, attend
from oracles.elementwise import merge_disagreements, rope_qk_disagreements
from oracles.merge import merge

SMALL = ("--where", "q_len=1..40", "--where", "heads=1..6", "--where", "batch=1..3")


def exports(attncheck, kernel, count, *options):
    lines = attncheck._run("generate", kernel, "--cases", count, "--seed", 1, *options).splitlines()
    return [attncheck.export(**json.loads(line)) for line in lines]


def choices(exported, field):
    return {export.case.get(field) for export in exported}


def test_rope_of_q_and_k_agrees(attncheck):
    exported = exports(attncheck, "cpu-rope-qk", 100, *SMALL)
    for export in exported:
        assert not rope_qk_disagreements(export), export.case
    assert choices(exported, "rounding") == {None, "bf16-ordered", "single", "eager"}
    assert choices(exported, "angles") == {None, "model", "scaled", "own"}
    assert choices(exported, "positions") >= {None, "offset", "packed", "random"}
    for field in ("rotary_dim", "pairing", "backward", "with_k", "kv_heads", "shared_tables"):
        assert len(choices(exported, field)) > 1, field


def test_a_models_tables_hold_the_angles_of_theta(attncheck):
    case = {
        "op": "rope-qk",
        "dtype": "fp32",
        "q_len": 50,
        "positions": "random",
        "max_position": 3000,
        "theta": 500_000,
    }
    tables, own = (attncheck.export(**case, angles=angles).tensors for angles in ("model", "own"))
    assert own["positions"].max() == 2999
    np.testing.assert_allclose(tables["q_out"], own["q_out"], rtol=0, atol=1e-6)


def test_merges_agree(attncheck):
    exported = exports(attncheck, "cpu-merge", 50, *SMALL[:4])
    exported.append(attncheck.export(op="merge", heads=3, q_len=9, lse_base="two", empty_sides="both"))
    for export in exported:
        assert not merge_disagreements(export), export.case
    assert len(choices(exported, "lse_values")) == len(choices(exported, "empty_sides")) == 5


@pytest.mark.parametrize(
    ("case", "name", "disagreements"),
    [
        ({"op": "rope-qk", "angles": "own"}, "k_out", rope_qk_disagreements),
        ({"op": "merge"}, "lse", merge_disagreements),
    ],
)
def test_an_error_far_below_float32s_is_a_disagreement(attncheck, case, name, disagreements):
    export = attncheck.export(**case, q_len=5)
    assert disagreements(
        dataclasses.replace(export, tensors=export.tensors | {name: export.tensors[name] + 1e-11})
    )


def test_merging_two_parts_of_the_keys_is_attention_over_all():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 7, 4))
    whole = Problem(q=q, k=k, v=v, scale=0.5, q_tokens=np.arange(7), kv_tokens=np.arange(7), causal=True)
    # The first queries see none of the later keys.
    a, b = (attend(whole.select(whole.q_tokens, keys)) for keys in (np.arange(3), np.arange(3, 7)))
    assert np.isinf(b["lse"]).any()
    for name, values in merge(a["out"], a["lse"], b["out"], b["lse"], np.e).items():
        np.testing.assert_allclose(values, attend(whole)[name], rtol=0, atol=1e-14)
