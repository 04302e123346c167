"""Tiled NumPy kernels whose faults the diagnosis was tuned on. Each kernel in tuned_on/ makes the mistake
that FAULT names, and diagnoses.jsonl has its shrunk case and what is said of its cause, if that is found."""

import json
from pathlib import Path

import pytest

TUNED_ON = Path(__file__).with_name("tuned_on")
FAULTS = [json.loads(line) for line in (TUNED_ON / "diagnoses.jsonl").read_text().splitlines()]
# Each of these has a rival that fits its shrunk case.
SAMPLE = {
    "alibi-diagonal-from-max-lengths",
    "append-page-looked-up-once",
    "lse-maximum-left-in-base-2",
    "new-keys-causal-uses-absolute-row",
    "row-sum-includes-v-scale",
    "table-row-pitch-from-head-dim",
}


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(entry, id=entry["fault"], marks=() if entry["fault"] in SAMPLE else pytest.mark.soak)
        for entry in FAULTS
    ],
)
def test_the_fault_is_caught_and_its_cause_named(bench, entry):
    bench.environment["FAULT"] = entry["fault"]
    finding = bench.replay(f"{TUNED_ON / entry['file']}:kernel", **entry["case"]).finding
    assert finding["kind"] in ("wrong-values", "non-finite", "memory")
    assert entry["says"] in finding["diagnosis"]
