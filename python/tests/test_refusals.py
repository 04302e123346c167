"""A run judges what it planned, or does not pass."""

import json

import pytest

SMALL = [f"--where={text}" for text in ("batch=1", "heads=1,2", "q_len=1..24", "head_dim=8")]
REFUSES = """
    @declare(dtypes=["bf16", "fp16", "fp32"], supports=lambda case: {supports})
    def f(q, k, v):
        if {refuses}:
            raise attncheck.Unsupported("no kernel")
        return attend(q, k, v)
"""
NINE_IN_TEN = "q.tobytes()[-2] % 10"


def run(bench, command, *options, supports="True", refuses="False", cases=120):
    kernel = bench.write(REFUSES.format(supports=supports, refuses=refuses))
    return bench.command(command, kernel, "--seed", 1, "--cases", cases, *SMALL, *options)


@pytest.mark.parametrize("command", ["gate", "fuzz"])
def test_cases_are_drawn_until_the_planned_number_gets_past_supports(bench, command):
    done = run(bench, command, supports="case.seed % 6 == 0")
    report = done.passed()
    assert report["passed"] + report["inconclusive"] * (command == "fuzz") == report["planned"] == 120
    assert report["filtered"] == report["unsupported"] > 300
    assert f"of 120 planned cases ({report['cases'] * 100 // 120}%)" in done.text


def test_a_gate_replaces_what_the_kernel_refuses_in_the_call(bench):
    report = run(bench, "gate", refuses="q.shape[2] % 5 == 0").passed()
    assert (report["cases"], report["filtered"], report["unsupported"] > 5) == (120, 0, True)


@pytest.mark.parametrize("command", ["gate", "fuzz"])
@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        ({"refuses": NINE_IN_TEN}, "most cases were not judged"),
        ({"supports": "case.seed % 100 == 0"}, "too many cases were dropped"),
        ({"refuses": "q.dtype == np.float16"}, "never judged: fp16\n  why: no kernel"),
        (
            {"supports": "case.dtype != 'fp16'"},
            "never judged: fp16\n  why: the kernel's `supports` refuses it",
        ),
    ],
)
def test_too_many_refusals_are_no_pass(bench, command, kernel, said):
    done = run(bench, command, **kernel)
    assert (done.code, said in done.text, done.report["passed"] > 0) == (3, True, True), done.text
    assert done.report["unsupported"] < 2000
    merged = bench.execute(bench.executable, "merge", "report", "--report", "merged")
    assert (merged.code, said in merged.text) == (3, True)


@pytest.mark.parametrize("kernel", [{"refuses": "q.shape[2] == 5"}, {"supports": "case.q_len != 5"}])
def test_strict_makes_a_refusal_a_finding_that_replays(bench, kernel):
    done = run(bench, "gate", "--strict", **kernel)
    assert (done.finding["kind"], done.finding["case"]["q_len"]) == ("error", 5)
    assert "refuses a case that it declares" in done.finding["diagnosis"]
    assert done.report["replay_options"] == ["--strict"]
    replay = (bench.executable, "replay", "kernel.py", "report/findings", "--no-shrink")
    assert [bench.execute(*replay, *strict).code for strict in (["--strict"], [])] == [1, 3]


def test_shards_of_different_declarations_do_not_merge_to_a_pass(bench):
    kernel = bench.write("""
        @declare(gqa="GQA" in os.environ)
        def f(q, k, v):
            return attend(q, k, v)
    """)

    def shard(number, **environment):
        options = ("--cases", 40, "--jobs", 1, "--shard", f"{number}/2", "--report", number)
        assert bench.execute(bench.executable, "gate", kernel, *SMALL, *options, **environment).code == 0

    shard(1)
    for environment, code in (({}, 0), ({"GQA": "1"}, 3)):
        shard(2, **environment)
        merged = bench.execute(bench.executable, "merge", 1, 2, "--report", "report")
        assert merged.code == code, merged.text
    assert "differ in the declaration" in json.dumps(merged.report["missing"])
