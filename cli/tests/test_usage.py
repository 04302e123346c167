"""Bad input gets one clear line and the contract's exit code."""

import pytest

MISTAKES = [
    ([], 2, "give a command"),
    (["gaet", "cpu"], 2, 'did you mean "gate"'),
    (["gate"], 2, "KERNEL is required"),
    (["gate", "cpuu"], 2, 'did you mean "cpu"'),
    (["help"], 2, 'unknown command "help"; it may be bench, demo'),
    (["gate", "mine"], 2, 'unknown kernel "mine" (yours is file.py:function'),
    (["gate", "./mine.cu"], 2, "compile it into a shared library"),
    (["gate", "fault:head-dim-cup"], 2, 'did you mean "fault:head-dim-cap"'),
    (["gate", "cpu", "--tolerance", "1"], 2, "--tolerance"),
    (["gate", "cpu", "--jobs", "0"], 2, "--jobs must be a whole number"),
    (["gate", "cpu", "--seed", "-1"], 2, "--seed"),
    (["gate", "cpu", "--cases", "1e3"], 2, "--cases must be a whole number"),
    (["fuzz", "cpu", "--time", "soon"], 2, "--time must be a length of time"),
    (["fuzz", "cpu", "--timeout", "0s"], 2, "--timeout must be a length of time"),
    (["fuzz", "cpu", "--shard", "3/2"], 2, "--shard must be I/N"),
    (["fuzz", "cpu", "--where", "headdim=64"], 2, 'did you mean "head_dim"'),
    (["fuzz", "cpu", "--report", "/dev/null/report"], 2, "cannot be written to"),
    (["replay", "cpu", "missing.json"], 2, "missing.json: cannot be read"),
    (["replay", "cpu", "."], 2, "holds no case file"),
    (["replay", "cpu", "/dev/zero"], 2, "larger than"),
    (["export", ".", "-o", "out"], 2, "it is a folder"),
    (["list", "fault"], 2, 'did you mean "faults"'),
    (["gate", "./missing\n.so"], 3, "there is no file"),
    (["gate", "./lib.so:name"], 3, "there is no file"),
    (["gate", "mine.py:attend"], 3, "there is no file"),
]


def assert_one_line(run, code, cause):
    assert (run.code, run.err.count("\n")) == (code, 1), run.err
    assert cause in run.err


@pytest.mark.parametrize(("arguments", "code", "cause"), MISTAKES)
def test_a_mistake_in_the_arguments(attncheck, arguments, code, cause):
    assert_one_line(attncheck(*arguments), code, cause)


def test_a_bad_case_file_is_named_with_its_field(attncheck):
    attncheck.case(heads=4, kv_heads=3)
    assert_one_line(
        attncheck("replay", "cpu", "case.json"), 2, "case.json: heads must be a multiple of kv_heads"
    )


def test_the_generated_cases_can_be_piped_to_replay(attncheck):
    lines = attncheck("generate", "cpu", "--cases", 5, *attncheck.small).out
    run = attncheck("replay", "cpu", "-", stdin=lines)
    assert (run.code, "5 passed" in run.out) == (0, True), run.out + run.err
    assert_one_line(attncheck("replay", "cpu", "-", stdin=lines + '{"q_len": 0}\n'), 2, "stdin:6: q_len")


def test_a_failed_export_leaves_no_file(attncheck):
    run = attncheck("export", attncheck.case(), "-o", "nowhere/out.safetensors")
    assert_one_line(run, 2, "cannot write")
    assert [path.name for path in attncheck.folder.iterdir()] == ["case.json"]


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("crashes-on-open", 3, "tile 3 is out of range"),
        ("no-dtypes", 3, "dtypes must hold"),
        ("hung", 2, '"hang"'),
    ],
)
def test_a_plug_in_that_cannot_be_used(attncheck, name, code, cause):
    assert_one_line(attncheck("gate", attncheck.misbehaving(name)), code, cause)


def test_a_file_that_is_no_plug_in(attncheck):
    assert_one_line(attncheck("gate", attncheck.case()), 3, "did not load")
    assert_one_line(
        attncheck("gate", attncheck.path.parent / "librounding_probe.so"), 3, "attncheck_get_kernel"
    )


def test_without_a_gpu_the_cuda_gate_says_so(attncheck, why_no_gpu):
    if not why_no_gpu:
        pytest.skip("there is a GPU")
    assert_one_line(attncheck("gate", "cuda"), 3, "GPU")


@pytest.mark.parametrize("options", [("--cases", 0), ("--where", "mesh=65")])
def test_a_run_that_judges_nothing_does_not_pass(attncheck, options):
    assert attncheck("fuzz", "cpu", *options).code == 3


def test_an_undeclared_case_is_not_judged(attncheck):
    run = attncheck("replay", "cpu", attncheck.case(mesh=65))
    assert run.code == 3
    assert "does not declare this mesh" in run.out


@pytest.mark.parametrize(
    "command",
    [
        "demo",
        "list",
        "gate",
        "fuzz",
        "replay",
        "probe",
        "score",
        "bench",
        "tune",
        "merge",
        "export",
        "generate",
    ],
)
def test_help_has_an_example(attncheck, command):
    run = attncheck(command, "--help")
    assert run.code == 0
    assert f"Example: attncheck {command}" in run.out
