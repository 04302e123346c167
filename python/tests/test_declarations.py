"""Each of the decorators' arguments."""

import pytest

OUT = "attend(q, k, v)"


def kernel(declaration, result=OUT, parameters=""):
    return f"""
        @declare({declaration})
        def f(q, k, v, {parameters}):
            return {result}
    """


@pytest.mark.parametrize(
    ("declaration", "parameters", "only_then"),
    [
        ('dtypes=["bf16", np.float16]', "", "q.dtype == np.float16"),
        ('bias_dtypes=["bf16", "fp32"]', "bias", "bias is not None and bias.dtype != q.dtype"),
        ("v_head_dims=range(1, 9)", "", "v.shape[3] != q.shape[3]"),
        ("gqa=True", "", "k.shape[1] != q.shape[1]"),
        ("cross=True", "", "k.shape[2] != q.shape[2]"),
        ('strided={"k": "outer"}', "", "not k.flags.c_contiguous"),
        ('strided={"v": "broadcast"}', "", "0 in v.strides"),
        ("strided=True", "", "q.strides[3] != q.itemsize"),
    ],
)
def test_what_is_declared_is_generated(bench, declaration, parameters, only_then):
    source = kernel(
        declaration,
        f"attend(q, k, -v if {only_then} else v, **dict({parameters and 'bias=bias'}))",
        parameters,
    )
    assert bench.catch(source)["kind"] == "wrong-values"


def test_nothing_else_is_generated(bench):
    source = """
        @declare(head_dims=[3, range(8, 17, 8)], q_lengths=range(2, 20, 2), kv_lengths={5, 7}, cross=True,
                 strided={"k": "outer"}, align=32, supports=lambda case: case.batch != 2)
        def f(q, k, v):
            assert q.dtype.name == "bfloat16" and q.shape[0] != 2 and q.shape[1] == k.shape[1]
            assert q.shape[2] % 2 == 0 and k.shape[2] in (5, 7) and q.shape[3] == v.shape[3] in (3, 8, 16)
            assert q.flags.c_contiguous and v.flags.c_contiguous
            assert k.strides[3] == 2 and 0 not in k.strides and k.ctypes.data % 32 == 0
            return attend(q, k, v)
    """
    report = bench.judge(source, cases=200).passed()
    assert report["cases"] > 100
    assert report["coverage"]["features"]["judged"]["strided"] > 0


def test_only_a_deterministic_kernel_must_repeat_its_bits(bench):
    source = """
        random = np.random.default_rng(0)
        @declare(dtypes="fp32", deterministic={})
        def f(q, k, v):
            out = attend(q, k, v)
            return np.nextafter(out, np.float32(random.choice([-np.inf, np.inf])))
    """
    where = {"values": "normal", "q_len": "8..24"}
    bench.judge(source.format(False), **where).passed()
    assert bench.catch(source.format(True), **where)["kind"] == "nondeterministic"


def test_a_backward_function_gets_the_kernels_own_results_and_is_judged(bench):
    source = """
        def backward(do, q, k, v, out, lse, *, causal):
            own = attend(q, k, v, causal=causal, return_lse=True)
            assert (out == own[0]).all() and (lse == own[1]).all()
            dq, dk, dv = gradients(do, q, k, v, out, lse, features=dict(causal=causal))
            return dq, {}dk, dv

        @declare(backward=backward)
        def f(q, k, v, *, causal, return_lse):
            return attend(q, k, v, causal=causal, return_lse=return_lse)
    """
    assert bench.judge(source.format("")).passed()["error_over_bound"]["dk"] > 0
    assert bench.catch(source.format("-"))["pass"] == "backward"


@pytest.mark.parametrize("more", ["", pytest.param("gqa=True, dtypes='fp32'", marks=pytest.mark.soak)])
@pytest.mark.parametrize(("declared", "meant"), [("bhsd", "bshd"), ("bshd", "bhsd")])
def test_the_other_layout_is_named(bench, declared, meant, more):
    result = "attend(*(x.swapaxes(1, 2) for x in (q, k, v)), causal=causal).swapaxes(1, 2)"
    result = result if meant == "bshd" else "attend(q, k, v, causal=causal)"
    run = bench.judge(kernel(f"layout={declared!r}, {more}", result, "causal"), "--fail-fast")
    assert (run.code, f'declare layout="{meant}"' in run.text) == (1, True), run.text
    bench.judge(kernel(f"layout={meant!r}, {more}", result, "causal")).passed()


def test_an_undeclared_rounding_does_not_hide_a_convention(bench):
    source = """
        @declare(cross=True)
        def f(q, k, v, *, causal):
            scores = (q.astype(float) @ k.astype(float).mT / q.shape[3] ** 0.5).astype(q.dtype)
            return attend(q, k, v, scale=0, bias=scores, causal=causal, offset=k.shape[2] - q.shape[2])
    """
    finding = bench.replay(bench.write(source), q_len=3, kv_len=5, head_dim=8, causal=True, seed=1).finding
    assert 'declare causal_align="bottom-right"' in finding["diagnosis"]
    assert "fits only roughly" in finding["diagnosis"]


def test_a_query_that_sees_only_itself_is_not_put_down_to_the_layout(bench):
    run = bench.judge(kernel("", "v.copy()"), "--fail-fast")
    assert (run.code, "layout" in run.text) == (1, False), run.text


def test_tokens_first_layout(bench):
    source = """
        @declare(layout="bshd", gqa=True, cross=True)
        def f(q, k, v, *, causal, return_lse):
            assert q.flags.c_contiguous
            out, lse = attend(*(x.swapaxes(1, 2) for x in (q, k, v)), causal=causal, return_lse=True)
            return (out.swapaxes(1, 2), lse) if return_lse else out.swapaxes(1, 2)
    """
    assert bench.judge(source).passed()["error_over_bound"]["lse"] > 0


LSE_KERNEL = """
        out, lse = attend(q, k, v, mask=mask, return_lse=True)
        return (out, {}) if return_lse else out"""
# What a kernel does differently, its parameters, what else it declares, and the declaration that it lacks.
CONVENTIONS = {
    "bottom-right": (
        "return attend(q, k, v, causal=causal, offset=k.shape[2] - q.shape[2])",
        "causal",
        "cross=True",
        'causal_align="bottom-right"',
    ),
    "mean": (
        "return attend(q, k, v, mask=mask) if mask is None else np.where(mask.any(-1, keepdims=True),"
        " attend(q, k, v, mask=mask), attend(0 * q, k, v))",
        "mask",
        "",
        'empty_rows="mean"',
    ),
    "nan": (
        "out = attend(q, k, v, mask=mask); return out if mask is None else"
        " np.where(mask.any(-1, keepdims=True), out, np.nan).astype(q.dtype)",
        "mask",
        "",
        'empty_rows="never"',
    ),
    "base-2": (LSE_KERNEL.format("lse / np.float32(np.log(2))"), "mask, return_lse", "", "lse_base=2"),
    "plus-inf": (
        LSE_KERNEL.format("np.where(lse == -np.inf, -lse, lse)"),
        "mask, return_lse",
        "",
        'empty_lse="+inf"',
    ),
    "q-scaled": (
        "return attend((q.astype(float) * q.shape[3] ** -0.5).astype(q.dtype), k, v, scale=1)",
        "",
        "",
        'precision={"q-scaled"}',
    ),
    "tf32": (
        "return attend(*((x.view(np.int32) & -8192).view(np.float32) for x in (q, k, v)))",
        "",
        'dtypes="fp32"',
        'precision={"tf32"}',
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("bottom-right", "nan", "tf32") else pytest.param(name, marks=pytest.mark.soak)
        for name in CONVENTIONS
    ],
)
def test_a_finding_names_the_declaration_that_makes_the_kernel_pass(bench, name):
    body, parameters, others, lacking = CONVENTIONS[name]

    def source(declared):
        return f"@declare({declared}{others})\ndef f(q, k, v, {parameters}):\n        {body.strip()}"

    assert lacking in bench.explain(source('empty_lse="-inf", ' * (name == "plus-inf")))["diagnosis"]
    bench.judge(source(f"{lacking}, "), cases=150).passed()


def test_a_window_that_leaves_out_its_edge_is_told_so(bench):
    result = "attend(q, k, v, window=window and (window[0] and window[0] - 1, window[1]))"
    assert "window" in bench.explain(kernel("", result, "window"))["diagnosis"].split("\n")[1]


ROPE = """
    @attncheck.rope("numpy", ["bf16", "fp16"], {})
    def f(x, cos, sin):
        return rotate(x, cos, sin, {})
"""


def test_rope_on_views_and_wider_tables(bench):
    report = bench.judge(ROPE.format('range(2, 17, 2), ["bf16", "fp32"], True', ""), cases=150).passed()
    assert report["coverage"]["features"]["unjudged"] == []
    assert report["cases"] == 150


@pytest.mark.soak
@pytest.mark.parametrize("convention", ['rounding="single"', 'pairing="interleaved"'])
def test_a_rope_finding_names_the_declaration_that_makes_the_kernel_pass(bench, convention):
    assert convention in bench.explain(ROPE.format("", convention))["diagnosis"]
    bench.judge(ROPE.format(convention, convention)).passed()


def test_a_rope_finding_names_both_of_two_declarations(bench):
    both = 'pairing="interleaved", rounding="single"'
    diagnosis = bench.explain(ROPE.format("", both))["diagnosis"]
    assert all(convention in diagnosis for convention in both.split(", ")), diagnosis
    bench.judge(ROPE.format(both, both)).passed()


def test_rope_within_a_bound_takes_any_rounding_and_no_other_pairing(bench):
    bench.judge(ROPE.format('rounding="any"', 'rounding="single"')).passed()
    assert bench.catch(ROPE.format('rounding="any"', 'pairing="interleaved"'))["kind"] == "wrong-values"


COMPILING = """
    compiled = set()
    @declare(compiles_on={})
    def f(q, k, v):
        if q.shape[3] not in compiled:
            compiled.add(q.shape[3])
            print(q.shape[3], file=open("compiles", "a"), flush=True)
            time.sleep({})
        return attend(q, k, v)
"""


def test_compile_time_is_no_hang(bench):
    case = ("--timeout", "1s", "--no-shrink")
    bench.replay(bench.write(COMPILING.format('["head_dim"]', 1.5)), *case).passed()
    assert bench.replay(bench.write(COMPILING.format("[]", 60)), *case).finding["kind"] == "hang"


def test_many_cases_share_one_compile(bench):
    assert (
        bench.judge(COMPILING.format('["head_dim"]', 0), cases=64, head_dim="1..200").passed()["cases"] > 60
    )
    assert len((bench.folder / "compiles").read_text().split()) <= 8


@pytest.mark.parametrize(
    ("dp", "delta", "lacking"),
    [
        ("dp", "narrow(narrow(do * out).sum(-1, keepdims=True))", "delta"),
        ("narrow(dp)", "(do * out).sum(-1, keepdims=True)", "dp"),
    ],
)
def test_a_rounded_delta_is_told_from_a_rounded_dp(bench, dp, delta, lacking):
    source = f"""
        def backward(do, q, k, v, out, lse):
            def narrow(x):
                return x.astype(dtype).astype(float)

            dtype, scale = q.dtype, q.shape[3] ** -0.5
            do, q, k, v, out = (x.astype(float) for x in (do, q, k, v, out))
            p, dp = np.exp(scale * q @ k.mT - lse[..., None]), do @ v.mT
            ds = scale * p * ({dp} - {delta})
            return [x.astype(dtype) for x in (ds @ k, ds.mT @ q, p.mT @ do)]

        @declare(backward=backward, precision=DECLARED)
        def f(q, k, v, *, return_lse):
            return attend(q, k, v, return_lse=return_lse)
    """
    sizes = {"backward": "true", "batch": "8..40", "values": "peaked,edge,normal", "cases": 100}
    run = bench.judge(source.replace("DECLARED", "()"), "--fail-fast", **sizes)
    assert f'declare precision={{"{lacking}"}}' in run.finding["diagnosis"]
    bench.judge(source.replace("DECLARED", repr(lacking)), **sizes).passed()


def test_cases_are_drawn_to_meet_where(bench):
    source = """
        @declare(cross=True, where=["causal=true", "q_len<=kv_len", "kv_len%16=0", "scale>0"])
        def f(q, k, v, *, causal, scale):
            assert causal and q.shape[2] <= k.shape[2] and k.shape[2] % 16 == 0 and scale > 0
            return attend(q, k, v, causal=causal, scale=scale)
        @attncheck.rope("numpy", where={"heads": [2, 3]})
        def g(x, cos, sin):
            assert cos.shape[1] in (2, 3)
            return rotate(x, cos, sin)
    """
    kernel = bench.write(source)
    for name, limits in (("f", {"kv_len": "1..64"}), ("g", {})):
        report = bench.fuzz(f"{kernel}:{name}", "--no-shrink", cases=40, **limits).passed()
        assert (report["cases"] + report["inconclusive"], report["unsupported"]) == (40, 0)
