"""The comparison with the oracles notices a wrong export."""

from dataclasses import replace

import numpy as np
import pytest

from oracles.agreement import disagreements
from oracles.exports import Export, judged_problem
from oracles.slack import attention_slack

RESULTS = ["out", "lse", "dq", "dk", "dv"]


@pytest.fixture(scope="module")
def attention(attncheck) -> Export:
    export = attncheck.export(
        batch=2, heads=4, kv_heads=2, q_len=23, kv_len=19, head_dim=8, backward=True, softcap=5.0,
        causal=True, causal_align="bottom-right", window_left=9, alibi="standard", bias="normal",
    )  # fmt: skip
    assert not disagreements(export)
    return export


@pytest.fixture(scope="module")
def rope(attncheck) -> Export:
    export = attncheck.export(op="rope", dtype="bf16", heads=3, q_len=16, head_dim=12)
    assert not disagreements(export)
    return export


def with_tensor(export: Export, name: str, tensor: np.ndarray) -> Export:
    return replace(export, tensors=export.tensors | {name: tensor})


def with_element(export: Export, name: str, index: int, value: float) -> Export:
    tensor = export.tensors[name].copy()
    tensor.flat[index] = value
    return with_tensor(export, name, tensor)


def blamed(export: Export) -> list[str]:
    return [line.replace("[", " ").split()[0] for line in disagreements(export)]


@pytest.mark.parametrize("name", RESULTS)
def test_one_element_off_in_its_ninth_digit(attention, name):
    assert blamed(with_element(attention, name, -1, attention.tensors[name].flat[-1] * (1 + 1e-9))) == [name]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", RESULTS)
def test_one_element_not_finite(attention, name, value):
    assert blamed(with_element(attention, name, -1, value)) == [name]


@pytest.mark.parametrize(
    ("name", "value"), [("out", 1e-200), ("dq", 1e-200), ("lse", -1e300), ("lse", np.inf)]
)
def test_an_empty_row_has_no_slack(attention, name, value):
    assert attention.tensors["lse"].flat[0] == -np.inf
    assert blamed(with_element(attention, name, 0, value)) == [name]


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_is_missing_or_cut_short(attention, name):
    others = {key: tensor for key, tensor in attention.tensors.items() if key != name}
    assert blamed(replace(attention, tensors=others)) == [name]
    assert blamed(with_tensor(attention, name, attention.tensors[name][:1])) == [name]


@pytest.mark.parametrize(
    "change", [{"causal": False}, {"causal_align": "top-left"}, {"prefix": 2}, {"window_left": 10}], ids=str
)
def test_results_of_another_mask(attention, change):
    assert blamed(replace(attention, case=attention.case | change)) == RESULTS


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_an_option_that_is_not_the_one_asked_for(attention, name):
    assert blamed(replace(attention, case=attention.case | {name: 0.25})) == [name]


def test_a_gradient_that_comes_in_outside_the_sampled_rows(attncheck):
    export = attncheck.export(q_len=200, head_dim=1, backward=True, judged_rows=8)
    unjudged = np.setdiff1d(np.arange(200), export.tensors["rows"])[0]
    assert blamed(export) == []
    assert blamed(with_element(export, "do", unjudged, 1)) == ["do"]


def test_the_slack_is_far_below_the_bounds_that_judge_kernels(attncheck):
    for export in attncheck.generated(100, seed=2, op="attention", q_len="1..100", kv_len="1..100"):
        for name, slack in attention_slack(judged_problem(export)).items():
            bound = export.tensors[f"{name}_bound"]
            assert (slack <= bound / 1000)[bound > 0].all(), (name, export.case)


@pytest.mark.parametrize("bit", [0, 15])
@pytest.mark.parametrize("name", ["out", "out_unfused"])
def test_one_bit_of_rope(rope, name, bit):
    tensor = rope.tensors[name].copy()
    tensor.view(np.uint16).flat[100] ^= 1 << bit
    assert blamed(with_tensor(rope, name, tensor)) == [name]


def test_the_sign_of_a_zero_in_rope(rope):
    zeros, ones = np.zeros_like(rope.tensors["x"]), np.ones_like(rope.tensors["cos"])
    identity = {"x": zeros, "cos": ones, "sin": np.zeros_like(ones), "out": zeros, "out_unfused": zeros}
    export = replace(rope, tensors=identity)
    assert blamed(export) == []
    assert blamed(with_element(export, "out", 0, -0.0)) == ["out"]


@pytest.mark.parametrize("change", [{"rounding": "single"}, {"pairing": "interleaved"}], ids=str)
def test_rope_of_another_convention(rope, change):
    assert "out" in blamed(replace(rope, case=rope.case | change))


def test_a_fusion_that_the_rounding_rules_out(rope):
    assert blamed(with_tensor(rope, "out_cos_fused", rope.tensors["out"])) == ["out_cos_fused"]
