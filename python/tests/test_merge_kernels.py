"""`@attncheck.merge`."""

import pytest

import attncheck

MERGE = """
    @attncheck.merge("numpy", dtypes=["bf16", "fp16", "fp32"], {})
    def kernel(out_a, lse_a, out_b, lse_b):
        assert lse_a.shape == out_a.shape[1::-1] and lse_a.dtype == np.float32
        a, b = (x.astype(np.float32) for x in (out_a, out_b))
        {}
        return np.where(np.isinf(lse).T[..., None], 0, out).astype(out_a.dtype), lse
"""
WEIGHTED = "out = a * {0}(lse_a - lse).T[..., None] + b * {0}(lse_b - lse).T[..., None]"
WAYS = {
    "through the merged LSE": "lse = np.logaddexp(lse_a, lse_b); " + WEIGHTED.format("np.exp"),
    "in base 2 inside": "l = np.float32(1 / np.log(2)); lse_a, lse_b = lse_a * l, lse_b * l; "
    "lse = np.logaddexp2(lse_a, lse_b); "
    + WEIGHTED.format("np.exp2")
    + "; lse = lse * np.float32(np.log(2))",
    "by a sigmoid": "out = a - (a - b) / (1 + np.exp(lse_a - lse_b)).T[..., None]; "
    "lse = lse_a + np.logaddexp(np.float32(0), lse_b - lse_a)",
}
IN_BASE_2 = "lse = np.logaddexp2(lse_a, lse_b); " + WEIGHTED.format("np.exp2")


@pytest.mark.parametrize("way", WAYS)
def test_the_usual_ways_to_merge_pass(bench, way):
    # A sigmoid of the difference gives NaN if side a is empty.
    arguments = 'where="empty_sides=none,b"' if "sigmoid" in way else "strided=True"
    report = bench.judge(MERGE.format(arguments, WAYS[way]), cases=150, batch=None).passed()
    assert report["error_over_bound"]["out"] > 0.9
    assert report["inconclusive"] == 0


def test_another_base_is_named_and_passes_once_declared(bench):
    finding = bench.explain(MERGE.format("", IN_BASE_2), batch=None)
    assert "declare lse_base=2" in finding["diagnosis"]
    assert "elements are wrong" in bench.run_script_of(finding).text
    bench.judge(MERGE.format("lse_base=2", IN_BASE_2), batch=None).passed()


@pytest.mark.parametrize(
    ("arguments", "way", "cause"),
    [
        ("", "by a sigmoid", "empty"),
        ('empty_lse="+inf"', "through the merged LSE", "+inf"),
        ('unused_keys="any"', "through the merged LSE", "holds NaN"),
    ],
)
def test_empty_sides_are_tried_as_far_as_they_are_declared(bench, arguments, way, cause):
    assert cause in bench.explain(MERGE.format(arguments, WAYS[way]), batch=None)["cause"]


def test_a_result_without_lse_is_an_error_that_says_what_to_return(bench):
    assert "return (out, lse)" in bench.catch(MERGE.format("", "return out_a"), batch=None)["diagnosis"]


def test_a_merge_takes_four_tensors_and_two_roundings():
    with pytest.raises(TypeError, match="out_a, lse_a, out_b, lse_b"):
        attncheck.merge(lambda out_a, out_b: out_a)
    with pytest.raises(ValueError, match="rounding"):
        attncheck.merge(rounding="eager")(lambda out_a, lse_a, out_b, lse_b: out_a)
