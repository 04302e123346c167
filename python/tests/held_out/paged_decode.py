"""Split-KV decode over a paged cache that may be quantised to FP8 or INT8."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_N, MAX_SPLITS, KEYS_PER_SPLIT = 32, 4, 64
F32 = np.float32


def load_codes(pool, pages, slots):
    """Gathers only the slots in use, as [Hkv, keys, D], since the rest of the pool may hold anything."""
    codes = pool[pages, slots]
    if FAULT == "int8-cache-read-unsigned" and codes.dtype == np.int8:
        codes = codes.view(np.uint8)
    return codes.astype(F32).swapaxes(0, 1)


def load_scales(scales, pages, slots):
    """Returns a factor that broadcasts against a tile of scores, [Hkv, group, keys]."""
    if scales is None:
        return F32(1)
    if scales.ndim <= 1:
        return scales.reshape(-1, 1, 1)
    return scales[pages, slots].T[:, None, :]


def attend_split(q, k, v, table, start, end, scale, softcap, k_scale, v_scale):
    """The first stage: a normalised float32 output and an LSE for one range of keys."""
    page_size = k.shape[1]
    row_max = np.full((*q.shape[:2], 1), -np.inf, F32)
    row_sum, acc = np.zeros_like(row_max), np.zeros_like(q)
    for n0 in range(start, end, BLOCK_N):
        cols = np.arange(n0, min(n0 + BLOCK_N, end))
        pages, slots = table[cols // page_size], cols % page_size
        if FAULT == "one-page-lookup-per-tile":
            pages = np.full_like(pages, pages[0])

        # Scales go on the scores and the weights, which is cheaper than dequantising the tiles.
        ks, vs = load_scales(k_scale, pages, slots), load_scales(v_scale, pages, slots)
        s = (q @ load_codes(k, pages, slots).swapaxes(1, 2)) * F32(scale)
        late = FAULT == "k-scale-applied-after-softcap"
        if not late:
            s = s * ks
        if softcap:
            s = F32(softcap) * np.tanh(s / F32(softcap))
        if late:
            s = s * ks

        new_max = np.maximum(row_max, s.max(-1, keepdims=True))
        p, alpha = np.exp(s - new_max), np.exp(row_max - new_max)
        scaled = p * vs
        summed = scaled if FAULT == "v-scale-enters-row-sum" else p
        row_sum = row_sum * alpha + summed.sum(-1, keepdims=True)
        acc = acc * alpha + scaled @ load_codes(v, pages, slots)
        row_max = new_max
    return acc / row_sum, row_max + np.log(row_sum)


def merge_splits(partials, lses, sinks):
    """The second stage. A sink joins as one more split whose output is zero."""
    if sinks is not None:
        sink = sinks.reshape(1, *lses.shape[1:])
        copies = len(lses) if FAULT == "sink-counted-in-every-split" else 1
        lses = np.concatenate([lses, sink.repeat(copies, axis=0)])
    top = lses.max(0)
    base = np.where(np.isinf(top), 0, top)
    weights = np.exp2(lses - base) if FAULT == "merge-takes-exp2-of-natural-lse" else np.exp(lses - base)
    total = weights.sum(0)
    total = np.where(total == 0, 1, total)
    return (weights[: len(partials)] * partials).sum(0) / total, top + np.log(total)


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    kv_dtypes=["same", "e4m3", "int8"],
    scales=["tensor", "head", "token"],
    head_dims=[64, 128],
    q_lengths=[1],
    kv_lengths=range(1, 769),
    page_sizes=[1, 8, 16, 64],
    layout="bshd",
    gqa=True,
    causal_align="per-sequence",
    unused_keys="any",
    unused_entries="any",
)
def kernel(q, k, v, *, page_table, kv_lens, k_scale, v_scale, scale, window, softcap, sinks, return_lse):
    (batch, _, heads, dim), kv_heads = q.shape, k.shape[2]
    out, lse = np.zeros(q.shape, q.dtype), np.zeros((batch, heads, 1), F32)
    left = window[0] if window else None
    # The whole batch shares one grid, so a short sequence may leave some splits without keys.
    splits = min(MAX_SPLITS, max(1, -(-int(kv_lens.max()) // KEYS_PER_SPLIT)))

    for b in range(batch):
        length = int(kv_lens[b])
        first = 0
        if left is not None:
            first = max(0, length - left if FAULT == "window-one-key-short" else length - 1 - left)
        count = length - first
        share = max(1, count // splits) if FAULT == "split-size-rounded-down" else -(-count // splits)
        share = -(-share // BLOCK_N) * BLOCK_N

        # The query heads of a group form the rows of one tile, so that K and V are read once.
        qt = q[b, 0].astype(F32).reshape(kv_heads, heads // kv_heads, dim)
        partials = np.zeros((splits, *qt.shape), F32)
        lses = np.full((splits, *qt.shape[:2], 1), -np.inf, F32)
        for split in range(splits):
            start = first + split * share
            end = min(start + share, length)
            if start < end:
                partials[split], lses[split] = attend_split(
                    qt, k, v, page_table[b], start, end, scale, softcap, k_scale, v_scale
                )

        merged, merged_lse = merge_splits(partials, lses, sinks)
        out[b, 0], lse[b] = merged.reshape(heads, dim), merged_lse.reshape(heads, 1)
    return (out, lse) if return_lse else out
