"""Each parameter declares its feature and brings its value: a kernel that ignores the value is caught."""

import pytest

EVERYTHING = (
    "scale, causal, window, prefix, q_segments, kv_segments, kv_lens, mask, bias, alibi_slopes, softcap,"
    " return_lse"
)


def kernel(taken, used, declaration=""):
    passed = "".join(f", {name}={name}" for name in used.split(", ") if name)
    return f"""
        @declare({declaration})
        def f(q, k, v, *, {taken}):
            return attend(q, k, v{passed})
    """


def test_a_kernel_with_every_feature_passes(bench):
    declaration = (
        'dtypes=["bf16", "fp16", "fp32"], bias_dtypes=["bf16", "fp32"], v_head_dims=range(1, 17), gqa=True,'
        ' cross=True, strided=True, deterministic=True, backward=gradients, empty_lse="-inf"'
    )
    coverage = bench.judge(kernel(EVERYTHING, EVERYTHING, declaration), cases=600).passed()["coverage"]
    assert coverage["features"]["unjudged"] == []
    declared = {"scale", "causal", "window", "segments", "kv_lens", "mask", "bias", "alibi", "softcap", "lse"}
    assert declared <= set(coverage["features"]["judged"])
    assert {"bottom-right", "sinks", "dbias", "dlse", "mesh", "paged"} <= set(
        coverage["undeclared"]
    ) - declared


def test_one_array_of_segments_serves_queries_and_keys(bench):
    coverage = bench.judge(kernel("segments", "segments", "cross=True")).passed()["coverage"]
    assert coverage["features"]["judged"]["segments"] > 0
    assert {"causal", "scale", "mask"} <= set(coverage["undeclared"])


def test_lse_is_judged_apart_from_gradients(bench):
    finding = bench.catch("""
        @declare()
        def f(q, k, v, *, return_lse):
            out, lse = attend(q, k, v, return_lse=True)
            return (out, lse + 0.1) if return_lse else out
    """)
    assert finding["case"]["return_lse"]
    assert "lse" in finding["diagnosis"]


def test_a_mesh_kernel_gets_whole_tensors_and_the_declared_meshes(bench):
    finding = bench.explain("""
        @declare(meshes=[1, 3])
        def f(q, k, v, *, mesh):
            padding = [(0, 0), (0, 0), (0, -k.shape[2] % mesh), (0, 0)]
            return attend(q, np.pad(k, padding), np.pad(v, padding))
    """)
    assert finding["case"]["mesh"] == 3
    assert "with score 0 and value 0" in finding["diagnosis"]


@pytest.mark.parametrize(
    ("written", "kind"),
    [
        ("out[...] = result", None),
        ("out[..., 1:] = result[..., 1:]", "non-finite"),
        ("out[...] = result; np.lib.stride_tricks.as_strided(out[0, 0, 0], [2], [-2])[1] = 0", "memory"),
    ],
)
def test_out_is_poisoned_and_guarded(bench, written, kind):
    source = f"""
        @declare()
        def f(q, k, v, *, out):
            result = attend(q, k, v)
            {written}
    """
    assert bench.catch(source)["kind"] == kind if kind else bench.judge(source).passed()["cases"] > 50


def test_each_configuration_is_judged(bench):
    finding = bench.catch("""
        @declare(configs=[dict(tile=16), dict(tile=32), dict(tile=64)])
        def f(q, k, v, *, config):
            return attend(q, k, -v if config["tile"] == 64 else v)
    """)
    assert finding["case"]["config"] == 2


def test_unsupported_cases_are_skipped_and_never_make_a_pass(bench):
    source = """
        @declare()
        def f(q, k, v):
            if q.shape[-1] >= 8:
                raise attncheck.Unsupported("too wide")
            return attend(q, k, v)
    """
    run = bench.judge(source)
    assert 0 < run.report["not_judged"]["too wide"] == 60 - run.report["cases"]
    assert (run.code, "never judged: head_dim=8..32" in run.text) == (3, True)
    assert bench.judge(source, head_dim="9..16").code == 3
