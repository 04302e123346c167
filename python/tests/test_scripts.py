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

    script = bench.folder / "report" / finding["script"]
    script.write_text(script.read_text().replace("BUG = -1", "BUG = 1"))
    run = bench.run_script_of(finding)
    assert (run.code, run.text) == (0, "The kernel did not fail.\n")


def test_a_crash_has_its_script(bench):
    kernel = bench.write('@attncheck.attention("numpy")\ndef f(q, k, v): os.abort()', prelude=PRELUDE)
    assert bench.run_script_of(bench.replay(kernel, head_dim=1).finding).code == -signal.SIGABRT


def test_odd_characters_in_paths_and_names_stay_text(bench):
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
    run = bench.replay(f"{bench.write(source, f'{odd}/my kernel.py', '')}:größe", head_dim=1)
    script = bench.run_script_of(run.finding)
    assert (script.code, script.text[:4]) == (1, "out["), script.text

    command = next(line for line in run.text.splitlines() if "attncheck replay" in line)
    again = bench.execute("sh", "-c", command, PATH=f"{bench.executable.parent}:/usr/bin:/bin")
    assert (again.code, (bench.folder / "made").exists()) == (1, False), again.text


def test_a_kernel_without_source_is_pickled_into_its_script(bench):
    source = """
        def make(sign):
            return attncheck.attention("numpy")(lambda q, k, v: sign * attend(q, k, v))
        f = make(-1)
    """
    script = bench.run_script_of(bench.replay(bench.write(source, prelude=PRELUDE), head_dim=1).finding)
    assert (script.code, script.text[:4]) == (1, "out["), script.text
