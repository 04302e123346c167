"""Findings name the cause. diagnoses.jsonl holds a shrunk case of each fault, the sentences of its diagnosis
that were labelled, and the label. docs/score.md has the rule."""

import json
import re
from pathlib import Path

import pytest

LABELLED = {
    entry["fault"]: entry
    for entry in map(json.loads, Path(__file__).with_name("diagnoses.jsonl").read_text().splitlines())
}

# One fault for each way of finding a cause. The soak tests take the rest.
SAMPLE = [
    "head-dim-cap",
    "pad-keys-leak",
    "window-too-wide",
    "backward-window-tile-skipped",
    "gqa-group-by-shift",
    "bias-scaled",
    "softcap-slope-missing",
    "short-log2e",
    "lse-in-base-2",
    "empty-row-averages",
    "undeclared-tf32",
    "sum-plus-epsilon",
    "output-truncated",
    "lazy-rescale-overflows",
    "ring-ids-stay",
    "ring-gradients-not-home",
    "ring-merge-unscaled",
    "v-with-k-strides",
    "window-16-bit",
    "dirty-workspace",
    "plan-keeps-scale",
    "rope-one-rounding",
    "rope-power-of-two",
    "ds-clipped",
    "causal-offset-from-maxima",
    "sink-in-prefix-and-chunk",
    "table-of-32-entries",
    "page-offset-32-bit",
    "token-scale-by-tile",
    "int8-read-as-unsigned",
    "dbias-not-summed",
    "qk-angle-tf32",
    "one-masked-tile",
    "alibi-key-within-tile",
    "upper-channels-not-rescaled",
    "delta-pointer-not-advanced",
    "table-width-from-maximum",
    "append-truncates-int8",
    "qk-exponents-reach-one",
    "merge-lse-read-after-written",
    "dq-with-default-scale",
    "index-list-in-whole-tiles",
    "pages-per-tile-rounded-down",
    "v-pages-read-channel-major",
    "slot-list-transposed",
    "packed-do-at-key-offsets",
    "qk-positions-run-on",
    "sink-from-packed-row",
    "qk-interleaved-stored-split",
    "slopes-from-formula",
    "maximum-not-shared-by-lanes",
    "q-scaled-in-every-tile",
    "dk-loop-window-not-mirrored",
    "query-block-spans-sequences",
    "alibi-from-pool-slot",
    "append-fp8-as-integers",
]


def diagnosis_of(attncheck, kernel, **case):
    run = attncheck.reported("replay", kernel, attncheck.case(**case), "--jobs", 1)
    (finding,) = run.report["findings"]
    return finding["diagnosis"]


@pytest.mark.parametrize(
    "fault", [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.soak) for name in LABELLED]
)
def test_the_label_still_holds_for(attncheck, fault):
    diagnosis = diagnosis_of(attncheck, f"fault:{fault}", **LABELLED[fault]["case"])
    for sentence in LABELLED[fault]["says"]:
        assert sentence in diagnosis


def test_each_statement_has_one_sentence_and_each_sentence_a_statement(attncheck):
    sources = [path.read_text() for path in (attncheck.root / "fuzz").rglob("*.[ch]pp")]
    said = {name for source in sources for name in re.findall(r'"([^"]+)"_id\b', source)}
    table = "".join(path.read_text() for path in (attncheck.root / "reports/wording").glob("*sentences.cpp"))
    assert sorted(re.findall(r'\{"([^"]+)",\s+"', table)) == sorted(said)


def test_a_report_holds_the_cause_as_data(attncheck):
    case = attncheck.case(**LABELLED["lse-in-base-2"]["case"])
    (finding,) = attncheck.reported("replay", "fault:lse-in-base-2", case).report["findings"]
    assert finding["cause"] == "LSE is in base 2."
    assert finding["cause_data"] == {"id": "lse-base", "parameters": ["2"], "remedy": "lse_base=2"}


def test_a_loose_bound_lends_no_convention_to_a_fault(attncheck):
    fault = "wide-window-dropped"
    assert "roughly" not in diagnosis_of(attncheck, f"fault:{fault}", **LABELLED[fault]["case"])


def test_empty_rows_are_not_ruled_out_where_rows_with_keys_fail_too(attncheck):
    fault = "bias-hides-first-tile"
    diagnosis = diagnosis_of(attncheck, f"fault:{fault}", **LABELLED[fault]["case"])
    assert "Only empty rows are wrong" in diagnosis
    assert "empty_rows" not in diagnosis


def test_every_fault_is_labelled_and_most_have_their_cause_named(attncheck):
    listed = [line.split()[0].removeprefix("fault:") for line in attncheck("list", "faults").out.splitlines()]
    assert set(LABELLED) == {name for name in listed if not name.startswith("cuda-")} >= set(SAMPLE)
    page = (attncheck.root / "docs" / "score.md").read_text()
    labels = [entry["label"] for entry in LABELLED.values()]
    assert set(labels) <= {"cause", "symptom", "false"}
    assert f"| {labels.count('cause')} of {len(labels)} |" in page


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"kv_len": 2, "alibi": "random"}, "ALiBi is added, not subtracted."),
        ({"heads": 4, "kv_heads": 2}, "Query head h reads KV head h % kv_heads"),
        ({"kv_len": 3}, "In q.k, a channel's factor is multiplied by 3."),
    ],
)
def test_other_faults_in_the_kernel_do_not_hide_the_cause(attncheck, case, cause):
    assert cause in diagnosis_of(attncheck, attncheck.misbehaving("three-wrong-results"), head_dim=1, **case)


def test_a_bias_of_another_type_is_told_even_where_it_gives_nan(attncheck):
    # Shrinking would end at a bias whose misread bytes happen to be finite.
    sizes = ("--where", "q_len=64", "--where", "kv_len=64", "--where", "dtype=fp16")
    bias = ("--where", "bias=normal", "--where", "bias_dtype=fp32")
    run = attncheck.reported("fuzz", "fault:bias-read-as-q-type", "--seed", 1, "--cases", 1, *sizes, *bias)
    (finding,) = run.report["findings"]
    assert "NaN" in finding["diagnosis"] or "not finite" in finding["diagnosis"]
    assert "The bytes of the bias are read as if they had Q's type." in finding["diagnosis"]


def test_a_limit_on_a_product_is_not_taken_for_one_on_its_factor(attncheck):
    case = attncheck.case(op="rope", batch=32768, q_len=2, head_dim=2)
    [finding] = attncheck.reported("replay", "fault:rope-grid-limit", case).report["findings"]
    assert "signed" not in finding["diagnosis"]
    assert "a grid's y or z axis" in finding["diagnosis"]


def test_a_fault_of_the_gpu_during_a_probe_is_not_blamed_on_attncheck(attncheck, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(attncheck.path.parent / "mock_driver"))
    kernel = attncheck.misbehaving("mock-gpu-probe-fault")
    run = attncheck.reported("replay", kernel, attncheck.case(kv_len=4, head_dim=8), "--jobs", 1)
    assert (run.code, run.report["partial"]) == (1, False), run.out
    assert "The scores are 3 times" in run.report["findings"][0]["diagnosis"]


@pytest.mark.parametrize("call", [10, 24, 45])
def test_probe_outlives_a_fault_of_the_gpu_in_any_call(attncheck, monkeypatch, call):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(attncheck.path.parent / "mock_driver"))
    monkeypatch.setenv("FAULTY_CALL", str(call))
    kernel = attncheck.misbehaving("mock-gpu-late-fault")
    run = attncheck("probe", kernel, "--cases", 20, "--jobs", 1, *attncheck.small)
    assert run.code == 1, run.out + run.err


def test_a_crash_is_explained_by_a_simpler_case_with_wrong_results(attncheck):
    kernel = attncheck.misbehaving("strays-then-faults")
    diagnosis = diagnosis_of(attncheck, kernel, heads=6, kv_heads=2, head_dim=4)
    assert "A simpler case gives wrong results in place of the crash" in diagnosis
    assert "Query head h reads KV head h % kv_heads" in diagnosis
