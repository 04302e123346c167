"""One finding for each cause, and known findings."""

import json

import pytest

THREE_FAULTS = """
    @declare(gqa=True)
    def f(q, k, v, *, softcap, window):
        if q.shape[3] == 13:
            raise ValueError("no tile for this width")
        if window and window[0] is not None:
            window = (window[0] + 1, window[1])
        return attend(q, k, v, window=window)
"""


def test_three_unrelated_faults_give_three_findings_which_a_known_file_covers(bench):
    run = bench.judge(THREE_FAULTS, cases=300)
    findings = run.report["findings"]
    assert len(findings) == 3, run.text
    for phrase in ("no tile for this width", "softcap", "window is one too wide"):
        assert sum(phrase in finding["diagnosis"] for finding in findings) == 1, run.text

    def with_known(entries):
        (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": entries}))
        return bench.judge(THREE_FAULTS, "--known", "known.json", "--no-shrink", cases=300)

    entries = [finding["known_entry"] for finding in findings]
    assert all(entry["failures"] > 0 for entry in with_known(entries).passed()["known"])
    assert with_known(entries[1:]).code == 1


WRONG_WHEN = """
    @declare(gqa=True, cross=True, v_head_dims=range(1, 17))
    def f(q, k, v):
        (_, heads, q_len, head_dim), (_, kv_heads, kv_len, v_head_dim) = q.shape, v.shape
        out = attend(q, k, v)
        return np.full_like(out, np.nan) if {} else out
"""


@pytest.mark.parametrize(
    ("bug", "condition"),
    [
        ("q_len > kv_len", "q_len>kv_len"),
        pytest.param("q_len < kv_len", "q_len<kv_len", marks=pytest.mark.soak),
        pytest.param("q_len != kv_len", "q_len!=kv_len", marks=pytest.mark.soak),
        ("q_len > kv_len + 3", "q_len-kv_len>3"),
        ("q_len == 1", "q_len<2"),
        ("kv_len % 4 != 0", "kv_len%4!=0"),
        pytest.param("kv_heads < heads", "kv_heads<heads", marks=pytest.mark.soak),
        ("v_head_dim != head_dim", "v_head_dim!=head_dim"),
    ],
)
def test_a_known_entry_covers_its_bug_on_fresh_cases_and_leaves_room_for_no_other(bench, bug, condition):
    sizes = {"kv_len": "1..24", "cases": 150}
    finding = bench.judge(WRONG_WHEN.format(bug), **sizes).finding
    assert condition in finding["known_entry"]["where"]
    assert bench.execute(bench.executable, "merge", "report", "--report", "merged").code == 1
    (merged,) = json.loads((bench.folder / "merged" / "report.json").read_text())["findings"]
    assert merged["known_entries"] == finding["known_entries"]

    (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": [finding["known_entry"]]}))
    known = ("--known", "known.json", "--no-shrink")
    (entry,) = bench.judge(WRONG_WHEN.format(bug), *known, **sizes, batch="4..5").passed()["known"]
    assert entry["judged"] == entry["failures"] > 0


def test_an_error_with_several_triggers_gets_an_entry_for_each_and_none_for_plain_cases(bench):
    source = """
        @declare(gqa=True)
        def f(q, k, v, *, causal, softcap):
            if causal or softcap is not None or k.shape[1] < q.shape[1]:
                raise ValueError("not written yet")
            return attend(q, k, v)
    """
    finding = bench.judge(source, cases=100).finding
    (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": finding["known_entries"]}))
    known = bench.judge(source, "--known", "known.json", "--no-shrink", cases=100).passed()["known"]
    assert [entry["judged"] == entry["failures"] > 0 for entry in known] == [True] * 3


@pytest.mark.parametrize(
    ("bug", "rule", "where"),
    [
        ("len(q) * heads > 22", "batch * heads > 22", ["batch*heads>22"]),
        pytest.param("heads > 10", "heads > 10", ["heads=11.."], marks=pytest.mark.soak),
        ("len(q) > 4 and heads > 5", "heads > 5 and batch > 4", ["batch=5..", "heads=6.."]),
    ],
)
def test_a_limit_on_all_heads_of_a_batch_is_told_from_one_on_either(bench, bug, rule, where):
    sizes = {"batch": "1..40", "heads": "1..40", "kv_len": "1..24", "cases": 200}
    finding = bench.judge(WRONG_WHEN.format(bug), **sizes).finding
    assert f"Fails when {rule}." in finding["diagnosis"]
    assert [entry["where"] for entry in finding["known_entries"]] == [["op=attention", *where, "dtype=bf16"]]


@pytest.mark.parametrize("bug", ["q_len > 2 * kv_len", "head_dim > kv_len"])
def test_a_limit_that_another_size_sets_gives_one_finding_and_no_false_rule(bench, bug):
    finding = bench.judge(WRONG_WHEN.format(bug), kv_len="1..24", cases=150).finding
    assert finding["size_rules"] == []
    assert "kv_len is" not in finding["diagnosis"]


def test_head_dims_that_become_equal_give_no_rule_on_their_size(bench):
    source = WRONG_WHEN.format("v_head_dim != head_dim").replace("v_head_dims=range(1, 17)", "{}")
    kernel = bench.write(source.format("head_dims=[8, 16], v_head_dims=[8, 16]"))
    diagnosis = bench.replay(kernel, head_dim=16, v_head_dim=8).finding["diagnosis"]
    assert ("v_head_dim != head_dim" in diagnosis, "Fails when" in diagnosis) == (True, False), diagnosis


def test_a_remainder_of_the_length_stands_beside_a_window(bench):
    source = """
        @declare(cross=True, head_dims=[8])
        def f(q, k, v, *, window):
            out = attend(q, k, v, window=window)
            return out * 2 if window and window[0] is not None and k.shape[2] % 8 == 5 else out
    """
    finding = bench.replay(bench.write(source), q_len=2, kv_len=13, head_dim=8, window_left=3).finding
    assert finding["size_rules"] == ["kv_len%8=5"]


TAKES_ALIGNMENT_FOR_GRANTED = """
    @declare(strided="outer", align=1, head_dims=[8])
    def f(q, k, v):
        if v.ctypes.data % 16:
            os.abort()
        return attend(q, k, v) + q.dtype.type(q.ctypes.data % 16 != 0)
"""


def test_wrong_results_and_a_crash_from_one_bad_address_are_one_finding(bench):
    run = bench.judge(TAKES_ALIGNMENT_FOR_GRANTED, cases=200, head_dim=None)
    assert run.finding["kind"] == "wrong-values"
    assert ["It can also crash" in text for text in (run.text, run.finding["diagnosis"])] == [True, True]
    assert bench.execute(bench.executable, "merge", "report", "--report", "merged").code == 1
    (merged,) = json.loads((bench.folder / "merged" / "report.json").read_text())["findings"]
    assert merged["known_entries"] == run.finding["known_entries"]

    (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": merged["known_entries"]}))
    run = bench.judge(TAKES_ALIGNMENT_FOR_GRANTED, "--known", "known.json", cases=200, head_dim=None)
    assert {entry["kind"] for entry in run.passed()["known"] if entry["failures"]} == {
        "wrong-values",
        "crash",
    }


def test_a_crash_with_a_cause_leads_one_that_needed_another_bug_too(bench):
    """As cuDNN, which misreads any float32 bias, and any tensor whose offsets are large."""
    source = """
        @declare(strided="outer", bias_dtypes=["fp32"], head_dims=[8], compiles_on=["strides"])
        def f(q, k, v, *, bias):
            is_misread = bias is not None and bias.dtype != q.dtype
            if any(np.dot(np.subtract(x.shape, 1), x.strides) > 2**32 for x in (q, bias)[: 1 + is_misread]):
                os.abort()
            return attend(q, k, v, bias=None if is_misread else bias)
    """
    views = [{"bias": "normal", "bias_dtype": "fp32", "bias_view": "far"}, {"q_view": "far"}]
    for number, view in enumerate(views):
        bench.write(json.dumps({"q_len": 2, "head_dim": 8, **view}), f"cases/{number}.json", "")
    run = bench.command("gate", bench.write(source), "--cases", 0, "--regressions", "cases")
    (crash,) = (finding for finding in run.report["findings"] if finding["kind"] == "crash")
    assert (crash["case"].get("q_view"), crash["failures"] >= 2) == ("far", True), run.text


def test_a_bug_of_a_large_scale_does_not_slip_into_that_of_a_negative_one(bench):
    source = """
        @declare()
        def f(q, k, v, *, scale):
            return attend(q, k, v, scale=scale) + q.dtype.type(not 0 < scale < 3)
    """
    assert bench.replay(bench.write(source), scale=5).finding["case"]["scale"] == 5


FLUKES = """
    import pathlib
    @declare()
    def f(q, k, v):
        seen = pathlib.Path(f"seen-{{q.shape[3]}}")
        is_fluke = q.shape[3] in (3, 4) and not seen.exists()
        seen.touch()
        if is_fluke or (q.shape[3] == {1} and os.path.exists("seen-4")):
            {0}
        return attend(q, k, v)
"""


def test_failures_that_never_come_again_are_one_finding(bench):
    finding = bench.judge(FLUKES.format("os.abort()", 0), head_dim="3..16", cases=200).finding
    assert (finding["confirmed"], finding["failures"]) == (False, 2)
    assert "failed once, and not again" in finding["diagnosis"]


def test_a_failure_that_never_comes_again_does_not_hide_one_that_does(bench):
    source = FLUKES.format('raise RuntimeError("the launch failed")', 13)
    finding = bench.judge(source, head_dim="3..16", cases=200).finding
    assert (finding["confirmed"], finding["case"]["head_dim"], finding["case"]["q_len"]) == (True, 13, 1)


def test_a_finding_that_needs_unusual_input_comes_last_and_says_so(bench):
    source = """
        @declare()
        def f(q, k, v, *, scale):
            if scale > 0 and q.shape[3] == 13:
                raise ValueError("no tile for this width")
            return attend(q, k, v, scale=abs(scale))
    """
    run = bench.judge(source, cases=300)
    ordinary, unusual = run.report["findings"]
    assert (ordinary["kind"], "unusual_input" in ordinary) == ("error", False)
    assert "scale" in unusual["unusual_input"]
    assert unusual["unusual_input"] in run.text


LEAKS_A_PAD_KEY = """
    def leaky(do, q, k, v, out, lse, *, features):
        dq, dk, dv = gradients(do, q, k, v, out, lse, features=features)
        delta = (do.astype(float) * out.astype(float)).sum(-1)
        with np.errstate(all="ignore"):
            ds = (np.exp(-lse.astype(float)) * -delta).astype(q.dtype)
            return dq + 0 * ds[..., None] if k.shape[2] == 64 else dq, dk, dv

    @declare(dtypes=["fp16"], cross=True, backward=leaky)
    def f(q, k, v, *, scale, mask, return_lse):
        return attend(q, k, v, scale=scale, mask=mask, return_lse=return_lse)
"""


def test_a_pad_key_is_blamed_where_its_ds_overflows_though_its_weight_does_not(bench):
    sizes = {"q_len": 3, "kv_len": 64, "head_dim": 24}
    inputs = {"dtype": "fp16", "values": "normal", "scale": 1.0, "mask": "top-k", "seed": 0}
    run = bench.replay(bench.write(LEAKS_A_PAD_KEY), backward=True, **sizes, **inputs)
    assert "exp(-LSE) overflows" in run.finding["diagnosis"]
    assert "hidden key" not in run.finding["diagnosis"]


MANY_FAULTS_AND_A_RARE_ONE = """
    def rarely_nan(do, q, k, v, out, lse, *, features):
        dq, dk, dv = gradients(do, q, k, v, out, lse, features=features)
        return np.full_like(dq, np.nan) if q.shape[2] > 20 and q.shape[3] == 13 else dq, dk, dv

    @declare(backward=rarely_nan)
    def f(q, k, v, *, causal):
        if q.shape[3] < 9:
            raise ValueError("abcdefgh"[q.shape[3] - 1] + "abcde"[q.shape[2] % 5])
        return attend(q, k, v)
"""


@pytest.mark.soak
def test_a_rare_symptom_is_looked_into_after_dozens_of_other_faults(bench):
    findings = bench.judge(MANY_FAULTS_AND_A_RARE_ONE, cases=3000, heads="1", batch="1").report["findings"]
    [rare] = [finding for finding in findings if finding["kind"] == "non-finite"]
    in_turn = sorted(findings, key=lambda finding: int(finding["source"].removeprefix("case ")))
    assert in_turn.index(rare) > 32
    assert (rare["case"]["q_len"], rare["case"]["head_dim"]) == (21, 13)


def test_failures_that_were_not_looked_into_are_told_and_widen_no_known_entry(bench):
    run = bench.judge(WRONG_WHEN.format("True"), "--no-shrink")
    assert run.finding["unexamined"] == run.finding["failures"] - 1 > 10
    assert f"not shrunk or explained: {run.finding['unexamined']} failed cases" in run.text
    assert f"head_dim={run.finding['case']['head_dim']}.." in run.finding["known_entry"]["where"]


@pytest.mark.soak
def test_a_failure_past_the_last_investigation_is_not_put_under_a_finding_that_needs_more(bench):
    source = """
        @declare()
        def f(q, k, v, *, causal):
            if q.shape[3] < 9:
                raise ValueError("abcdefgh"[q.shape[3] - 1] + "abcdefghijk"[q.shape[2] % 11])
            return attend(q, k, v) * (2 if q.shape[2:] == (23, 13) else 1)
    """
    cases = [{"q_len": 2, "head_dim": 9, "causal": True}]
    cases += [{"q_len": length, "head_dim": width} for length in range(1, 10) for width in range(1, 9)]
    cases += [{"q_len": 23, "head_dim": 13}]
    for number, case in enumerate(cases):
        bench.write(json.dumps({"dtype": "bf16", "seed": 1, **case}), f"cases/{number:02}.json", prelude="")
    sizes = ("--where", "q_len=1..23", "--where", "head_dim=1..13")
    run = bench.command("gate", bench.write(source), "--regressions", "cases", "--cases", 0, *sizes)
    common, rare = [finding for finding in run.report["findings"] if finding["kind"] == "wrong-values"]
    assert (common["case"]["causal"], rare["case"]["head_dim"]) == (True, 13)
    assert not rare["fully_shrunk"]
    assert "No time was left" in rare["diagnosis"]


@pytest.mark.parametrize(
    ("sign", "cause"), [("<", "A scale below 0 gives NaN"), ("==", "A scale of 0 gives NaN")]
)
@pytest.mark.parametrize("spoilt", ["forward", "backward"])
def test_nan_from_a_scale_that_is_not_positive_is_named_in_either_pass(bench, sign, cause, spoilt):
    source = f"""
        def spoil(name, scale, x):
            return np.full_like(x, np.nan) if name == "{spoilt}" and scale {sign} 0 else x

        def backward(do, q, k, v, out, lse, *, scale):
            exact = gradients(do, q, k, v, out, lse, features=dict(scale=scale))
            return [spoil("backward", scale, x) for x in exact]

        @declare(backward=backward)
        def f(q, k, v, *, scale):
            return spoil("forward", scale, attend(q, k, v, scale=scale))
    """
    finding = bench.judge(source, cases=400).finding
    assert (finding["pass"], cause in finding["diagnosis"]) == (spoilt, True), finding["diagnosis"]


@pytest.mark.parametrize(
    ("bug", "fields", "cause"),
    [
        ("scale < 0", {"scale": -1}, "A negative scale gives NaN"),
        ("lse.max() < -80", {"values": "deep", "depth": 200}, "exp(-LSE) overflows"),
    ],
)
def test_a_hazard_is_named_though_the_compiles_run_out_before_the_case_has_grown(bench, bug, fields, cause):
    source = f"""
        def backward(do, q, k, v, out, lse, *, scale):
            exact = gradients(do, q, k, v, out, lse, features=dict(scale=scale))
            return [np.full_like(x, np.nan) for x in exact] if k.shape[2] == 4 and {bug} else exact

        @declare(cross=True, backward=backward, compiles_on=["shape", "scale"], head_dims=[8, 16])
        def f(q, k, v, *, scale, return_lse):
            return attend(q, k, v, scale=scale, return_lse=return_lse)
    """
    case = {"dtype": "bf16", "q_len": 1, "kv_len": 4, "head_dim": 8, "backward": True, "seed": 1, **fields}
    (bench.folder / "case.json").write_text(json.dumps(case))
    assert cause in bench.command("replay", bench.write(source), "case.json").finding["diagnosis"]


def fuzz_on_many_workers(bench, source, cases):
    """With so many, the workers run the trials of those that shrink."""
    sizes = [f"--where={size}" for size in ("batch=1..2", "heads=1..2", "q_len=1..24", "head_dim=1..16")]
    options = ("--seed", 1, "--cases", cases, "--jobs", 6, "--report", "report")
    return bench.execute(bench.executable, "fuzz", bench.write(source), *options, *sizes)


def test_many_workers_give_a_kernel_that_compiles_one_shrunk_finding_for_each_fault(bench):
    source = """
        @declare(compiles_on=["shape", "causal"])
        def f(q, k, v, *, causal, softcap):
            if causal and q.shape[3] > 8:
                os.abort()
            return attend(q, k, v, causal=causal)
    """
    run = fuzz_on_many_workers(bench, source, 240)
    found = sorted(run.report["findings"], key=lambda finding: finding["kind"])
    assert [(finding["kind"], finding["fully_shrunk"]) for finding in found] == [
        ("crash", True),
        ("wrong-values", True),
    ], run.text
    assert (found[0]["case"]["q_len"], found[0]["case"]["head_dim"]) == (1, 9)
    assert "Passes without softcap=1" in found[1]["diagnosis"]


def test_state_that_other_cases_left_in_the_workers_is_not_taken_for_a_fault_of_one_call(bench):
    source = """
        scales = {}

        @declare(compiles_on=["head_dim"], head_dims=[8])
        def f(q, k, v, *, scale):
            return attend(q, k, v, scale=scales.setdefault(q.dtype, scale))
    """
    finding = fuzz_on_many_workers(bench, source, 16).report["findings"][0]
    assert finding["case"].get("primed") or finding["case"].get("after"), finding["diagnosis"]


def test_no_priming_call_compiles_what_where_leaves_out(bench):
    source = """
        @declare(dtypes=["bf16", "fp16"], head_dims=[8, 16], compiles_on=["dtype", "head_dim"])
        def f(q, k, v):
            assert (q.dtype, q.shape[3]) == (np.float16, 8)
            return attend(q, k, v)
    """
    bench.judge(source, "--no-shrink", cases=320, dtype="fp16", head_dim=8, primed="true").passed()


def test_most_long_rows_are_judged_when_partial_results_are_rounded(bench):
    source = """
        @declare(dtypes=["bf16"], head_dims=[64], cross=True, precision="out-partials")
        def f(q, k, v):
            return attend(q, k, v)
    """
    sizes = {"batch": 1, "heads": 1, "q_len": 1, "kv_len": "4096..5000", "head_dim": 64}
    report = bench.judge(source, cases=40, **sizes).passed()
    assert report["passed"] > 2 * report["inconclusive"]


@pytest.mark.parametrize(("setting", "is_shared"), [("", True), ("TORCH_LOGS", False)])
def test_new_workers_inherit_what_pytorch_imports_late_unless_it_was_configured(bench, setting, is_shared):
    bench.write("class nn:\n    class Module: ...", "site/torch/__init__.py", prelude="")
    bench.write("print(file=open('imports', 'a'), flush=True)", "site/torch/_dynamo.py", prelude="")
    bench.environment["PYTHONPATH"] += f":{bench.folder / 'site'}"
    source = f"""
        import torch
        os.environ["{setting or "OTHER"}"] = "1"

        @declare()
        def f(q, k, v):
            import torch._dynamo
            os.abort()
    """
    assert bench.judge(source, "--no-shrink", cases=3).report["failed"] == 3
    assert len((bench.folder / "imports").read_text()) == (2 if is_shared else 3)
