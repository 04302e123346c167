"""Mistakes that no hypothesis foresees are read back, and a cause is not named where another one is true."""

import pytest

DENSE = """
    from coarse_numpy import dots, softmax
    np.seterr(all="ignore")

    @declare(dtypes=["bf16", "fp16"], head_dims=[8, 16], cross=True, gqa=True, causal_align="bottom-right")
    def f(q, k, v, *, {parameters}):
        i, j = np.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2], np.arange(k.shape[2])
        scores = dots(q, k) * np.float32(q.shape[3] ** -0.5)
        return {result}
"""
PAGED = """
    from serving_numpy import attend
    np.seterr(all="ignore")

    @declare(layout="bshd", dtypes=["bf16", "fp16"], head_dims=[8, 16], page_sizes=[4],
             causal_align="per-sequence",
             kv_dtypes=["same", "e4m3", "e5m2"], scales=["tensor"], unused_keys="any", cross=True)
    def f(q, k, v, *, page_table, kv_lens, k_scale, v_scale, window):
        out = np.zeros_like(q)
        for b, length in enumerate(kv_lens):
            j = np.arange(length)
            pages, slots = page_table[b, j // 4], j % 4
            keys, values = (x[pages, slots].astype(np.float32) for x in (k, v))
            {change}
            if k_scale is not None:
                keys, values = keys * k_scale, values * v_scale
            out[b] = attend(q[b], keys, values, window=window)[0]
        return out
"""


def dense(parameters, result, **case):
    return DENSE.format(parameters=parameters, result=result), {"q_len": 3, "kv_len": 20, **case}


def paged(change, **case):
    fields = {"q_len": 2, "kv_len": 10, "kv_storage": "paged", "page_size": 4, "page_table": "shuffled"}
    return PAGED.format(change=change), {**fields, "layout": "bshd", **case}


CAUSES = {
    "The ALiBi slopes are indexed wrongly: for head n the kernel takes the n-th from the end": dense(
        "alibi_slopes",
        "attend(q, k, v, offset=i[0, 0], alibi_slopes=alibi_slopes if alibi_slopes is None else"
        " alibi_slopes[::-1])",
        heads=2,
        alibi="standard",
    ),
    "The queries are placed wrongly against the keys": dense(
        "causal", "attend(q, k, v, causal=causal, offset=-(-len(j) // 16) * 16 - len(i))", causal=True
    ),
    "The window's left side is applied wrongly": dense(
        "window",
        "attend(q, k, v, offset=i[0, 0], window=window and (window[0] and window[0] // 3, window[1]))",
        window_left=6,
    ),
    # With no other option, that is the same as top-left alignment.
    "i - window_left": dense(
        "causal, window",
        "attend(q, k, v, causal=causal, offset=i[0, 0], window=window and (None, window[1]),"
        " mask=(j >= i - i[0, 0] - window[0])[None, None] if window and window[0] is not None else None)",
        window_left=6,
    ),
    "In each tile of 8 keys, the kernel takes them in the order 0, 4, 1, 5, 2, 6, 3, 7": dense(
        "scale",
        "attend(q, k, np.pad(v, [(0, 0), (0, 0), (0, 8), (0, 0)])[:, :, j // 8 * 8 + j % 2 * 4"
        " + j % 8 // 2], scale=scale)",
    ),
    "What is wrong is the channel": dense(
        "scale",
        "attend(q, k, v[:, :, j[:, None], (np.arange(v.shape[3]) + j[:, None] ** 2) % v.shape[3]],"
        " scale=scale)",
    ),
    "LSE is put together wrongly: the row's maximum is left out": dense(
        "return_lse",
        "(attend(q, k, v), softmax(scores - scores.max(-1, keepdims=True), v)[1]) if return_lse"
        " else attend(q, k, v)",
        return_lse=True,
    ),
    "repeats the last key": dense(
        "scale",
        "attend(q, *(x[:, :, np.minimum(np.arange(-(-len(j) // 8) * 8), j[-1])] for x in (k, v)),"
        " scale=scale)",
    ),
    "The bias is taken to be 0.5 times as large": dense(
        "bias", "attend(q, k, v, bias=None if bias is None else bias.astype(float) / 2)", bias="normal"
    ),
    # The softcap's tanh is exposed too.
    "A sum of weighted values overflows": dense(
        "softcap",
        "np.where(np.isinf(v.sum(2, keepdims=True, dtype=v.dtype)), np.inf, attend(q, k, v,"
        " softcap=softcap)).astype(q.dtype)",
        dtype="fp16",
        kv_len=256,
        softcap=1,
        values="huge",
    ),
    # As vLLM 0.20.0. The row is zero, and not NaN.
    "Rows with low scores underflow when their first keys are hidden": dense(
        "mask",
        "attend(q, k, v, mask=mask) if mask is None or q.dtype != np.float16 else np.where(~mask[..., :1]"
        " & (np.where(mask, scores, -np.inf).max(-1, keepdims=True) < -17), 0, attend(q, k, v,"
        " mask=mask)).astype(q.dtype)",
        dtype="fp16",
        batch=4,
        mask="left-pad",
        values="deep",
        depth=40,
    ),
    # As FlashInfer.
    "Rows whose scores all lie thousands below 0 are lost": dense(
        "causal",
        "np.where(dots(q, k).max(-1, keepdims=True) < -5e4, 0, attend(q, k, v, causal=causal,"
        " offset=i[0, 0])).astype(q.dtype)",
        values="deep",
        depth=30000,
    ),
    "page_table is indexed wrongly: for column n the kernel takes n - 1": paged(
        "keys, values = (x[page_table[b, np.maximum(j // 4 - 1, 0)], slots].astype(np.float32) for"
        " x in (k, v))"
    ),
    "V is read from the right slots, but K is not": paged(
        "keys = k[(pages[:1] + j // 4) % len(k), slots].astype(np.float32)"
    ),
    "decoded wrongly, at magnitudes from 104 to 448": paged(
        "keys, values = np.clip(keys, -96, 96), np.clip(values, -96, 96)",
        kv_dtype="e4m3",
        scales="tensor",
    ),
    # As SGLang's decode.
    "K's codes overflows before its scale is applied": paged(
        "keys += 0 * (16 * keys).astype(q.dtype).astype(np.float32)",
        dtype="fp16",
        kv_dtype="e5m2",
        scales="tensor",
    ),
    "NaN in the unused slots of a sequence's last page": paged(
        "values += 0 * v[pages[-1:]].astype(np.float32).sum((0, 1))", unused_keys="nan"
    ),
}
QUICK = (
    "ALiBi",
    "placed",
    "window_left",
    "in the order",
    "the channel",
    "weighted values",
    "first keys",
    "page_table",
    "codes overflows",
    "NaN in",
)


@pytest.mark.parametrize(
    "cause",
    [c if any(word in c for word in QUICK) else pytest.param(c, marks=pytest.mark.soak) for c in CAUSES],
)
def test_the_cause_is_named_with_no_remedy(bench, cause):
    source, case = CAUSES[cause]
    alignment = {"causal_align": "bottom-right"} if {"causal", "window_left", "alibi"} & set(case) else {}
    diagnosis = bench.replay(bench.write(source), head_dim=8, **alignment, **case).finding["diagnosis"]
    assert cause in diagnosis
    assert "declare" not in diagnosis


def test_a_stride_of_0_is_not_blamed_for_what_its_repeated_values_cause(bench):
    kernel = bench.write("""
        @declare(dtypes=["bf16"], head_dims=[8], strided=True)
        def f(q, k, v):
            has_equal_keys = k.shape[2] > 1 and k.any() and (k == k[:, :, :1]).all()
            return attend(q, k, -v if has_equal_keys else v)
    """)
    diagnosis = bench.replay(kernel, q_len=4, kv_len=4, head_dim=8, k_view="broadcast-rows").finding[
        "diagnosis"
    ]
    assert "it fails on the same repeated values in dense tensors too" in diagnosis
    assert "not taken for a broadcast" not in diagnosis
