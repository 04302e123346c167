"""Split-KV decode over page lists and a quantised head-major cache, after FlashInfer and SGLang."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_H = 8
BLOCK_N = 32
MIN_SPLIT = 64
MAX_SPLITS = 4
LOG2E = np.float32(1.4426950408889634)


def cdiv(a, b):
    return -(-a // b)


def load_rows(pool, pages, head, slots):
    """Gather one head's rows from a contiguous [P, Hkv, S, D] pool, as float32 codes."""
    _, kv_heads, page_size, dim = pool.shape
    # A large pool has more than 2^31 elements, so the page id is widened before it meets its stride.
    base = pages.astype(np.int64) * (kv_heads * page_size * dim)
    if FAULT == "page-offset-in-int32":
        base = base.astype(np.int32).astype(np.int64)
    offsets = base + (head * page_size + slots) * dim
    return pool.reshape(-1)[offsets[:, None] + np.arange(dim)].astype(np.float32)


def load_scales(scales, pages, head, slots):
    if scales is None:
        return np.float32(1)
    if scales.ndim == 0:
        return np.float32(scales)
    if scales.ndim == 1:
        return scales[head]
    if FAULT == "token-scales-read-slot-major":
        _, kv_heads, page_size = scales.shape
        return scales.reshape(-1)[(pages.astype(np.int64) * page_size + slots) * kv_heads + head]
    return scales[pages, head, slots]


def attend_split(q, k, v, k_scale, v_scale, page_list, kv_head, start, end, scale, softcap):
    """Return the normalised output and base-2 LSE of a block of heads over keys [start, end)."""
    page_size = k.shape[2]
    top = np.full(len(q), -np.inf, np.float32)
    total = np.zeros(len(q), np.float32)
    acc = np.zeros(q.shape, np.float32)
    for tile in range(start, end, BLOCK_N):
        positions = np.arange(tile, min(tile + BLOCK_N, end))
        address = page_list[positions // page_size], kv_head, positions % page_size
        # Codes go into the products as they are; scaling scores and weights is cheaper than scaling tiles.
        s = (q.astype(np.float32) @ load_rows(k, *address).T) * (load_scales(k_scale, *address) * scale)
        if softcap is None:
            s = s * LOG2E
        elif FAULT == "softcap-after-log2e":
            s = np.float32(softcap) * np.tanh(s * LOG2E / np.float32(softcap))
        else:
            s = np.float32(softcap) * np.tanh(s / np.float32(softcap)) * LOG2E
        new_top = np.maximum(top, s.max(1))
        alpha = np.exp2(top - new_top)
        p = np.exp2(s - new_top[:, None])
        scaled_p = p * load_scales(v_scale, *address)
        total = total * alpha + (scaled_p if FAULT == "v-scale-in-row-sum" else p).sum(1)
        acc = acc * alpha[:, None] + scaled_p @ load_rows(v, *address)
        top = new_top
    return acc / total[:, None], top + np.log2(total)


def combine(outs, lses, sinks):
    """Merge [splits, H, D] partial results; the sink joins here so that it is counted once."""
    sink = np.full(lses.shape[1], -np.inf, np.float32) if sinks is None else sinks * LOG2E
    top = np.maximum(lses.max(0, initial=-np.inf), sink)
    top = np.where(np.isneginf(top), np.float32(0), top)
    weights = np.exp(lses - top) if FAULT == "combine-in-base-e" else np.exp2(lses - top)
    sink_weight = np.exp2(sink - top)
    if FAULT == "sink-counted-per-split":
        sink_weight = sink_weight * max(len(lses), 1)
    total = weights.sum(0) + sink_weight
    out = (weights[:, :, None] * outs).sum(0) / np.where(total == 0, np.float32(1), total)[:, None]
    with np.errstate(divide="ignore"):
        return out, top + np.log2(total)


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[64, 128],
    q_lengths=[1],
    gqa=True,
    causal_align="per-sequence",
    page_sizes=[1, 8, 16, 32, 64],
    kv_dtypes=["same", "e4m3", "int8"],
    scales=["tensor", "head", "token"],
    unused_keys="any",
    lse_base=2,
    empty_lse="-inf",
)
def kernel(
    q,
    k,
    v,
    *,
    kv_indptr,
    kv_indices,
    last_page_len,
    scale,
    window,
    softcap,
    sinks,
    k_scale,
    v_scale,
    return_lse,
):
    batch, heads, _, dim = q.shape
    _, kv_heads, page_size, _ = k.shape
    group = heads // kv_heads
    left = None if window is None else window[0]
    out = np.zeros_like(q)
    lse = np.zeros((batch, heads, 1), np.float32)
    for b in range(batch):
        page_list = kv_indices[kv_indptr[b] : kv_indptr[b + 1]]
        length = (len(page_list) - 1) * page_size + int(last_page_len[b]) if len(page_list) else 0

        # The query is the last token, so a window only moves the first key.
        first = 0 if left is None else max(length - 1 - left, 0)
        if FAULT == "window-start-rounded-to-page":
            first -= first % page_size
        count = length - first
        splits = min(cdiv(count, MIN_SPLIT), MAX_SPLITS)
        share = cdiv(count, max(splits, 1))
        if FAULT == "split-share-floored":
            share = count // max(splits, 1)
        chunk = cdiv(share, BLOCK_N) * BLOCK_N

        outs = np.zeros((splits, heads, dim), np.float32)
        lses = np.full((splits, heads), -np.inf, np.float32)
        # Heads of a group share each K and V tile. A block never spans two groups.
        blocks_per_group = cdiv(group, BLOCK_H)
        for block in range(kv_heads * blocks_per_group):
            kv_head, part = divmod(block, blocks_per_group)
            head = kv_head * group + part * BLOCK_H
            rows = slice(head, min(head + BLOCK_H, (kv_head + 1) * group))
            if FAULT == "head-block-spans-groups":
                head = block * min(BLOCK_H, group)
                rows = slice(head, head + min(BLOCK_H, group))
            for split in range(splits):
                start = first + split * chunk
                end = min(start + chunk, length)
                if start < end:
                    outs[split, rows], lses[split, rows] = attend_split(
                        q[b, rows, 0],
                        k,
                        v,
                        k_scale,
                        v_scale,
                        page_list,
                        kv_head,
                        start,
                        end,
                        np.float32(scale),
                        softcap,
                    )
        out[b, :, 0], lse[b, :, 0] = combine(outs, lses, sinks)
    return (out, lse) if return_lse else out
