"""Calls in safetensors files: saving, replaying, shrinking, exporting, and files that are damaged."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
from plain_numpy import attend
from safetensors import safe_open
from safetensors.numpy import save_file

import attncheck


def normal(*shape, seed=0, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


Q, K, V = normal(2, 4, 40, 16), normal(2, 2, 40, 16, seed=1), normal(2, 2, 40, 16, seed=2)


def save(path, q=Q, k=K, v=V, **features):
    """Whatever the kernel returned, a replay calls its own."""
    with pytest.raises(AssertionError, match="attncheck replay") as caught:
        attncheck.assert_attention(np.full_like(q, 7), q, k, v, **features, save=path)
    return caught.value.result.file


def test_a_call_that_passes_is_not_saved_and_no_other_file_is_replaced(tmp_path):
    path = tmp_path / "call.safetensors"
    attncheck.assert_attention(attend(Q, K, V), Q, K, V, save=path)
    assert not path.exists()
    save_file({"weights": Q}, path)
    before = path.read_bytes()
    with pytest.raises(AssertionError, match="could not be saved"):
        attncheck.assert_attention(Q, Q, K, V, save=path)
    assert path.read_bytes() == before
    assert save(tmp_path / "calls") != save(tmp_path / "calls")


def test_every_feature_comes_back(bench):
    random = np.random.default_rng(3)
    features = {
        "scale": 0.3,
        "softcap": 5.0,
        "causal": True,
        "prefix": 3,
        "window": (20, None),
        "segments": np.sort(random.integers(0, 2, (2, 40))),
        "kv_lens": np.array([40, 33]),
        "mask": random.random((2, 1, 1, 40)) < 0.9,
        "bias": normal(4, 40, 40),
        "alibi_slopes": normal(4, dtype=np.float32) / 8,
        "sinks": normal(4, seed=1, dtype=np.float32),
    }
    path = save(
        bench.folder / "call.safetensors", *(x.swapaxes(1, 2) for x in (Q, K, V)), **features, layout="bshd"
    )
    assert bench.command("replay", "cpu", path).passed()["passed"] == 1
    assert bench.execute(bench.executable, "export", path, "-o", "exact.safetensors").code == 0
    with safe_open(bench.folder / "exact.safetensors", "numpy") as exported:
        exact = attend(*(x.astype(float) for x in (Q, K, V)), **features)
        np.testing.assert_allclose(exported.get_tensor("out"), exact, atol=1e-6)
    assert bench.command("replay", "cpu", "exact.safetensors").passed()["passed"] == 1


def test_a_python_kernel_is_shrunk_and_explained_and_gets_a_generated_case(bench):
    kernel = bench.write("""
        @declare(gqa=True)
        def f(q, k, v, *, causal):
            return attend(q, k, v, causal=causal, offset=1)
    """)
    save(bench.folder / "calls", causal=True)
    finding = bench.command("replay", kernel, "calls").finding
    sizes = [finding["case"][name] for name in ("batch", "heads", "q_len", "kv_len", "head_dim")]
    assert sizes == [1, 1, 2, 2, 1]
    assert "query i also sees key i+1" in finding["cause"]
    assert "call" not in finding["generated_case"]
    assert not list((bench.folder / "report").rglob("*.safetensors"))

    (bench.folder / "report" / finding["file"]).rename(bench.folder / "shrunk.json")
    assert bench.execute(bench.executable, "export", "shrunk.json", "-o", "small.safetensors").code == 0
    for case in ("shrunk.json", "small.safetensors"):
        assert bench.command("replay", kernel, case, "--no-shrink").code == 1
        assert bench.command("replay", "cpu", case).code == 0
    assert bench.replay(kernel, "--no-shrink", **finding["generated_case"]).code == 1


def test_a_failure_that_needs_the_values_keeps_them(bench):
    kernel = bench.write("""
        @declare(gqa=True, head_dims=16)
        def f(q, k, v):
            return attend(q, k, np.where(v == 777.0 // 8 * 8, 0, v).astype(v.dtype))
    """)
    v = V.copy()
    v[1, 1, 29, 5] = 776
    finding = bench.command("replay", kernel, save(bench.folder / "call.safetensors", v=v)).finding
    taken = finding["case"]["call"]
    assert (taken["batch"], taken["kv_heads"], taken["keys"], taken["nonzero_v_channels"]) == (
        [1],
        [1],
        [29],
        [5],
    )
    assert taken["values"] == {"k": "zeros", "q": "zeros", "v": "whole-numbers"}
    assert "generated_case" not in finding
    assert "it seems to need these values" in finding["diagnosis"]


def test_a_plug_in_gets_the_strides_and_regressions_take_the_call(bench):
    kernel = bench.write("""
        @declare(gqa=True, strided=True)
        def f(q, k, v):
            return attend(np.lib.stride_tricks.as_strided(q, strides=q.copy().strides), k, v)
    """)
    save(bench.folder / "dense.safetensors")
    save(bench.folder / "view.safetensors", q=Q.swapaxes(1, 2).copy().swapaxes(1, 2))
    assert bench.command("replay", kernel, "dense.safetensors").code == 0
    finding = bench.command("replay", kernel, "view.safetensors", "--no-shrink").finding
    assert finding["case"]["q_view"] == "transposed"

    save(bench.folder / "calls", *(normal(1, 2, 70, 8, seed=n) for n in range(3)), window=(9, 0))
    only_it = ("--cases", 0, "--where", "kv_len=70", "--no-shrink")
    run = bench.command("gate", "fault:window-too-wide", "--regressions", "calls", *only_it)
    assert "call" in run.finding["case"]
    finding = bench.command("replay", "fault:window-too-wide", "calls").finding
    assert "the window is one too wide on the left" in finding["cause"]
    assert finding["case"]["kv_len"] <= 11


def test_a_kernel_gets_the_call_as_its_callers_would_make_it(bench):
    kernel = bench.write("""
        @declare()
        def f(q, k, v):
            assert q.shape == k.shape and q.flags.c_contiguous
            return attend(q, k, v)
    """)
    run = bench.command(
        "replay", kernel, save(bench.folder / "calls", q=Q.swapaxes(1, 2).copy().swapaxes(1, 2))
    )
    assert run.code == 0
    assert "dense copies of q" in run.text
    assert "K and V were repeated" in run.text
    run = bench.command("replay", kernel, save(bench.folder / "calls", causal=True))
    assert run.code == 3
    assert "does not declare this causal" in run.text


def test_the_first_format_and_files_made_by_hand_are_read(bench):
    first = {"attncheck": "call", "version": "1", "layout": "bhsd", "causal": "true", "window_left": "3"}
    by_hand = {
        "format": "pt",
        "causal": "True",
        "window_left": "3",
        "softcap": "None",
        "q_strides": "(2560, 640, 16, 1)",
    }
    for metadata in (first, by_hand):
        save_file(
            {"q": Q, "k": K, "v": V, "kv_lens": np.array([9, 40])},
            bench.folder / "call.safetensors",
            metadata,
        )
        case = bench.command("replay", "fault:window-too-wide", "call.safetensors", "--no-shrink").finding[
            "case"
        ]
        assert (case["causal"], case["window_left"], case["kv_lens"], case["kv_heads"]) == (
            True,
            3,
            [9, 40],
            2,
        )


def with_header(change):
    def damage(data):
        (length,) = struct.unpack("<Q", data[:8])
        header = json.loads(data[8 : 8 + length])
        change(header)
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[8 + length :]

    return damage


def with_metadata(**entries):
    return with_header(lambda header: header["__metadata__"].update(entries))


DAMAGES = {
    "it has only 0 bytes": lambda data: b"",
    "it is cut short: its header": lambda data: data[:40],
    "ends 10 bytes past the end of the file": lambda data: data[:-10],
    "it is not a safetensors file": lambda data: b"PK\x03\x04" + data,
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "not valid JSON": lambda data: data[:20] + b'"' + data[21:],
    "lacks the tensor k": with_header(lambda header: header.pop("k")),
    'unknown tensor "masks"; did you mean "mask"': with_header(
        lambda header: header.update(masks=header["q"])
    ),
    "has 10240 bytes, but its type": with_header(lambda header: header["q"].update(shape=[2**40] * 4)),
    "the two data_offsets": with_header(lambda header: header["q"].update(shape=[-1])),
    "v has the shape [2, 2, 80, 8], but must have [2, 2, 40, 8]": with_header(
        lambda header: (header["v"].update(shape=[2, 2, 80, 8]), header["out"].update(header["q"]))
    ),
    "k is fp16, but q is bf16": with_header(lambda header: header["k"].update(dtype="F16")),
    "must have 4 axes": with_header(lambda header: header["q"].update(shape=[8, 40, 16])),
    "reads saved calls of version 1": with_metadata(version="2"),
    'unknown option "casual"; did you mean "causal"': with_metadata(casual="true"),
    "window_left must be a whole number": with_metadata(window_left="-1"),
    "q_strides must list 4 whole numbers": with_metadata(q_strides="[1]"),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_file_gets_a_message(bench, message):
    path = save(bench.folder / "calls")
    path.write_bytes(DAMAGES[message](path.read_bytes()))
    for run in (
        bench.command("replay", "cpu", "calls"),
        bench.execute(bench.executable, "export", path, "-o", "x"),
    ):
        assert run.code == 2
        assert message in run.text
        assert path.name in run.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"file": "gone.safetensors"}, "gone.safetensors: cannot be read"),
        ({"queries": [40]}, "does not hold the entries"),
        ({"queries": [[0, 2**31 - 1]]}, "queries lists more than the case's 1"),
        ({"values": {"q": "zero"}}, 'did you mean "zeros"'),
    ],
)
def test_a_case_that_does_not_fit_its_call_gets_a_message(bench, call, message):
    whole = {"file": str(save(bench.folder / "calls")), "queries": [0]}
    run = bench.replay(
        "cpu", batch=2, heads=4, kv_heads=2, q_len=1, kv_len=40, head_dim=16, call=whole | call
    )
    assert run.code == 2
    assert message in run.text
