"""Correct kernels pass, and planted faults do not."""

import json
import subprocess

import pytest

UPSTREAM_FAULTS = [
    "mesh-indivisible",
    "mesh-pad-leak",
    "mask-pad-global",
    "head-dim-cap",
    "rope-one-rounding",
]


def test_the_cpu_kernel_passes_under_a_tight_bound(attncheck):
    run = attncheck.reported("gate", "cpu")
    report = run.report
    assert (run.code, report["findings"], report["unsupported"]) == (0, [], 0), run.out
    assert report["cases"] >= 2000
    assert report["inconclusive"] < 0.03 * report["cases"]
    for output in ("out", "dq", "dk", "dv"):
        assert 0.5 <= report["error_over_bound"][output] <= 1
    assert report["sampled"]["cases"] > 0
    assert 0 < report["sampled"]["share_of_rows"] < 1


def test_jobs_change_neither_cases_nor_verdicts(attncheck):
    reports = [
        attncheck.reported("gate", "fault:mesh-pad-leak", "--cases", 100, "--jobs", n).report for n in (1, 3)
    ]
    for report in reports:
        del report["seconds"]
    assert reports[0] == reports[1]
    assert reports[0]["failed"] > 0


def test_a_printed_seed_repeats_a_fuzzing_run(attncheck):
    first = attncheck.reported("fuzz", "cpu", "--cases", 30, *attncheck.small)
    seed, digest = first.report["seed"], first.report["digest"]
    assert f"--seed {seed}" in first.out
    assert attncheck.reported("fuzz", "cpu", "--cases", 30, *attncheck.small).report["digest"] != digest
    assert (
        attncheck.reported("fuzz", "cpu", "--cases", 30, *attncheck.small, "--seed", seed).report["digest"]
        == digest
    )


def test_each_regression_fails_on_its_fault_and_passes_on_the_cpu(attncheck):
    files = sorted((attncheck.root / "fuzz" / "regressions").glob("*.json"))
    for fault in UPSTREAM_FAULTS:
        own = [file for file in files if file.name.startswith(fault)]
        assert len(own) >= 2
        assert any(file.stem.endswith("shrunk") for file in own)
        report = attncheck.reported("replay", f"fault:{fault}", *own, "--no-shrink").report
        assert report["failed"] == len(own), fault
    assert all(json.loads(file.read_text())["origin"] for file in files)
    run = attncheck.reported("replay", "cpu", *files)
    assert (run.code, run.report["passed"]) == (0, len(files))


def test_the_demo_finds_and_shrinks_the_upstream_faults(attncheck, why_no_gpu):
    run = attncheck("demo")
    assert run.code == 0, run.out
    assert run.out.count("\nFAIL") == (5 if why_no_gpu else 6)
    assert ("cuda-head-dim-cap: skipped" in run.out) == bool(why_no_gpu)
    assert "attention bf16 q_len=1 kv_len=1 head_dim=33\n" in run.out


# These faults show late in the gate. To save time, only its cases that meet a condition are run.
LATE_FAULTS = {
    "bias-offset-32-bit": "bias_view=far",
    "rope-grid-limit": "op=rope",
    "tuned-path-ignores-softcap": "head_dim=128",
    "v-batch-folded-into-heads": "v_view=sliced",
    "backward-offset-32-bit": "do_view=far",
    "ring-skips-later-ranks": "exchange=ring",
    "ring-merge-overflows": "exchange=ring",
    "q-lens-ignored": "q_lens!=none",
    "chunk-offset-rounded": "kv_len-q_len>=1024",
    "new-keys-get-cache-scales": "new_keys=true",
    "new-keys-cut-to-e5m2": "new_keys=true",
    "decode-drops-causal": "q_len=1",
    "plan-keeps-window": "primed=true",
    "empty-lse-at-padded-offset": "kv_lens=zero",
    "window-16-bit": "window_left=32768..",
    "max-before-scale": "scale<0",
    "decode-by-token-count": "q_storage=packed",
    "group-tail-not-loaded": "group=17..",
    "length-clipped-to-window": "window_left=0..",
    "packed-group-grid-short": "q_storage=packed",
    "ring-window-of-last-query": "exchange=ring",
    "e4m3-subnormals-as-normal": "kv_dtype=e4m3",
    "empty-grid-launched": "q_lens=zero",
    "key-grid-from-max-q-len": "kv_storage=packed",
    "index-list-in-whole-tiles": "key_indices=true",
    "search-finds-empty-sequence": "q_lens=zero",
    "ring-skips-top-left": "exchange=ring",
    "window-dropped-by-max-q-len": "q_storage=packed",
}


def test_the_gates_generated_cases_alone_catch(attncheck, cpu_fault):
    if condition := LATE_FAULTS.get(cpu_fault.removeprefix("fault:")):
        cases = attncheck("generate", cpu_fault, "--seed", 0, "--cases", 3000).out
        run = attncheck(
            "replay", cpu_fault, "-", "--where", condition, "--fail-fast", "--no-shrink", stdin=cases
        )
        if run.code == 1:
            return
    command = ("fuzz", cpu_fault, "--seed", 0, "--cases", 3000, "--fail-fast", "--no-shrink")
    # A stale cache needs two particular cases in one worker, which only a single job makes certain.
    assert attncheck(*command).code == 1 or attncheck(*command, "--jobs", 1).code == 1


def test_no_false_alarm_on(attncheck, cpu_variant):
    run = attncheck("fuzz", cpu_variant, "--seed", sum(cpu_variant.encode()), "--cases", 60)
    assert run.code == 0, run.out


@pytest.mark.parametrize("kernel", ["cpu-append", "variant:append-then-attend", "variant:decodes-see-codes"])
def test_new_keys_may_be_attended_to_as_given_or_as_stored(attncheck, kernel):
    inexact = ("--where", "new_values=between,beyond")
    run = attncheck("fuzz", kernel, "--seed", 0, "--cases", 60, *inexact, *attncheck.small)
    assert run.code == 0, run.out


def test_the_example_plug_in_builds_as_c_and_passes(attncheck):
    source, include = (
        attncheck.root / "examples" / "naive_attention.c",
        attncheck.root / "kernels" / "include",
    )
    flags = ["-std=c99", "-Wall", "-Wpedantic", "-Werror", "-O2", "-shared", "-fPIC"]
    subprocess.run(
        ["cc", *flags, "-I", include, source, "-o", attncheck.folder / "naive.so", "-lm"], check=True
    )
    run = attncheck.reported("gate", "naive.so", "--cases", 200, "--where", "q_len=1..200")
    assert run.code == 0, run.out
    assert "backward" in run.report["coverage"]["undeclared"]


def test_score_tells_a_subtle_fault_from_a_gross_one(attncheck):
    run = attncheck("score", "head-dim-cap", "output-truncated", "--peer-cases", 20, "--variant-cases", 0)
    rows = {
        cells[0]: cells
        for cells in ([c.strip() for c in line.split("|")[1:]] for line in run.out.split("\n"))
        if cells
    }
    assert run.code == 0
    assert rows["head-dim-cap"][5:8] == ["1, 1, 33", "ABCDE", "ABCDE"]
    assert rows["output-truncated"][1] == "1/1"
    assert "E" not in rows["output-truncated"][7]
    missed = attncheck("score", "grid-limit", "--cases", 1, "--peer-cases", 0, "--variant-cases", 0)
    assert missed.code == 1
    assert "up to 1 case on 1 seed," in missed.out
    assert "caught 0 of 1 fault." in missed.out
    widest = attncheck(
        "score", "head-dim-cap", "--cases", 0, "--widest-cases", 100, "--peer-cases", 0, "--variant-cases", 0
    )
    assert widest.code == 0
    assert "caught 1 of the 1 that" in widest.out
    assert "attncheck caught" not in widest.out
    assert "MISSED" not in widest.out


@pytest.mark.soak
def test_fuzzing_catches_every_fault_and_flags_no_variant(attncheck):
    process = attncheck.start("score", "--seeds", 3, "--peer-cases", 0, "--variant-cases", 1000)
    out, _ = process.communicate()
    assert process.returncode == 0, out
