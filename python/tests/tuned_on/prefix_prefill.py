"""Extend-style prefill: packed new tokens attend to a paged prefix and each other, and are then cached."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")
F = np.float32
BM, BN = 32, 32
OPEN = 1 << 40


def update(state, s, vt):
    top, total, acc = state
    new_top = np.maximum(top, s.max(-1, keepdims=True))
    base = np.where(np.isneginf(new_top), F(0), new_top)
    alpha, p = np.exp(top - base), np.exp(s - base)
    return new_top, total * alpha + p.sum(-1, keepdims=True), acc * alpha + p @ vt


def locate(table, b, at, pool):
    pages = table[b, np.minimum(at // pool.shape[1], table.shape[1] - 1)]
    return np.clip(pages, 0, len(pool) - 1), at % pool.shape[1]


def store(k, v, k_new, v_new, table, b, q0, count, cached):
    at = cached + np.arange(count)
    pages, slots = locate(table, b, at, k)
    if FAULT == "append-page-looked-up-once":
        pages = np.full_like(pages, pages[0])
    if FAULT == "append-slot-from-chunk-index":
        slots = np.arange(count) % k.shape[1]
    k[pages, slots] = k_new[q0 : q0 + count]
    source = 0 if FAULT == "append-v-source-lacks-sequence-offset" else q0
    v[pages, slots] = v_new[source : source + count]


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[16, 32, 64],
    q_lengths=range(1, 131),
    layout="bshd",
    kv_lengths=range(1, 401),
    page_sizes=[1, 4, 16, 64],
    gqa=True,
    causal_align="per-sequence",
    appends=True,
    where=["q_len<=kv_len"],
)
def kernel(
    q, k, v, *, cu_seqlens_q, page_table, kv_lens, k_new, v_new, scale, causal, window, softcap, return_lse
):
    tokens, heads, _dim = q.shape
    size, kv_heads = k.shape[1:3]
    left, right = (OPEN if side is None else side for side in window or (None, None))
    right = min(right, 0) if causal else right
    owner = np.arange(heads) // (heads // kv_heads)
    new_owner = np.arange(heads) % kv_heads if FAULT == "new-keys-kv-head-by-modulo" else owner
    out, lse = np.zeros(q.shape, q.dtype), np.zeros((heads, tokens), F)

    def logits(qt, kt, cap):
        s = (qt @ kt.swapaxes(1, 2)) * F(scale)
        return s if cap is None else F(cap) * np.tanh(s / F(cap))

    def tile(x, owners):
        return x.astype(F).transpose(1, 0, 2)[owners]

    for b in range(len(kv_lens)):
        q0, count = int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1] - cu_seqlens_q[b])
        if count == 0:
            continue
        fresh = 0 if k_new is None else count
        cached, shift = int(kv_lens[b]) - fresh, int(kv_lens[b]) - count
        for m0 in range(0, count, BM):
            m = min(BM, count - m0)
            rows = m0 + np.arange(m)[:, None]
            qt = q[q0 + m0 : q0 + m0 + m].astype(F).transpose(1, 0, 2)
            state = np.full((heads, m, 1), -np.inf, F), np.zeros((heads, m, 1), F), np.zeros_like(qt)
            # Stage 1: the keys that the cache already holds.
            end = cached // size * size if FAULT == "prefix-partial-page-dropped" and fresh else cached
            pos = rows + shift
            edge = (rows if FAULT == "prefix-window-uses-chunk-row" else pos) - left
            for n0 in range(max(0, int(edge[0, 0])) // BN * BN, min(end, m0 + m + shift + right), BN):
                at = np.arange(n0, min(n0 + BN, end))
                pages, slots = locate(page_table, b, at, k)
                if FAULT == "prefix-pages-assumed-contiguous-in-tile":
                    pages = np.minimum(pages[0] + at // size - n0 // size, len(k) - 1)
                s = logits(qt, tile(k[pages, slots], owner), softcap)
                s = np.where((at >= edge) & (at <= pos + right), s, -np.inf)
                state = update(state, s, tile(v[pages, slots], owner))
            if FAULT == "prefix-accumulator-normalised-early" and fresh:
                state = state[0], state[1], state[2] / np.where(state[1] == 0, F(1), state[1])
            # Stage 2: the new keys, in coordinates of the chunk.
            for n0 in range(0, min(fresh, m0 + m + right), BN):
                at = np.arange(n0, min(n0 + BN, fresh))
                cap = None if FAULT == "softcap-skipped-on-new-keys" else softcap
                s = logits(qt, tile(k_new[q0 + at], new_owner), cap)
                limit = (pos if FAULT == "new-keys-causal-uses-absolute-row" else rows) + right
                floor = rows - left + (FAULT == "new-keys-window-one-short" and left > 0)
                s = np.where((at >= floor) & (at <= limit), s, -np.inf)
                state = update(state, s, tile(v_new[q0 + at], new_owner))
            top, total, acc = state
            safe = np.where(total == 0, F(1), total)
            out[q0 + m0 : q0 + m0 + m] = (acc / safe).transpose(1, 0, 2)
            l0 = q0 if FAULT == "lse-store-lacks-block-offset" else q0 + m0
            lse[:, l0 : l0 + m] = (top + np.log(safe))[..., 0]
        if fresh:
            store(k, v, k_new, v_new, page_table, b, q0, count, cached)
    return (out, lse) if return_lse else out
