"""The faults behind the README's figure on diagnoses. Each kernel in held_out/ makes the mistake that FAULT
names, and labels.jsonl has the shrunk case, the diagnosis and the label of their one score."""

import json
from pathlib import Path

import pytest

HELD_OUT = Path(__file__).with_name("held_out")
SCORED = [json.loads(line) for line in (HELD_OUT / "labels.jsonl").read_text().splitlines()]
SAMPLE = {"group-gradients-averaged", "positions-of-first-batch-row"}


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(entry, id=entry["fault"], marks=() if entry["fault"] in SAMPLE else pytest.mark.soak)
        for entry in SCORED
    ],
)
def test_only_the_fault_fails_and_a_named_cause_stays(bench, entry):
    kernel = f"{HELD_OUT / entry['file']}:kernel"
    bench.replay(kernel, **entry["case"]).passed()
    bench.environment["FAULT"] = entry["fault"]
    finding = bench.replay(kernel, **entry["case"]).finding
    if entry["label"] == "cause":
        assert finding["diagnosis"].splitlines()[:2] == entry["diagnosis"].splitlines()[:2]


def test_the_readme_gives_the_labels_counts(bench):
    labels = [entry["label"] for entry in SCORED]
    page = " ".join((bench.root / "README.md").read_text().split())
    assert f"Of {len(labels)} faults" in page
    assert f"named the cause of {labels.count('cause')} " in page
    assert f"said something false of {labels.count('false')} " in page
