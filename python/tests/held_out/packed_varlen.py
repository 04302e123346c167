"""Attention over packed sequences of varying length, with a backward pass."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N = 32, 64
F32 = np.float32


def load(x, start, offsets, limit, heads):
    """Loads a [heads, tokens, D] tile by address, with zeros in the lanes at or past the limit."""
    _, width, dim = x.shape
    rows = (start + offsets)[None, :] * width + heads[:, None]
    tile = x.reshape(-1, dim).take(rows, axis=0, mode="clip").astype(F32)
    return np.where((offsets < limit)[None, :, None], tile, 0)


def dot(a, b, dtype):
    """Tensor cores take operands of the input type, and accumulate in float32."""
    return a.astype(dtype).astype(F32) @ b


def sequences(cu_seqlens_q, cu_seqlens_k):
    for b in range(len(cu_seqlens_q) - 1):
        q0, k0 = int(cu_seqlens_q[b]), int(cu_seqlens_k[b])
        q_len, k_len = int(cu_seqlens_q[b + 1]) - q0, int(cu_seqlens_k[b + 1]) - k0
        if q_len and k_len:
            yield q0, q_len, q0 if FAULT == "keys-start-at-query-offset" else k0, k_len


def kv_head_of(heads, kv_heads):
    if FAULT == "kv-head-by-modulo":
        return np.arange(heads) % kv_heads
    return np.arange(heads) // (heads // kv_heads)


def visible(pos, cols, limit, causal, window):
    ahead = cols[None, :] - pos[:, None]
    left, right = window or (None, None)
    keep = np.broadcast_to(cols < limit, ahead.shape)
    if causal:
        keep = keep & (ahead <= 0)
    if left is not None:
        keep = keep & (ahead >= -left)
    if right is not None:
        keep = keep & (ahead <= right)
    return keep


def backward(do, q, k, v, out, lse, *, cu_seqlens_q, cu_seqlens_k, scale, causal, window):
    dtype, q_heads = q.dtype, np.arange(q.shape[1])
    kv_heads = kv_head_of(q.shape[1], k.shape[1])
    dq, dk, dv = (np.zeros(x.shape, F32) for x in (q, k, v))
    delta = (do.astype(F32) * out.astype(F32)).sum(-1).T
    # An infinite LSE gives an empty row weights of 0 rather than NaN.
    lse = np.where(np.isinf(lse), np.inf, lse)

    for q0, q_len, k0, k_len in sequences(cu_seqlens_q, cu_seqlens_k):
        for n0 in range(0, k_len, BLOCK_N):
            cols = np.arange(n0, min(n0 + BLOCK_N, k_len))
            kt, vt = (load(x, k0, cols, k_len, kv_heads) for x in (k, v))
            dk_acc, dv_acc = np.zeros_like(kt), np.zeros_like(vt)
            for m0 in range(0, q_len, BLOCK_M):
                rows = np.arange(m0, min(m0 + BLOCK_M, q_len))
                keep = visible(rows + k_len - q_len, cols, k_len, causal, window)
                if not keep.any():
                    continue
                qt, grad = (load(x, q0, rows, q_len, q_heads) for x in (q, do))
                s = np.where(keep, (qt @ kt.swapaxes(1, 2)) * F32(scale), -np.inf)
                p = np.exp(s - lse[:, q0 + rows, None])
                delta_rows = rows if FAULT == "delta-read-without-sequence-offset" else q0 + rows
                ds = p * (grad @ vt.swapaxes(1, 2) - delta[:, delta_rows, None])
                dv_acc += dot(p.swapaxes(1, 2), grad, dtype)
                dk_acc += dot(ds.swapaxes(1, 2), qt, dtype)
                dq[q0 + rows] += dot(ds, kt, dtype).swapaxes(0, 1)
            # The heads of a group add into one KV head, as atomics would.
            tokens = np.minimum(k0 + cols, len(k) - 1)
            for h, kv_h in enumerate(kv_heads):
                dk[tokens, kv_h] += dk_acc[h]
                dv[tokens, kv_h] += dv_acc[h]
    return (dq * F32(scale)).astype(dtype), (dk * F32(scale)).astype(dtype), dv.astype(dtype)


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64],
    q_lengths=range(1, 257),
    kv_lengths=range(1, 257),
    layout="bshd",
    gqa=True,
    cross=True,
    causal_align="per-sequence",
    backward=backward,
)
def kernel(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len, scale, causal, window, return_lse):
    dtype, (total, heads, dim) = q.dtype, q.shape
    q_heads, kv_heads = np.arange(heads), kv_head_of(heads, k.shape[1])
    out, lse = np.zeros(q.shape, dtype), np.full((heads, total), -np.inf, F32)

    # The grid is sized for the longest sequence, and programs past a shorter one exit at once.
    longest = -(-total // (len(cu_seqlens_q) - 1)) if FAULT == "grid-sized-by-mean-length" else max_q_len
    grid = -(-longest // BLOCK_M)

    for q0, q_len, k0, k_len in sequences(cu_seqlens_q, cu_seqlens_k):
        shift = max_kv_len - max_q_len if FAULT == "diagonal-from-max-lengths" else k_len - q_len
        limit = len(k) - k0 if FAULT == "key-tail-bounded-by-total-tokens" else k_len
        for m0 in range(0, min(grid * BLOCK_M, q_len), BLOCK_M):
            rows = np.arange(m0, min(m0 + BLOCK_M, q_len))
            qt = load(q, q0, rows, q_len, q_heads)
            row_max = np.full((heads, len(rows), 1), -np.inf, F32)
            row_sum, acc = np.zeros_like(row_max), np.zeros((heads, len(rows), dim), F32)

            end = min(k_len, rows[-1] + shift + 1) if causal else k_len
            for n0 in range(0, end, BLOCK_N):
                cols = n0 + np.arange(BLOCK_N)
                kt, vt = (load(x, k0, cols, limit, kv_heads) for x in (k, v))
                keep = visible(rows + shift, cols, limit, causal, window)
                s = np.where(keep, (qt @ kt.swapaxes(1, 2)) * F32(scale), -np.inf)
                tile_max = s.max(-1, keepdims=True)
                new_max = np.maximum(row_max, tile_max)
                base = np.where(np.isinf(new_max), 0, new_max)
                if FAULT == "weights-shifted-by-tile-max":
                    p = np.exp(s - np.where(np.isinf(tile_max), 0, tile_max))
                else:
                    p = np.exp(s - base)
                alpha = np.exp(row_max - base)
                row_sum = row_sum * alpha + p.sum(-1, keepdims=True)
                acc = acc * alpha + dot(p, vt, dtype)
                row_max = new_max

            row_sum = np.where(row_sum == 0, 1, row_sum)
            out[q0 + rows] = (acc / row_sum).swapaxes(0, 1)
            lse[:, q0 + rows] = (row_max + np.log(row_sum))[..., 0]
    return (out, lse) if return_lse else out
