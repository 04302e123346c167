"""Prefill of packed new tokens over a paged prefix, which also appends the new keys to the cache."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N = 32, 32
F32 = np.float32


class Softmax:
    """The running state of a query tile, which the prefix stage hands on to the new keys."""

    def __init__(self, shape, dtype):
        self.dtype = dtype
        self.max = np.full((*shape[:2], 1), -np.inf, F32)
        self.sum, self.acc = np.zeros_like(self.max), np.zeros(shape, F32)

    def update(self, s, v):
        new_max = np.maximum(self.max, s.max(-1, keepdims=True))
        base = np.where(np.isinf(new_max), 0, new_max)
        p, alpha = np.exp(s - base), np.exp(self.max - base)
        self.sum = self.sum * alpha + p.sum(-1, keepdims=True)
        self.acc = self.acc * alpha + p.astype(self.dtype).astype(F32) @ v
        self.max = new_max

    def finish(self):
        total = np.where(self.sum == 0, 1, self.sum)
        log_sum = np.log2(total) if FAULT == "lse-adds-log2-of-row-sum" else np.log(total)
        return self.acc / total, (self.max + log_sum)[..., 0]


def per_head(tile, group):
    """Turns [keys, Hkv, D] into float32 [H, keys, D]."""
    return np.repeat(tile.astype(F32).swapaxes(0, 1), group, axis=0)


def scores(q, k, distance, scale, softcap, alibi_slopes):
    s = (q @ k.swapaxes(1, 2)) * F32(scale)
    if softcap:
        s = F32(softcap) * np.tanh(s / F32(softcap))
    if alibi_slopes is not None:
        s = s - alibi_slopes[:, None, None] * np.abs(distance).astype(F32)
    return s


def visible(distance, causal, window):
    left, right = window or (None, None)
    keep = distance >= 0 if causal else np.ones(distance.shape, bool)
    if left is not None:
        keep &= distance <= left
    if right is not None:
        keep &= -distance <= right
    return keep


def append(pool, new, pages, cached):
    page_size, index = pool.shape[1], np.arange(len(new))
    slots = index if FAULT == "append-slot-ignores-partial-page" else cached + index
    pool[pages[(cached + index) // page_size], slots % page_size] = new


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64],
    q_lengths=range(1, 161),
    kv_lengths=range(1, 449),
    page_sizes=[1, 4, 16],
    layout="bshd",
    gqa=True,
    causal_align="per-sequence",
    appends=True,
    where=["q_len<=kv_len"],
)
def kernel(
    q, k, v, *, cu_seqlens_q, page_table, kv_lens, k_new, v_new,
    scale, causal, window, softcap, alibi_slopes, return_lse,
):  # fmt: skip
    (total, heads, _), (_, page_size, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    out, lse = np.zeros(q.shape, q.dtype), np.zeros((heads, total), F32)
    appends = []

    for b, pages in enumerate(page_table):
        q0, q1, length = int(cu_seqlens_q[b]), int(cu_seqlens_q[b + 1]), int(kv_lens[b])
        # Without new keys, the caller has already written the whole sequence to the cache.
        fresh = 0 if k_new is None else q1 - q0
        cached = length - fresh
        prefix = cached // page_size * page_size if fresh and FAULT == "prefix-whole-pages-only" else cached

        for m0 in range(0, q1 - q0, BLOCK_M):
            rows = np.arange(m0, min(m0 + BLOCK_M, q1 - q0))
            pos = rows + length - (q1 - q0)
            qt = q[q0 + rows].astype(F32).swapaxes(0, 1)
            state = Softmax(qt.shape, q.dtype)

            for n0 in range(0, prefix, BLOCK_N):
                cols = np.arange(n0, min(n0 + BLOCK_N, prefix))
                distance = pos[:, None] - cols[None, :]
                keep = visible(distance, causal, window)
                if not keep.any():
                    continue
                where = pages[cols // page_size], cols % page_size
                cap = None if FAULT == "softcap-skips-cached-keys" else softcap
                s = scores(qt, per_head(k[where], group), distance, scale, cap, alibi_slopes)
                state.update(np.where(keep, s, -np.inf), per_head(v[where], group))

            # The new keys are contiguous, so this stage needs no table.
            new0 = 0 if FAULT == "new-values-read-from-batch-start" else q0
            for n0 in range(0, min(fresh, rows[-1] + 1) if causal else fresh, BLOCK_N):
                cols = np.arange(n0, min(n0 + BLOCK_N, fresh))
                distance = rows[:, None] - cols[None, :]
                keep = visible(distance, causal, window)
                if causal and FAULT == "new-keys-exclude-diagonal":
                    keep &= distance > 0
                if FAULT == "alibi-new-keys-count-from-zero":
                    distance = pos[:, None] - cols[None, :]
                s = scores(qt, per_head(k_new[q0 + cols], group), distance, scale, softcap, alibi_slopes)
                state.update(np.where(keep, s, -np.inf), per_head(v_new[new0 + cols], group))

            tile, lse[:, q0 + rows] = state.finish()
            out[q0 + rows] = tile.swapaxes(0, 1)
        if fresh:
            appends.append((slice(q0, q1), pages, cached))

    # The cache is written by a second launch, once every read of it is done.
    for tokens, pages, cached in appends:
        append(k, k_new[tokens], pages, cached)
        append(v, v_new[tokens], pages, cached)
    return (out, lse) if return_lse else out
