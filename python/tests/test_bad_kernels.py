"""Mistakes in a kernel's file get a message with the cause and the fix, and misbehaviour derails nothing."""

import os
import re

import pytest
from libraries import needs

import attncheck


def assert_only_their_traceback(text):
    files = re.findall(r'File "(.*?)"', text)
    assert files, text
    assert all(file.endswith("kernel.py") for file in files), text


@pytest.mark.parametrize(
    ("source", "phrases"),
    [
        ("import no_such_module", ["No module named 'no_such_module'", "ATTNCHECK_PYTHON"]),
        ("def f(:", ["SyntaxError"]),
        ("sys.exit(0)", ["SystemExit"]),
        ("@declare()\ndef f(q, k, v, *, casual=False): ...", ["'casual'", "did you mean 'causal'?"]),
        ("@declare(headdims=[8])\ndef f(q, k, v): ...", ["did you mean 'head_dims'?"]),
    ],
)
def test_a_file_that_does_not_load(bench, source, phrases):
    run = bench.judge(source)
    assert run.code == 3
    assert all(phrase in run.text for phrase in phrases), run.text
    assert_only_their_traceback(run.text)


@pytest.mark.parametrize("has_torch", [True, False])
def test_a_forgotten_framework_is_named(bench, has_torch):
    if has_torch:
        pytest.importorskip("torch")
    else:
        bench.write("raise ModuleNotFoundError('torch')", "torch.py", "")
    source = "@attncheck.attention()\ndef f(q, k, v):\n    return attend(q, k, v)"
    run = bench.judge(source, "--fail-fast", "--no-shrink")
    assert (run.code, 'Is framework="numpy" meant?' in run.text) == (1 if has_torch else 3, True), run.text


def test_an_import_that_fails_in_a_call_names_the_fix(bench):
    run = bench.judge("@declare()\ndef f(q, k, v):\n    import no_such_module", "--fail-fast", "--no-shrink")
    assert (run.finding["kind"], "ATTNCHECK_PYTHON" in run.text) == ("error", True), run.text


TWO_TRITON_MISTAKES = """
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def inner(WIDTH: tl.constexpr):
        tl.static_assert(WIDTH != 5, "five channels")
        return tl.arange(0, WIDTH)

    @triton.jit
    def outer(WIDTH: tl.constexpr):
        inner(WIDTH)

    @declare(head_dims=[4, 5, 6])
    def f(q, k, v):
        if q.shape[3] != 4:
            source = triton.compiler.ASTSource(outer, {"WIDTH": "constexpr"}, {"WIDTH": q.shape[3]})
            triton.compile(source, target=GPUTarget("cuda", 90, 32))
        return attend(q, k, v)
"""


@needs("triton")
@pytest.mark.soak
def test_each_complaint_of_tritons_compiler_is_quoted_and_is_its_own_finding(bench):
    run = bench.judge(TWO_TRITON_MISTAKES, cases=20)
    last_lines = sorted(finding["diagnosis"].splitlines()[-1] for finding in run.report["findings"])
    assert len(last_lines) == 2, run.text
    for complaint in ("five channels", "must be a power of 2"):
        assert sum(complaint in line for line in last_lines) == 1, run.text


@pytest.mark.parametrize(
    ("name", "code", "phrase"),
    [
        (":bare", 3, "bare has no decorator; put @attncheck.attention"),
        (":frist", 2, "did you mean 'first'?"),
        ("", 2, "which has first, second"),
        (".missing.py:first", 3, "kernel.py.missing.py"),
    ],
)
def test_a_name_that_is_no_kernel(bench, name, code, phrase):
    path = bench.write("def bare(q, k, v): ...\nfirst = declare()(bare)\nsecond = declare()(bare)")
    run = bench.fuzz(f"{path}{name}")
    assert (run.code, phrase in run.text, "Traceback" in run.text) == (code, True, False), run.text


@pytest.mark.parametrize(
    ("arguments", "function", "message"),
    [
        ({"atol": 1e-2}, None, "there is no atol"),
        ({"framework": "tensorflow"}, None, "torch, jax, numpy"),
        ({"dtypes": ["fp64"]}, None, "unknown type in dtypes 'fp64'"),
        ({"dtypes": []}, None, "dtypes is empty"),
        ({"head_dims": range(64)}, None, "sizes start at 1"),
        ({"head_dims": [64.0]}, None, "whole numbers"),
        ({"layout": "bsdh"}, None, "unknown layout"),
        ({"strided": {"w": True}}, None, "unknown tensor in strided"),
        ({"where": ["headdim=8"]}, None, 'did you mean "head_dim"?'),
        ({"where": "q_len<0"}, None, "q_len<0"),
        ({"where": [lambda case: True]}, None, "where takes conditions"),
        ({"align": 24}, None, "power of two"),
        ({"lse_base": 10}, None, '"e" or 2'),
        ({"precision": {"partial"}}, None, "did you mean 'partials'?"),
        ({"compiles_on": ["headdim"]}, None, "did you mean 'head_dim'?"),
        ({"configs": [1, 2]}, None, "go together"),
        ({"meshes": [2]}, None, "needs the parameter 'mesh'"),
        ({"sharding": "zigzag"}, None, "take the parameter 'group'"),
        ({"framework": "numpy", "backward": True}, None, "no autograd"),
        ({"framework": "numpy", "device": "cuda"}, None, "CPU only"),
        ({"framework": "jax", "strided": True}, None, "no strides"),
        ({"backward": lambda do, q, k, v, out, lse, scale: 0}, None, "which the forward function does not"),
        ({}, lambda q, k: 0, "must start with the positional parameters q, k, v"),
        ({}, lambda q, k, v, is_causal=False: 0, "did you mean 'causal'?"),
        ({}, lambda q, k, v, dropout: 0, "or give it a default"),
        ({}, lambda q, k, v, prefix: 0, "needs the parameter 'causal'"),
        ({}, lambda q, k, v, rank: 0, "declare `sharding`"),
    ],
)
def test_a_bad_declaration(arguments, function, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        attncheck.attention(**arguments)(function or (lambda q, k, v: 0))


@pytest.mark.parametrize(
    ("parameters", "result", "message"),
    [
        ("", "attend(q, k, v)[0]", "has the shape [2, 5, 8]: return [1, 2, 5, 8]"),
        ("", "attend(q, k, v).astype(float)", "has the dtype float64: convert it to bf16"),
        ("", "None", "returned None for out"),
        ("", "attend(q, k, v, return_lse=True)", "return out alone"),
        ("return_lse", "attend(q, k, v)", "return (out, lse)"),
        ("return_lse", "attend(q, k, v), q[..., 0]", "lse has the dtype bfloat16: convert it to fp32"),
    ],
)
def test_a_result_of_the_wrong_form(bench, parameters, result, message):
    path = bench.write(f"@declare()\ndef f(q, k, v, {parameters}): return {result}")
    run = bench.replay(path, "--no-shrink", heads=2, q_len=5, head_dim=8, return_lse=bool(parameters))
    assert run.finding["kind"] == "error"
    assert message in run.text
    assert "Traceback" not in run.text


@pytest.mark.parametrize(
    ("misdeed", "kind", "phrase"),
    [
        ("{}['tile']", "error", "KeyError: 'tile'"),
        ("raise KeyboardInterrupt", "error", "KeyboardInterrupt"),
        ("exit(0)", "crash", "called exit(0)"),
        ("os._exit(0)", "crash", "exit status 0"),
        ("k[...] = 7", "memory", "k"),
    ],
)
def test_a_misdeed_is_one_finding_and_the_run_goes_on(bench, misdeed, kind, phrase):
    run = bench.judge(
        f"""
        @declare()
        def f(q, k, v):
            result = attend(q, k, v)
            if q.shape[3] == 2:
                {misdeed}
            return result
        """,
        *(["--no-shrink"] if kind in ("crash", "memory") else []),
        cases=12,
        head_dim="1..3",
    )
    assert (run.finding["kind"], run.finding["case"]["head_dim"]) == (kind, 2)
    assert re.search(rf"\b{re.escape(phrase)}", run.finding["diagnosis"]), run.text
    assert run.report["passed"] > 0
    if kind == "error":
        assert_only_their_traceback(run.text)


def test_an_error_is_shown_once_and_without_pytorchs_stock_advice(bench):
    source = """
        MESSAGE = "invalid argument\\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\\nin tile 3"
        @declare()
        def f(q, k, v):
            raise RuntimeError(MESSAGE)
    """
    shown = bench.replay(bench.write(source)).text.partition("Traceback")[2].partition("For --known")[0]
    assert [shown.count(words) for words in ("invalid argument", "For debugging", "in tile 3")] == [1, 0, 1]


def test_printing_and_reading_change_nothing(bench):
    source = """
        print('{"kind": "ready"}')
        @declare()
        def f(q, k, v):
            os.write(1, b"\\xff\\n" * 50000)
            print("chatter", sys.stdin.read(), file=sys.stderr)
            return attend(q, k, v)
    """
    run = bench.judge(source, cases=10)
    assert run.passed()["cases"] == 10
    assert "chatter" not in run.text


def test_a_kernel_in_a_package_imports_its_neighbours(bench):
    bench.write("", "ours/__init__.py", "")
    bench.write("from plain_numpy import attend as fast", "ours/ops.py", "")
    path = bench.write(
        "from .ops import fast\n@declare()\ndef f(q, k, v): return fast(q, k, v)", "ours/check.py"
    )
    assert bench.fuzz(path, cases=5).passed()["cases"] == 5


def test_a_supports_that_hangs_is_a_finding(bench):
    kernel = bench.write("@declare(supports=lambda case: time.sleep(1000))\ndef f(q, k, v): ...")
    finding = bench.replay(kernel, "--no-shrink", "--timeout=0.1s").finding
    assert (finding["kind"], "`supports` did not return" in finding["diagnosis"]) == ("hang", True)


@pytest.mark.parametrize(
    ("request_", "is_finding"),
    [
        ("np.empty(1 << 60, 'u1')", True),
        ("bytearray(1 << 60)", True),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 900.00 GiB. GPU 0 has')", True),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has')", False),
    ],
)
def test_an_absurd_allocation_is_a_finding_and_a_shortage_is_not(bench, request_, is_finding):
    run = bench.replay(bench.write(f"@declare()\ndef f(q, k, v): {request_}"), "--no-shrink")
    assert (run.code, "not enough memory" in run.text) == (1 if is_finding else 3, not is_finding), run.text


@pytest.mark.parametrize(
    ("result", "code"), [("None", 0), ("out", 0), ("out.copy()", 0), ("np.zeros_like(out)", 1)]
)
def test_what_is_returned_beside_out_must_be_the_result(bench, result, code):
    source = f"@declare()\ndef f(q, k, v, *, out):\n    out[...] = attend(q, k, v)\n    return {result}"
    assert bench.replay(bench.write(source), "--no-shrink").code == code


IN_A_RING = """
    ring, calls = [np.empty(1 << 16, "f") for _ in range(5)], iter(range(10**9))
    def kept(name, x):
        if name != "{}":
            return x
        result = ring[next(calls) % 5].view(x.dtype)[: x.size].reshape(x.shape)
        result[...] = x
        return result
    def backward(do, q, k, v, out, lse):
        dq, dk, dv = gradients(do, q, k, v, out, lse, features=dict())
        return dq, kept("dk", dk), dv
    @declare(backward=backward)
    def f(q, k, v, *, return_lse):
        out, lse = attend(q, k, v, return_lse=True)
        out = v if q.shape[2] == 1 else kept("out", out)
        return (out, kept("lse", lse)) if return_lse else out
"""


@pytest.mark.parametrize("name", ["out", "lse", "dk"])
def test_a_result_that_a_later_call_overwrites_is_a_finding(bench, name):
    assert f"overwrote the {name}" in bench.catch(IN_A_RING.format(name))["diagnosis"]


def test_a_view_of_an_input_may_be_returned(bench):
    report = bench.judge(IN_A_RING.format("none"), q_len="1,2").passed()
    assert report["cases"] + report["inconclusive"] == 60


def test_a_crash_between_calls_is_a_finding_though_it_never_comes_again(bench):
    source = """
        import attncheck._session, pathlib
        @declare()
        def f(q, k, v):
            if not pathlib.Path("damaged").exists():
                pathlib.Path("damaged").touch()
                attncheck._session.Session.announce = lambda *_: os.abort()  # as a damaged heap would
            return attend(q, k, v)
    """
    assert "after a call of the kernel" in bench.catch(source)["diagnosis"]


def test_an_edit_that_keeps_the_files_size_and_time_is_judged(bench):
    bench.environment.pop("PYTHONDONTWRITEBYTECODE", None)
    for sign, code in (("+", 0), ("-", 1)):
        kernel = bench.write(f"@declare()\ndef f(q, k, v): return {sign}v")
        os.utime(kernel, (0, 0))
        assert bench.replay(kernel, "--no-shrink", q_len=1).code == code


def test_a_declared_size_that_no_case_can_have_is_refused(bench):
    run = bench.judge("@declare(head_dims=[8, 2048])\ndef f(q, k, v): return attend(q, k, v)")
    assert (run.code, "head_dims holds 2048" in run.text) == (3, True), run.text


@pytest.mark.parametrize(
    ("change", "wrong"), [("out[0, 0, 201] *= -1", "out"), ("lse[0, 0, 201] += 5", "lse")]
)
def test_a_wrong_row_outside_the_sample_is_a_finding(bench, change, wrong):
    source = f"""
        @declare()
        def f(q, k, v, *, return_lse):
            out, lse = attend(q, k, v, return_lse=True)
            if q.shape[2] > 201:
                {change}
            return (out, lse) if return_lse else out
    """
    case = {"q_len": 300, "head_dim": 8, "judged_rows": 4, "values": "offset", "return_lse": True}
    run = bench.replay(bench.write(source), "--no-shrink", **case)
    assert (run.finding["kind"], f"{wrong}[0,0,201" in run.text) == ("wrong-values", True), run.text


PLAN_WITHOUT_ONE_STRIDE = """
plans = {}
def backward(do, q, k, v, out, lse):
    given = {"do": do, "q": q, "k": k, "v": v}
    key = str([(x.shape, x.dtype, name == LEFT_OUT or x.strides) for name, x in given.items()])
    strides = plans.setdefault(key, given[LEFT_OUT].strides)
    bits = np.lib.stride_tricks.as_strided(given[LEFT_OUT].view("u2"), strides=strides)
    given[LEFT_OUT] = bits.view(q.dtype)
    return gradients(**given, out=out, lse=lse, features={})

@declare(backward=backward, strided="outer", cross=True, compiles_on=["shape", "strides"],
         head_dims=range(8, 65, 8), q_lengths=range(2, 50), kv_lengths=range(2, 50))
def f(q, k, v):
    open(f"process-{os.getpid()}", "w").close()
    return attend(q, k, v)
"""


@pytest.mark.parametrize("name", ["do", pytest.param("v", marks=pytest.mark.soak)])
def test_a_plan_whose_key_lacks_the_strides_of_one_tensor(bench, name):
    kernel = bench.write(f"LEFT_OUT = {name!r}{PLAN_WITHOUT_ONE_STRIDE}")
    finding = bench.command("gate", kernel, "--fail-fast").finding
    assert f"It fails only after an earlier call with {name}_view=dense" in finding["diagnosis"]
    # On a GPU each takes seconds, and shrinking has 45.
    assert 1 < len(list(bench.folder.glob("process-*"))) < 50
