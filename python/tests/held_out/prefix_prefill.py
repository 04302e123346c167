"""Chunked prefill over a paged FP8 prefix and packed new keys, after vLLM's context attention."""

import os

import ml_dtypes
import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M = 64
BLOCK_N = 32


def load_context(pool, scale, table, tile, context, dtype, masked=True):
    """Return one tile of cached keys or values as [Hkv, BLOCK_N, D], dequantised to the input type."""
    page_size = pool.shape[1]
    positions = tile + np.arange(BLOCK_N)
    # Lanes past the context stay on its last page, since later table entries may be anything.
    entries = np.minimum(positions, context - 1) // page_size
    if FAULT == "one-page-lookup-per-tile":
        entries = np.full(BLOCK_N, tile // page_size)
    rows = pool[table[entries], positions % page_size].astype(np.float32)
    if masked:
        rows[positions >= context] = 0
    if scale is not None:
        rows = (rows * scale).astype(dtype).astype(np.float32)
    return rows.transpose(1, 0, 2)


def load_packed(x, base, tile, count, size):
    """Return one tile of a packed sequence as [heads, size, D], zero past its end."""
    rows = np.zeros((size, *x.shape[1:]), np.float32)
    valid = min(size, count - tile)
    rows[:valid] = x[base + tile : base + tile + valid]
    return rows.transpose(1, 0, 2)


def append(pool, scale, table, context, new):
    page_size = pool.shape[1]
    tokens = np.arange(len(new))
    entries, slots = np.divmod(context + tokens, page_size)
    if FAULT == "append-page-without-carry":
        entries = context // page_size + tokens // page_size
    values = new.astype(np.float32)
    if scale is not None:
        values = values / scale
    # A plain cast to FP8 overflows to NaN or infinity.
    if pool.dtype != new.dtype and FAULT != "append-does-not-saturate":
        limit = float(ml_dtypes.finfo(pool.dtype).max)
        values = np.clip(values, -limit, limit)
    pool[table[entries], slots] = values.astype(pool.dtype)


class QueryBlock:
    """The online softmax of one block of queries, for all heads, shaped [Hkv, group, BLOCK_M, ...]."""

    def __init__(self, q, kv_heads, dtype, scale, slopes, left):
        self.q = q.reshape(kv_heads, -1, *q.shape[1:])
        self.dtype, self.scale, self.left = dtype, np.float32(scale), left
        self.slopes = None if slopes is None else slopes.reshape(kv_heads, -1, 1, 1)
        self.top = np.full(self.q.shape[:3], -np.inf, np.float32)
        self.total = np.zeros(self.q.shape[:3], np.float32)
        self.acc = np.zeros(self.q.shape, np.float32)

    def update(self, keys, values, visible, distance, alibi_distance):
        s = (self.q @ keys[:, None].swapaxes(2, 3)) * self.scale
        if self.slopes is not None:
            s -= self.slopes * alibi_distance.astype(np.float32)
        if self.left is not None:
            visible = visible & (distance <= self.left)
        s = np.where(visible, s, np.float32(-np.inf))
        top = np.maximum(self.top, s.max(3))
        # Under a window, the later rows of a block can see nothing in its first tiles.
        shift = top if FAULT == "hidden-tile-unguarded" else np.where(np.isneginf(top), np.float32(0), top)
        alpha = np.exp(self.top - shift)
        p = np.exp(s - shift[..., None])
        self.total = self.total * alpha + p.sum(3)
        self.acc = self.acc * alpha[..., None] + p.astype(self.dtype).astype(np.float32) @ values[:, None]
        self.top = top

    def finish(self, rows):
        out = self.acc[:, :, :rows] / self.total[:, :, :rows, None]
        return out.reshape(-1, *out.shape[2:]).transpose(1, 0, 2)


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64, 128],
    layout="bshd",
    gqa=True,
    causal_align="per-sequence",
    page_sizes=[16, 32, 48, 128],
    kv_dtypes=["same", "e4m3", "e5m2"],
    unused_keys="any",
    unused_entries="any",
    appends=True,
    where=["causal=true", "new_keys=true", "q_len<=kv_len"],
)
def kernel(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    max_q_len,
    page_table,
    kv_lens,
    k_new,
    v_new,
    scale,
    causal,
    window,
    alibi_slopes,
    k_scale,
    v_scale,
):
    if not causal or k_new is None:
        raise attncheck.Unsupported("prefill is causal, and brings its own keys")
    left = None if window is None else window[0]
    context_v_scale = k_scale if FAULT == "v-dequantised-with-k-scale" else v_scale
    mask_v = FAULT != "context-v-load-unmasked"
    out = np.zeros_like(q)
    for b, table in enumerate(page_table):
        base = int(cu_seqlens_q[b])
        count = int(cu_seqlens_q[b + 1]) - base
        context = int(kv_lens[b]) - count
        # The grid is sized for the longest sequence; the spare blocks of the others exit at once.
        for start in range(0, max_q_len, BLOCK_M):
            if start >= count:
                break
            queries = load_packed(q, base, start, count, BLOCK_M)
            block = QueryBlock(queries, k.shape[2], q.dtype, scale, alibi_slopes, left)
            rows = start + np.arange(BLOCK_M)[:, None]
            valid = min(BLOCK_M, count - start)

            # The prefix precedes every query, so it needs no causal mask. Tiles before the window of
            # the block's first row are skipped.
            anchor = start + valid - 1 if FAULT == "tile-skip-from-last-row" else start
            first = 0 if left is None else max(context + anchor - left, 0) // BLOCK_N * BLOCK_N
            for tile in range(first, context, BLOCK_N):
                columns = tile + np.arange(BLOCK_N)
                keys = load_context(k, k_scale, table, tile, context, q.dtype)
                values = load_context(v, context_v_scale, table, tile, context, q.dtype, mask_v)
                # Pages before the window may have been freed, and a zero weight does not hide a NaN.
                if left is not None:
                    values[:, columns < context + start - left] = 0
                distance = context + rows - columns
                block.update(keys, values, columns < context, distance, distance)

            # The chunk itself is read from the projections, up to the diagonal.
            end = start + (BLOCK_N if FAULT == "diagonal-bound-uses-key-tile" else BLOCK_M)
            for tile in range(0, min(end, count), BLOCK_N):
                columns = tile + np.arange(BLOCK_N)
                keys, values = (load_packed(x, base, tile, count, BLOCK_N) for x in (k_new, v_new))
                distance = rows - columns
                alibi_distance = distance + context if FAULT == "alibi-key-position-restarts" else distance
                block.update(keys, values, (distance >= 0) & (columns < count), distance, alibi_distance)
            out[base + start : base + start + valid] = block.finish(valid)

        append(k, k_scale, table, context, k_new[base : base + count])
        append(v, v_scale, table, context, v_new[base : base + count])
    return out
