"""Ragged, packed, paged and quantised calls, on kernels in NumPy."""

import json
import re
from pathlib import Path

import pytest

import attncheck

KERNELS = Path(__file__).with_name("serving_numpy.py")
SIZES = {"kv_len": "1..70", "batch": "1..5"}


@pytest.mark.parametrize("name", ["paged", "varlen", "extend", "sparse_mla", "appending"])
def test_a_right_kernel_passes(bench, name):
    bench.fuzz(f"{KERNELS}:{name}", cases=80, **SIZES).passed()


def test_the_manuals_kernel_passes_a_gate_and_fails_as_it_says(bench):
    page = (bench.root / "docs" / "serving.md").read_text()
    source, said, case = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)
    bench.command("gate", bench.write(source, prelude=""), "--cases", 150, "--where", "heads=1..4").passed()
    wrong = bench.write(source.replace("[:length]", ""), prelude="")
    run = bench.fuzz(wrong, "--fail-fast", q_len=None)
    assert all(line in run.text for line in said.splitlines()), run.text
    saved = json.loads((run.folder / run.finding["file"]).read_text())
    assert saved["page_table"] == [[0]]
    assert "page_table[0] = [0]" in (run.folder / "index.html").read_text()
    assert "wrong" in bench.run_script_of(run.finding).text
    bench.replay(f"{KERNELS}:paged", **json.loads(case)).passed()


@pytest.mark.parametrize(
    ("name", "fields", "said"),
    [
        ("narrow_ids", {"kv_storage": "paged", "page_table": [[70000]]}, "an id of 2^16 or more"),
        (
            "consecutive",
            {"kv_len": 20, "kv_storage": "paged", "page_table": [[3, 1]]},
            "follow its first one",
        ),
        ("appends_late", {"kv_len": 4, "new_keys": True}, "should hold key 0 of sequence 0"),
    ],
)
def test_a_wrong_kernel_is_told_why(bench, name, fields, said):
    run = bench.replay(f"{KERNELS}:{name}", head_dim=8, **fields)
    assert run.code == 1
    assert said in run.text


def test_a_vast_pool_goes_only_to_a_kernel_that_leaves_its_free_pages_alone(bench):
    case = {"head_dim": 16, "kv_len": 40, "kv_storage": "paged", "page_table": "far"}
    assert bench.replay(f"{KERNELS}:paged", **case).passed()["passed"] == 1
    run = bench.replay(f"{KERNELS}:converts_its_pool", **case)
    assert run.code == 3
    assert "copies its whole pool" in run.text


def test_a_decode_kernel_is_told_its_alignment(bench):
    source = """
        from serving_numpy import attend as one_sequence

        @declare(head_dims=[8], layout="bshd", cross=True, causal_align="{}")
        def f(q, k, v, *, causal, kv_lens):
            lengths = [k.shape[1]] * len(q) if kv_lens is None else kv_lens
            rows = [one_sequence(q[b], k[b, :n], v[b, :n], causal)[0] for b, n in enumerate(lengths)]
            return np.stack(rows).astype(q.dtype)
    """
    run = bench.judge(source.format("bottom-right"), "--fail-fast", cases=200, **SIZES)
    assert 'causal_align="per-sequence"' in run.text
    bench.judge(source.format("per-sequence"), **SIZES).passed()


@pytest.mark.parametrize(
    ("declared", "change", "fields", "said"),
    [
        ("invariant=True", "q = q.astype('f') * (1 + len(q) / 2**20)", {"invariance": "alone"}, "alone"),
        (
            "invariant=True",
            "q = q.astype('f') * (1 + q.shape[2] / 2**20)",
            {"invariance": "chunks"},
            "in a chunk of",
        ),
        ("graph=True", "kv_lens = plans.setdefault(k.ctypes.data, kv_lens.copy())", {"graph": True}, "graph"),
    ],
)
def test_a_broken_promise_is_found(bench, declared, change, fields, said):
    source = f"""
        plans = {{}}

        @declare(dtypes=["fp32"], cross=True, {declared})
        def f(q, k, v, *, kv_lens):
            {change}
            return attend(q, k, v, kv_lens=kv_lens)
    """
    sizes = {"dtype": "fp32", "batch": 2, "q_len": 4, "kv_len": 30, "head_dim": 8, "kv_lens": [30, 9]}
    run = bench.replay(bench.write(source), "--no-shrink", **sizes, **fields)
    assert run.code == 1
    assert said in run.text


@pytest.mark.parametrize(
    ("function", "arguments", "complaint"),
    [
        (lambda q, k, v, *, page_table: q, {}, "needs the parameter 'kv_lens'"),
        (lambda q, k, v, *, kv_indptr, kv_indices: q, {}, "page_sizes=[1]"),
        (lambda q, k, v, *, block_table=None: q, {}, "did you mean 'page_table'"),
        (lambda q, k, v, *, page_table, kv_lens, cu_seqlens_k: q, {}, "either packed or paged"),
        (lambda q, k, v: q, {"page_sizes": [16]}, "needs one of the parameters"),
        (lambda q, k, v: q, {"appends": True}, "'k_new'"),
        (lambda q, k, v: q, {"kv_dtypes": ["e4m4"]}, "did you mean 'e4m3'"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_refused(function, arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=re.escape(complaint)):
        attncheck.attention("numpy", **arguments)(function)
