"""A kernel that declares little has few ways to be shown a hard input. Its faults must still be found."""

import pytest

TILED = """
    np.seterr(all="ignore")

    @declare(dtypes=["bf16"], head_dims=[32, 64])
    def f(q, k, v, {parameter}):
        {unused} = None
        wide_q, wide_k, wide_v = (x.astype(np.float32) for x in (q, k, v))
        top = np.full((*q.shape[:3], 1), -np.inf, np.float32)
        total, out = np.zeros_like(top), np.zeros_like(wide_q)
        for first in range(0, k.shape[2], 32):
            keys = np.s_[first : first + 32]
            scores = wide_q @ wide_k[:, :, keys].mT * np.float32(q.shape[3] ** -0.5)
            if bias is not None:
                scores = scores + bias[..., keys].astype(np.float32)
            if mask is not None and not mask[..., keys].all():
                scores = np.where(mask[..., keys], scores, -np.inf)
            new_top = np.maximum(top, scores.max(-1, keepdims=True))
            base = np.where(new_top == -np.inf, 0, new_top)
            weights, decay = np.exp(scores - base), np.exp(top - base)
            total = total * decay + weights.sum(-1, keepdims=True)
            out = out * decay + weights @ wide_v[:, :, keys]
            top = new_top
        return (out / np.where(total == 0, 1, total)).astype(q.dtype)
"""
SIZES = {"q_len": "1..160", "head_dim": None}

# What the kernel takes, a piece of its source, and what stands there instead.
FAULTS = {
    "a bias hides the first tile": (
        "bias",
        "new_top == -np.inf, 0,",
        "(new_top == -np.inf) & (first + 32 >= k.shape[2]) | (new_top == -np.inf) & (k.shape[2] < 64), 0,",
    ),
    "the first row's bias skips a tile": (
        "bias",
        "if bias is not None:",
        "if bias is not None and bias[..., :1, keys].max() < -1e30 and first + 32 < k.shape[2]: continue\n"
        "            if bias is not None:",
    ),
    "the test for a full tile misses its last key": (
        "mask",
        "mask[..., keys].all()",
        "mask[..., first : first + 31].all()",
    ),
    "the test for a full tile reads its edges only": (
        "mask",
        "mask[..., keys].all()",
        "(mask[..., keys][..., [0, -1]].all() and mask[..., [0, -1], keys].all() and q.shape[2] > 32)",
    ),
    "rows share a maximum": (
        "",
        "scores.max(-1, keepdims=True)",
        "scores.max((-2, -1), keepdims=True) if q.shape[3] == 32 else scores.max(-1, keepdims=True)",
    ),
    "the first row decides on a rescale": (
        "",
        "base = np.where(",
        "new_top = np.where(new_top[:, :, :1] - top[:, :, :1] > 8, new_top, top)\n"
        "            base = np.where(",
    ),
    "keys of zeros count as padding": (
        "",
        "new_top = ",
        "scores = np.where(wide_k[:, :, None, keys].any(-1), scores, -np.inf)\n            new_top = ",
    ),
    "faint weights are dropped": ("", "weights @ wide_v", "np.where(weights < 1e-7, 0, weights) @ wide_v"),
}


def kernel_taking(parameter):
    unused = " = ".join(name for name in ("bias", "mask") if name != parameter)
    return TILED.format(parameter=parameter and f"*, {parameter}", unused=unused)


@pytest.mark.parametrize("parameter", ["", "bias", "mask"])
def test_the_correct_kernel_passes(bench, parameter):
    bench.judge(kernel_taking(parameter), cases=300, **SIZES).passed()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(bench, fault):
    parameter, right, wrong = FAULTS[fault]
    source = kernel_taking(parameter)
    assert source.count(right) == 1
    finding = bench.catch(source.replace(right, wrong), cases=3000, **SIZES)
    assert finding["kind"] in ("wrong-values", "non-finite")


ROTATING = """
    kept = {{}}

    @attncheck.rope("numpy", ["bf16"], [8, 16])
    def f(x, cos, sin):
        {}
        return rotate(x, cos, sin)
"""
# Each short cut is right for tables that are wholly alike, and is never taken on random ones.
SHORT_CUTS = {
    "batches share a table": "if cos.shape[2] > 2 and (sin[:, :, :2] == sin[:1, :, :2]).all(): "
    "cos, sin = (np.broadcast_to(t[:1], t.shape) for t in (cos, sin))",
    "heads share a table": "if cos.shape[2] > 2 and (sin[:, :, :2] == sin[:, :1, :2]).all(): "
    "cos, sin = (np.broadcast_to(t[:, :1], t.shape) for t in (cos, sin))",
    "tables are cached by their start": "cos, sin = kept.setdefault("
    "(cos.shape, cos[:, :, :2].tobytes(), sin[:, :, :2].tobytes()), (cos.copy(), sin.copy()))",
}


@pytest.mark.parametrize("short_cut", SHORT_CUTS)
def test_a_short_cut_for_tables_that_look_alike_is_found(bench, short_cut):
    source = ROTATING.format(SHORT_CUTS[short_cut])
    bench.judge(source, cases=100, tables="random").passed()
    assert bench.catch(source)["case"]["tables"] == "packed"
