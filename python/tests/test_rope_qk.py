"""RoPE on (q, k) and on (q): the decorator, assert_rope and the bound on a kernel's own angles."""

import importlib.util
import re

import ml_dtypes
import numpy as np
import pytest

import attncheck

BF16 = ml_dtypes.bfloat16
TURN = """
    def turn(x, cos, sin):
        pairs = cos.shape[-1]
        a, b, rest = np.split(x.astype(np.float32), [pairs, 2 * pairs], axis=-1)
        cos, sin = cos.astype(np.float32), sin.astype(np.float32)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)
"""
IN_PLACE = (
    TURN
    + """
    def back(dq, dk, *, cos, sin, positions):
        return [turn(x, cos[positions][:, :, None], -sin[positions][:, :, None]) for x in (dq, dk)]

    @attncheck.rope("numpy", layout="bshd", strided=True, backward=back, in_place={})
    def kernel(q, k, *, positions, cos, sin, rotary_dim):
        assert cos.shape[1:] == (rotary_dim // 2,) and positions.dtype == np.int64
        results = [turn(x, cos[positions][:, :, None], sin[positions][:, :, None]) for x in (q, k)]
        {}
"""
)
WRITES = "q[...], k[...] = results"
OWN_ANGLES = (
    TURN
    + """
    @attncheck.rope("numpy", dtypes=["bf16", "fp32"])
    def kernel(q, *, positions, theta):
        frequencies = np.float32(theta) ** (-np.arange(0, q.shape[3], 2, np.float32) / q.shape[3])
        angles = (positions[:, None, :, None].astype(np.float32) * frequencies).astype({}).astype(np.float32)
        return turn(q, np.cos(angles), np.sin(angles))
"""
)


def test_q_and_k_in_place_on_slices_of_one_tensor(bench):
    covered = bench.judge(IN_PLACE.format(True, WRITES), cases=120).passed()["coverage"]["features"]["judged"]
    assert covered.keys() >= {
        f"rope-qk-{name}" for name in ("backward", "gqa", "partial", "in_place", "strided")
    }
    bench.judge(IN_PLACE.format(True, WRITES), cases=20, fused_qkv="true").passed()


def test_in_place_is_held_to_what_it_declares(bench):
    assert "changed its input" in bench.catch(IN_PLACE.format(False, WRITES + "; return q, k"))["diagnosis"]
    assert 'in_place="maybe"' in bench.catch(IN_PLACE.format(True, "return results"))["diagnosis"]
    bench.judge(IN_PLACE.format('"maybe"', "q[...] = 0; return results"), cases=20).passed()


def test_angles_in_fp16_are_named(bench):
    finding = bench.explain(OWN_ANGLES.format("np.float16"), max_position="1..60000")
    assert "The angle is rounded to FP16." in finding["cause"]
    assert "elements are wrong" in bench.run_script_of(finding).text


@pytest.mark.parametrize(
    ("page", "right", "wrong"),
    [
        ("rope.md", 'positions.astype("f")', 'positions.astype("float16")'),
        ("merging.md", "np.where(np.isinf(lse), 0, lse)", "lse"),
    ],
)
def test_the_manuals_kernel_passes_and_its_mistake_is_named(bench, page, right, wrong):
    text = (bench.root / "docs" / page).read_text()
    source, said = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)[:2]
    where = {"batch": None} if page == "merging.md" else {"max_position": "1..60000"}
    bench.judge(source, **where).passed()
    assert bench.explain(source.replace(right, wrong), **where)["cause"] == said.strip()


def test_a_kernel_that_takes_one_offset_a_row_is_probed_only_on_such_positions(bench):
    source = OWN_ANGLES.format("ml_dtypes.bfloat16").replace(
        "positions[:, None, :, None]", "(positions[:, :1] + np.arange(q.shape[2]))[:, None, :, None]"
    )
    declared = source.replace(
        "dtypes=", 'where=["positions=counting,offset", "q_len<=max_position"], dtypes='
    )
    assert "formed in BF16" in bench.explain("\n    import ml_dtypes" + declared, dtype="bf16")["cause"]
    finding = bench.explain(source.replace("ml_dtypes.bfloat16", "np.float32"))
    assert finding["cause"] == "A row's positions are taken to count up from its first."


def test_naming_interleaved_declares_both_pairings(bench):
    source = """
    @attncheck.rope("numpy")
    def kernel(q, *, cos, sin, interleaved):
        order = np.arange(q.shape[3]).reshape(-1, 2).T.flatten() if {} else slice(None)
        out = np.empty_like(q)
        out[..., order] = turn(q[..., order], cos[:, None], sin[:, None])
        return out
    """
    bench.judge(TURN + source.format("interleaved")).passed()
    assert 'declare pairing="split"' in bench.explain(TURN + source.format(False))["diagnosis"]
    assert 'declare pairing="interleaved"' in bench.explain(TURN + source.format(True))["diagnosis"]


def test_the_script_of_an_in_place_finding_fails_until_the_kernel_is_mended(bench):
    finding = bench.explain(IN_PLACE.format(True, "q[...] = results[0]"))
    assert finding["cause"] == "It is not rotated."
    assert "k_out[" in bench.run_script_of(finding).text
    script = bench.folder / "report" / finding["script"]
    for path in (script, bench.folder / "kernel.py"):
        path.write_text(path.read_text().replace("q[...] = results[0]", WRITES))
    assert "did not fail" in bench.run_script_of(finding).text


def test_pytorchs_eager_order_and_autograd_in_place(bench):
    source = """
        import torch

        @attncheck.rope(dtypes=["bf16", "fp16"], rounding="eager", backward=True, in_place=True, strided=True)
        def kernel(q, k, *, cos, sin):
            first, second = q.untyped_storage(), k.untyped_storage()
            if first.data_ptr() <= k.data_ptr() <= first.data_ptr() + first.nbytes():
                assert (first.data_ptr(), first.nbytes()) == (second.data_ptr(), second.nbytes())
            cos, sin = cos.tile(2)[:, None], sin.tile(2)[:, None]
            for x in (q, k):
                a, b = x.clone().chunk(2, dim=-1)
                x.copy_(torch.cat([a, b], dim=-1) * cos + torch.cat([-b, a], dim=-1) * sin)
    """
    assert bench.judge(source).passed()["error_over_bound"]["dk"] > 0.3


@pytest.mark.parametrize(
    ("function", "op", "inputs"),
    [
        (lambda x, cos, sin: x, "rope", None),
        (lambda t, c, s: t, "rope", None),
        (lambda q, cos, sin: q, "rope-qk", ("q",)),
        (lambda x, *, theta: x, "rope-qk", ("q",)),
        (lambda q, k, cos, sin: q, "rope-qk", ("q", "k")),
        (lambda query, key, *, positions, theta: query, "rope-qk", ("q", "k")),
    ],
)
def test_the_parameters_tell_the_form(function, op, inputs):
    declared = attncheck.rope(function).declaration
    assert (declared.op, declared.form and declared.form.inputs) == (op, inputs)


@pytest.mark.parametrize(
    ("arguments", "function", "message"),
    [
        ({}, lambda q, k: q, "'cos' and 'sin', or 'theta'"),
        ({}, lambda q, k, *, cos: q, "go together"),
        ({}, lambda q, *, theta, position=None: q, "did you mean 'positions'"),
        ({"in_place": True}, lambda x, cos, sin: x, r"not for f\(x, cos, sin\)"),
        ({"in_place": "yes"}, lambda q, *, theta: q, "in_place must be"),
        ({"in_place": True, "framework": "jax"}, lambda q, *, theta: q, "cannot be written"),
        ({"backward": lambda do, *, positions: do}, lambda q, *, theta: q, "forward function does not"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_refused(arguments, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attncheck.rope(**arguments)(function)


RANDOM = np.random.default_rng(0)
Q, K = (RANDOM.normal(size=(2, heads, 64, 128)).astype(np.float32) for heads in (4, 2))
POSITIONS = np.geomspace(1, 4e6, 128).astype(np.int64).reshape(2, 64)
EXPONENTS = np.arange(0, 128, 2, np.float32) / np.float32(128)
THETA = np.float32(500_000)
FREQUENCIES = {
    "reciprocal of a power": 1 / THETA**EXPONENTS,
    "exp": np.exp(-EXPONENTS * np.log(THETA)),
    "exp2": np.exp2(-EXPONENTS * np.log2(THETA)),
    "running product": np.cumprod([1, *[THETA ** -EXPONENTS[1]] * 63], dtype=np.float32),
}


def turned(x, angles):
    a, b = np.split(x.astype(np.float32), 2, axis=-1)
    cos, sin = np.cos(angles[:, None]), np.sin(angles[:, None])
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


@pytest.mark.filterwarnings("ignore::attncheck.InconclusiveWarning")
@pytest.mark.parametrize("way", FREQUENCIES)
def test_every_way_to_a_float32_angle_is_within_the_bound(way):
    angles = POSITIONS[..., None].astype(np.float32) * FREQUENCIES[way]
    attncheck.assert_rope((turned(Q, angles), turned(K, angles)), (Q, K), positions=POSITIONS, theta=THETA)


@pytest.mark.parametrize("kept_bits", [8, 11])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_angles_with_the_bits_of_bf16_fp16_or_tf32_are_not(kept_bits, dtype):
    q, positions = Q.astype(dtype), np.arange(448, 512)[None]
    fraction, exponent = np.frexp(positions[..., None] * FREQUENCIES["exp"])
    angles = np.ldexp(np.round(fraction * 2**kept_bits), exponent - kept_bits)
    with pytest.raises(AssertionError, match=r"q_out\["):
        attncheck.assert_rope(turned(q, angles), q, positions=positions, theta=THETA)


ANGLES = RANDOM.uniform(0, 7, size=(1, 64, 64)).astype(np.float32)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def test_assert_rope_judges_tables_layouts_gradients_and_the_tail():
    out, back = turned(Q, ANGLES), turned(Q, -ANGLES)
    attncheck.assert_rope(out, Q, COS, SIN, rounding="single", do=Q, gradients=back)
    attncheck.assert_rope(
        out.swapaxes(1, 2),
        Q.swapaxes(1, 2),
        COS[0, ::-1],
        SIN[0, ::-1],
        layout="bshd",
        positions=np.arange(64)[::-1],
    )
    with pytest.raises(AssertionError, match=r"dq\[.*\n.*Within bounds: q_out"):
        attncheck.assert_rope(out, Q, COS, SIN, do=Q, gradients=out)
    with pytest.raises(AssertionError, match='passes with pairing="split"'):
        attncheck.assert_rope(out, Q, COS, SIN, pairing="interleaved")
    zeros = np.zeros_like(Q)
    attncheck.assert_rope(np.concatenate([out, -zeros], -1), np.concatenate([Q, -zeros], -1), COS, SIN)
    with pytest.raises(AssertionError, match="signs of zeros"):
        attncheck.assert_rope(np.concatenate([out, zeros], -1), np.concatenate([Q, -zeros], -1), COS, SIN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"cos": COS[0], "sin": SIN[0], "positions": np.arange(1, 65)},
            r"positions\[0, 63\] is 64, but the tables have 64",
        ),
        ({"cos": np.tile(COS, 2), "sin": np.tile(SIN, 2)}, "pass one half"),
        (
            {"cos": COS[:, :9], "sin": SIN[:, :9]},
            r"cos has the shape \[1, 9, 64\], but must have \[1, 64, 64\]",
        ),
        ({"theta": 1e4}, "either `cos` and `sin`, or `theta`"),
        ({"rotary_dim": 7}, "rotary_dim is 7"),
        ({"out": (Q,)}, r"must be \(q_out, k_out\)"),
        ({"out": (Q, Q)}, "k_out must have the shape"),
        ({"x": (Q, K[:, :, :5])}, r"k has the shape \[2, 2, 5, 128\]"),
        ({"positions": np.arange(64.0)}, "must be integers"),
    ],
)
def test_assert_rope_names_what_does_not_fit(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attncheck.assert_rope(**{"out": (Q, K), "x": (Q, K), "cos": COS, "sin": SIN} | change)


def test_an_adapter_says_which_library_it_needs(bench):
    bench.write("raise ImportError('not installed')", "onnxruntime.py", "")
    bench.environment["PYTHONPATH"] = str(bench.folder)
    run = bench.command("gate", "onnxruntime-rope")
    assert (run.code, "this adapter needs onnxruntime" in run.text) == (3, True)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("adapter", "library"),
    [
        ("transformers-rope", "transformers"),
        ("onnxruntime-rope", "onnxruntime"),
        ("liger-rope", "liger_kernel"),
        ("fla-rope", "fla"),
        ("vllm-merge", "vllm"),
    ],
)
def test_the_adapters_pass_their_gates(bench, has_gpu, adapter, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    if library not in ("transformers", "onnxruntime") and not has_gpu:
        pytest.skip("no GPU")
    known = bench.root / "examples" / "known" / f"{adapter}.json"
    bench.command("gate", adapter, *["--known", known] * known.exists()).passed()
