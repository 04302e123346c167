"""A slip in one line of a tiled kernel is told as that line."""

import pytest

# It takes only the alignment and the few head dims that shipped kernels take.
KERNEL = """
    np.seterr(all="ignore")
    BLOCK_Q, BLOCK_KV = 32, 16

    @declare(dtypes=["bf16", "fp16"], head_dims=[8, 16], cross=True, causal_align="bottom-right")
    def f(q, k, v, *, causal, window):
        left = window[0] if window else None
        right = 0 if causal else window[1] if window else None
        (q_len, dim), kv_len, dtype = q.shape[2:], k.shape[2], q.dtype
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
        out = np.zeros_like(q)
        for first in range(0, q_len, BLOCK_Q):
            last, offset = min(first + BLOCK_Q, q_len) - 1, kv_len - q_len
            start = 0 if left is None else max(0, first + offset - left)
            end = kv_len if right is None else min(kv_len, last + offset + right + 1)
            position = np.arange(first, last + 1)[:, None] + offset
            rows = q[:, :, first : last + 1]
            top, total, acc = np.float32(-1e30), 0, np.zeros_like(rows)
            for tile in range(start // BLOCK_KV, -(-end // BLOCK_KV)):
                j = np.arange(tile * BLOCK_KV, min(kv_len, (tile + 1) * BLOCK_KV))
                score = rows @ k[:, :, j].swapaxes(2, 3) * np.float32(dim**-0.5)
                seen = (left is None or j >= position - left) & (right is None or j <= position + right)
                score = np.where(seen, score, -np.inf)
                new = np.maximum(top, score.max(-1, keepdims=True))
                p, rescale = np.exp(score - new), np.exp(top - new)
                total = total * rescale + p.sum(-1, keepdims=True)
                acc = acc * rescale + p @ v[:, :, j]
                top = new
            out[:, :, first : last + 1] = acc / np.maximum(total, 1e-30)
        return out.astype(dtype)
"""

SLIPS = {
    "first-query": (
        ("first + offset - left", "last + offset - left"),
        {"q_len": 24, "kv_len": 24, "window_left": 3},
        "`diagonal_start = last_query + offset` in place of `diagonal_start = first_query + offset`",
    ),
    "diagonal": (
        ("right + 1", "right"),
        {"q_len": 1, "kv_len": 1, "causal": True},
        "`diagonal_end = last_query + offset` in place of `diagonal_end = last_query + offset + 1`",
    ),
    "maximum": (("top = new", "pass"), {"q_len": 1, "kv_len": 17}, "16 keys that lacks `row_max = new_max`"),
}


def test_the_kernel_without_a_slip_passes(bench):
    bench.replay(bench.write(KERNEL), q_len=40, kv_len=40, head_dim=8, causal=True, window_left=20).passed()


@pytest.mark.parametrize("slip", SLIPS)
def test_the_line_is_named(bench, slip):
    (meant, written), case, line = SLIPS[slip]
    assert KERNEL.count(meant) == 1
    finding = bench.replay(bench.write(KERNEL.replace(meant, written)), head_dim=8, **case).finding
    assert line in finding["diagnosis"]


def test_a_mistake_that_is_made_at_some_sizes_is_told_with_those(bench):
    source = KERNEL.replace(
        "left = window[0] if window else None",
        "left = window[0] if window and (window[0] or 0) < q.shape[2] else None",
    )
    case = {"q_len": 1, "kv_len": 3, "window_left": 1, "causal_align": "bottom-right"}
    assert (
        "when q_len <= window_left"
        in bench.replay(bench.write(source), head_dim=8, **case).finding["diagnosis"]
    )
