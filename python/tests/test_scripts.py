"""Each finding comes with a script that shows it without attncheck."""

import signal

import pytest

PRELUDE = """\
import os
import attncheck, numpy as np
from attncheck import Unsupported
from plain_numpy import attend, gradients, rotate
"""
KERNELS = {
    "side tensors and views": (
        """
        @attncheck.attention("numpy", strided=True)
        def f(q, k, v, *, window, mask, bias, segments, return_lse):
            if q.shape[0] > 9:
                raise Unsupported("too many")
            features = dict(window=window, mask=mask, bias=bias, segments=segments, return_lse=return_lse)
            return attend(q, k if mask is None or k.flags.c_contiguous else BUG * k, v, **features)
        """,
        {"q_len": 5, "mask": "all", "k_view": "spaced"},
        "out[",
    ),
    "own backward": (
        """
        def backward(do, q, k, v, out, lse, *, features):
            dq, dk, dv = gradients(do, q, k, v, out, lse, features=features)
            return dq, dk, BUG * dv
        def plain(q, k, v, *, causal):
            return attend(q, k, v, causal=causal)
        f = attncheck.attention("numpy", backward=backward)(plain)
        """,
        {"backward": True},
        "dv[",
    ),
    "rope": (
        """
        @attncheck.rope("numpy")
        def f(x, cos, sin, *, out):
            out[...] = rotate(x, cos, BUG * sin)
        """,
        {"op": "rope", "heads": 2},
        "out[",
    ),
    "changed input": (
        """
        @attncheck.attention("numpy")
        def f(q, k, v):
            out = attend(q, k, v)
            v *= BUG
            return out
        """,
        {},
        "the kernel wrote to v",
    ),
    "returned beside out": (
        """
        @attncheck.attention("numpy")
        def f(q, k, v, *, out):
            out[...] = attend(q, k, v)
            return BUG * out
        """,
        {},
        "the kernel returned another tensor",
    ),
    "overwritten result": (
        """
        kept = {}
        @attncheck.attention("numpy")
        def f(q, k, v):
            out = kept.setdefault(q.shape, q.copy()) if BUG < 0 else q.copy()
            out[...] = attend(q, k, v)
            return out
        """,
        {"primed": True},
        "the kernel overwrote",
    ),
    "stale cache": (
        """
        cache = {}
        @attncheck.attention("numpy")
        def f(q, k, v):
            return attend(q, k, cache.setdefault(v.shape, v.copy()) if BUG < 0 else v)
        """,
        {"primed": True},
        "out[",
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_script_fails_until_its_kernel_is_mended(bench, name):
    source, case, complaint = KERNELS[name]
    kernel = bench.write(source, prelude=f"{PRELUDE}BUG = -1\n")
    finding = bench.replay(f"{kernel}:f", head_dim=4, **case).finding
    run = bench.run_script_of(finding)
    assert (run.code, run.text.startswith(complaint)) == (1, True), run.text

    kernel.write_text(kernel.read_text().replace("BUG = -1", "BUG = +1 "))
    run = bench.run_script_of(finding)
    assert (run.code, run.text) == (0, "The kernel did not fail.\n")


def test_a_crash_has_its_script(bench):
    kernel = bench.write('@attncheck.attention("numpy")\ndef f(q, k, v): os.abort()', prelude=PRELUDE)
    assert bench.run_script_of(bench.replay(kernel, head_dim=1).finding).code == -signal.SIGABRT


def test_a_hang_has_its_script(bench):
    kernel = bench.write("@declare()\ndef f(q, k, v): time.sleep(1000)")
    case = {"batch": 1, "heads": 1, "q_len": 1, "head_dim": 1}
    where = [f"--where={field}=1" for field in case]
    assert "script" in bench.replay(kernel, "--timeout=0.1s", *where, **case).finding


SECRET = """
    import registers
    def make(sign):
        return lambda q, k, v, *, config: sign * config(registers.sys.attend(q, k, v), "TRADE SECRET")
    def f(q, k, v, *, config):
        return -config(sys.attend(q, k, v), "TRADE SECRET")
    f = attncheck.attention("numpy", configs={"same": lambda x, word: x if word == "TRADE SECRET" else 0})({})
"""


@pytest.mark.parametrize("function", ["f", "make(-1)"])
@pytest.mark.parametrize("copied", [False, True])
def test_a_report_holds_the_kernels_source_or_pickle_only_when_asked(bench, function, copied):
    # Without its import, which nothing names, the copy of `f` would fail in another way.
    bench.write("import sys, plain_numpy; sys.attend = plain_numpy.attend", "registers.py", "")
    kernel = bench.write(SECRET.replace("({})", f"({function})"), prelude="import sys, attncheck\n")
    finding = bench.replay(kernel, *["--copy-source"] * copied, head_dim=1).finding
    files = [path for path in (bench.folder / "report").rglob("*") if path.is_file()]
    assert any(b"TRADE SECRET" in path.read_bytes() for path in files) == copied
    if copied:
        kernel.unlink()
    assert bench.run_script_of(finding).text.startswith("out[")


@pytest.mark.parametrize(
    "result",
    [
        "attend(q, k, v)[0]",  # a script does not check the shape
        "-attend(q, k, v) if IN_WORKER else attend(q, k, v)",
        "-attend(q, k, v) if IN_WORKER else 1 / 0",
    ],
)
def test_a_script_that_does_not_show_the_finding_is_not_offered(bench, result):
    source = f'IN_WORKER = "attncheck._worker" in sys.modules\n@declare()\ndef f(q, k, v): return {result}'
    assert "script" not in bench.replay(bench.write(source), head_dim=1).finding
    assert [path.suffix for path in (bench.folder / "report" / "findings").iterdir()] == [".json"]


@pytest.mark.parametrize("options", [(), ("--copy-source",)])
def test_odd_characters_in_paths_and_names_stay_text(bench, options):
    odd = 'it\'s "odd" $(touch made) {0} \\ é'
    bench.write("from plain_numpy import attend", f"{odd}/neighbour.py", "")
    source = f"""
        import attncheck
        from neighbour import attend
        @attncheck.attention("numpy", configs=[{odd!r}])
        def größe(q, k, v, *, config):
            assert config == {odd!r}
            return -attend(q, k, v)
    """
    run = bench.replay(f"{bench.write(source, f'{odd}/my kernel.py', '')}:größe", *options, head_dim=1)
    script = bench.run_script_of(run.finding)
    assert (script.code, script.text[:4]) == (1, "out["), script.text

    command = next(line for line in run.text.splitlines() if "attncheck replay" in line)
    again = bench.execute("sh", "-c", command, PATH=f"{bench.executable.parent}:/usr/bin:/bin")
    assert (again.code, (bench.folder / "made").exists()) == (1, False), again.text
