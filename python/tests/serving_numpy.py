"""Serving kernels in plain NumPy, as a user would write them."""

import numpy as np

import attncheck

SMALL = {"dtypes": ["bf16", "fp16"], "head_dims": [8, 16], "gqa": True, "causal_align": "per-sequence"}


def attend(q, k, v, causal=False, window=None, seen=None):
    """One sequence, as [tokens, H, D]. Returns out and LSE."""
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.astype(np.float32).swapaxes(0, 1) for x in (q, k, v))
    i, j = np.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1], np.arange(k.shape[1])
    seen = np.ones((len(i), len(j)), bool) if seen is None else seen
    left, right = window or (None, None)
    seen = (
        seen & ((j <= i) | (not causal)) & (left is None or j >= i - left) & (right is None or j <= i + right)
    )
    k, v = (np.where(seen.any(0)[:, None], x, 0).repeat(group, 0) for x in (k, v))
    scores = np.where(seen, q @ k.swapaxes(1, 2) * np.float32(q.shape[2] ** -0.5), -np.inf)
    top = scores.max(-1, keepdims=True, initial=-1e30)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return (weights @ v / np.maximum(total, 1e-30)).swapaxes(0, 1), (top + np.log(total))[..., 0]


def keys_of(pool, row, length):
    size = pool.shape[1]
    return pool[row[: -(-length // size)]].reshape(-1, *pool.shape[2:])[:length]


def paged_with(gather, **declared):
    @attncheck.attention("numpy", layout="bshd", page_sizes=[1, 4, 16], strided="outer", **SMALL, **declared)
    def paged(q, k, v, *, cu_seqlens_q, page_table, kv_lens, causal, window, return_lse):
        out, lse = np.zeros((*q.shape[:2], v.shape[3]), q.dtype), np.zeros(q.shape[1::-1], np.float32)
        for b, length in enumerate(kv_lens):
            own = slice(*cu_seqlens_q[b : b + 2])
            keys, values = (gather(pool, page_table[b], length) for pool in (k, v))
            out[own], lse[:, own] = attend(q[own], keys, values, causal, window)
        return (out, lse) if return_lse else out

    return paged


paged = paged_with(keys_of, unused_keys="any", unused_entries="any")
converts_its_pool = paged_with(lambda pool, row, length: keys_of(pool.astype(np.float32), row, length))
reads_tails = paged_with(
    lambda pool, row, length: keys_of(pool, row, -(-length // pool.shape[1]) * pool.shape[1])
)
narrow_ids = paged_with(lambda pool, row, length: keys_of(pool, row.astype(np.uint16), length))
consecutive = paged_with(
    lambda pool, row, length: keys_of(pool, (row[0] + np.arange(len(row))) % len(pool), length)
)


@attncheck.attention("numpy", **SMALL)
def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_q_len, causal):
    assert max_q_len >= np.diff(cu_seqlens_q).max()
    out = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
    for b in range(len(cu_seqlens_q) - 1):
        own, keys = slice(*cu_seqlens_q[b : b + 2]), slice(*cu_seqlens_k[b : b + 2])
        out[own] = attend(q[own], k[keys], v[keys], causal)[0]
    return out


def real(stored, scale):
    return stored.astype(np.float32) * (1 if scale is None else scale[..., None])


@attncheck.attention(
    "numpy",
    layout="bshd",
    kv_dtypes=["same", "e4m3", "int8"],
    scales=["tensor", "head", "token"],
    page_sizes=[1],
    **SMALL,
)
def extend(q, k, v, *, cu_seqlens_q, kv_indptr, kv_indices, k_new, v_new, k_scale, v_scale, causal):
    out = np.zeros((*q.shape[:2], v.shape[3]), q.dtype)
    for b in range(len(kv_indptr) - 1):
        own, slots = slice(*cu_seqlens_q[b : b + 2]), kv_indices[slice(*kv_indptr[b : b + 2])]
        keys, values = (
            real(pool[slots, 0], scale[slots, 0] if np.ndim(scale) == 3 else scale)
            for pool, scale in ((k, k_scale), (v, v_scale))
        )
        if k_new is not None:
            keys, values = (
                np.concatenate([old, real(new[own], None)]) for old, new in ((keys, k_new), (values, v_new))
            )
        out[own] = attend(q[own], keys, values, causal)[0]
    return out


@attncheck.attention("numpy", layout="bshd", v_in_k=True, v_head_dims=[4, 8], page_sizes=[8], **SMALL)
def sparse_mla(q, k, v, *, key_indices):
    assert np.shares_memory(k[0], v[0])
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for token, slots in enumerate(key_indices):
        b, i = divmod(token, q.shape[1])
        keys = k[slots[slots >= 0] // 8, slots[slots >= 0] % 8]
        out[b, i] = attend(q[b, i : i + 1], keys, keys[..., : v.shape[3]])[0]
    return out


def appending_at(offset):
    @attncheck.attention("numpy", layout="bshd", appends=True, graph=True, **SMALL)
    def appending(q, k, v, *, kv_lens, k_new, v_new, causal):
        out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
        for b in range(len(q)):
            length = k.shape[1] if kv_lens is None else kv_lens[b]
            keys, values = k[b, :length].copy(), v[b, :length].copy()
            if k_new is not None:
                first = length - q.shape[1]
                keys[first:], values[first:] = k_new[b], v_new[b]
                k[b, first + offset : length], v[b, first:length] = k_new[b, offset:], v_new[b]
            out[b] = attend(q[b], keys, values, causal)[0]
        return out

    return appending


appending, appends_late = appending_at(0), appending_at(1)
