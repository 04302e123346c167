"""`attncheck probe`, and the kind of wrong that a finding names."""

import re
from pathlib import Path

import pytest

KERNELS = Path(__file__).with_name("coarse_numpy.py")


def run(bench, command, name, *options, cases=200):
    return bench.command(command, f"{KERNELS}:{name}", "--cases", cases, *options)


def test_it_measures_conventions(bench):
    probed = run(bench, "probe", "other_conventions")
    assert probed.passed()["declaration"] == {
        "layout": "bshd",
        "causal_align": "bottom-right",
        "empty_rows": "zero",
        "lse_base": 2,
        "empty_lse": "+inf",
        "precision": [],
    }
    assert '    layout="bshd",\n' in probed.text


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("rounded_products", ["products"]),
        pytest.param("rounded_scores", ["scores"], marks=pytest.mark.soak),
        ("fp8_weights", ["p-fp8", "q-fp8"]),
        pytest.param("int8_scaled_q", ["q-scaled"], marks=pytest.mark.soak),
        ("fp8_rounded_products", ["products"]),
        ("cubic_exponential", ["exp"]),
    ],
)
def test_it_measures_the_least_precision(bench, name, precision):
    probed = run(bench, "probe", name)
    assert probed.passed()["declaration"]["precision"] == precision
    assert f'"{precision[0]}",  # ' in probed.text
    assert "stops testing" in probed.text


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("high_scale", "The scores are 1.01"),
        ("fp8_high_scale", "The scores are 1.01"),
        pytest.param("high_out", "times what it should be", marks=pytest.mark.soak),
        ("int8_with_pad_keys", "as if padding were not masked"),
    ],
)
def test_no_declaration_covers_a_bug(bench, name, cause):
    probed = run(bench, "probe", name, cases=300)
    assert probed.code == 1, probed.text
    worst = probed.report["findings"][0]["diagnosis"]
    assert cause in worst
    assert "wrong at any precision" in worst
    assert "declare" not in worst.replace("declared", "")


def test_a_gate_names_a_rounding_and_its_remedy_clears_it(bench):
    diagnosis = run(bench, "gate", "rounded_products", "--fail-fast").finding["diagnosis"]
    assert "coarser than declared" in diagnosis
    assert 'declare precision={"products"}' in diagnosis
    run(bench, "gate", "rounded_products", "--declare", 'precision={"products"}').passed()


@pytest.mark.parametrize(
    "name", [pytest.param("wide_window_dropped", marks=pytest.mark.soak), "varlen_window_dropped"]
)
def test_a_dropped_window_is_one_finding_without_a_remedy(bench, name):
    diagnosis = run(bench, "gate", name, cases=600).finding["diagnosis"]
    assert "A window side of kv_len keys or more" in diagnosis
    assert "declare" not in diagnosis


def test_a_maximum_with_a_gradient_is_measured_without_the_gate(bench):
    probed = run(bench, "probe", "eager_with_maximum", cases=1)
    assert {"scores", "max"} <= set(probed.report["declaration"]["precision"])


@pytest.mark.parametrize("tiny", ["values", "do_values"])
def test_rounded_scores_cover_a_ds_that_underflows_twice(bench, tiny):
    run(
        bench,
        "fuzz",
        "eager_in_fp16",
        "--seed",
        0,
        f"--where={tiny}=tiny",
        "--where=backward=true",
        cases=200,
    ).passed()


def test_the_path_for_one_query_is_measured_without_the_gate(bench):
    # None of this seed's first cases shows the rounding.
    probed = run(bench, "probe", "rounded_products_of_one_query", "--seed", 2, cases=1)
    assert re.match(r'Measured: .*precision={"products"}', probed.text)


def test_the_backward_pass_is_measured_though_most_cases_meet_an_error(bench):
    probed = run(bench, "probe", "rounded_dp_beside_errors", cases=1)
    assert re.match(r'Measured: .*precision={"dp"}', probed.text)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bf16", "q_len": 1400, "kv_len": 384, "values": "peaked"},
        {"dtype": "fp16", "q_len": 1, "kv_len": 726, "values": "tiny"},
    ],
)
def test_parts_that_only_large_calls_round_are_named(bench, fields):
    replayed = bench.replay(f"{KERNELS}:split_when_large", head_dim=16, seed=0, **fields)
    assert 'declare precision={"out-partials"}' in replayed.finding["diagnosis"]


def test_pad_keys_in_a_long_row_are_not_taken_for_a_rounding(bench):
    probed = run(bench, "probe", "int8_with_pad_keys_in_long_rows", cases=1)
    assert re.match(r'Measured: .*precision={"int8-qk"}', probed.text)


@pytest.mark.parametrize(("name", "is_offered"), [("tf32_gradients", True), ("high_dk", False)])
def test_tf32_is_offered_for_gradients_only_if_they_lose_bits(bench, name, is_offered):
    diagnosis = run(bench, "gate", name, "--fail-fast").finding["diagnosis"]
    assert ('declare precision={"tf32"}' in diagnosis) == is_offered, diagnosis


def test_a_row_sum_of_fp8_weights_is_not_taken_for_a_scaled_k(bench):
    diagnosis = run(bench, "gate", "fp8_row_sum", "--fail-fast").finding["diagnosis"]
    assert 'declare precision={"p-fp8", "fp8-row-sum"}' in diagnosis


@pytest.mark.soak
def test_a_key_that_a_long_row_drops_is_not_taken_for_rounded_sums(bench):
    probed = run(bench, "probe", "one_far_key_dropped", cases=30)
    assert (probed.code, probed.report["declaration"]["precision"]) == (1, []), probed.text


def test_a_sink_outside_lse_is_measured_and_told_before_the_gate(bench):
    probed = run(bench, "probe", "sink_outside_lse", cases=60)
    assert probed.passed()["declaration"]["sink_in_lse"] is False
    assert re.match(r"Measured: .*sink_in_lse=False", probed.text)


def test_a_wrong_result_comes_before_a_refusal(bench):
    gated = run(bench, "gate", "refuses_and_errs", "--no-shrink")
    assert [finding["kind"] for finding in gated.report["findings"]] == ["wrong-values", "error"]
    assert gated.text.index("wrong-values in") < gated.text.index("too few keys")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precision={product}", 'did you mean "products"?'),
        ("lse_base=3", 'unknown lse_base "3"'),
        ("layout", "is not an argument"),
        ("layout=()", "layout takes one value"),
    ],
)
def test_a_mistake_in_declare_is_named(bench, arguments, message):
    refused = bench.command("gate", "cpu", "--declare", arguments)
    assert (refused.code, message in refused.text) == (2, True), refused.text
