"""Training attention with segments, a prefix, and a learned bias and sinks that get gradients."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N = 32, 32
F32 = np.float32


def dot(a, b, dtype):
    """Tensor cores take operands of the input type, and accumulate in float32."""
    return a.astype(dtype).astype(F32) @ b


def live_tiles(m, length, causal, prefix, segments):
    """Yields the key tiles that a query tile may see, so that the others are never loaded."""
    end = length
    if causal:
        end = m.stop if FAULT == "causal-loop-end-ignores-prefix" else max(m.stop, prefix or 0)
    for n0 in range(0, min(end, length), BLOCK_N):
        n = slice(n0, min(n0 + BLOCK_N, length))
        live = np.ones(1, bool)
        if segments is not None:
            q_ids, k_ids = segments[:, m], segments[:, n]
            if FAULT == "segment-skip-assumes-sorted-ids":
                live = (q_ids[:, 0] <= k_ids[:, -1]) & (k_ids[:, 0] <= q_ids[:, -1])
            else:
                live = (q_ids.min(1) <= k_ids.max(1)) & (k_ids.min(1) <= q_ids.max(1))
        if live.any():
            yield n, live[:, None, None, None]


def tile_scores(q, k, m, n, live, scale, causal, prefix, segments, bias):
    s = q[:, :, m] @ k[:, :, n].swapaxes(-1, -2)
    keep = live
    if bias is None:
        s = s * F32(scale)
    else:
        tile = bias[:, :, m, n].astype(F32)
        keep = keep & (tile != -np.inf)
        tile = np.where(keep, tile, 0)
        s = (s + tile) * F32(scale) if FAULT == "bias-added-before-scale" else s * F32(scale) + tile
    if causal:
        rows, cols = np.arange(m.start, m.stop)[:, None], np.arange(n.start, n.stop)[None, :]
        keep = keep & ((cols <= rows) | (cols < (prefix or 0)))
    if segments is not None:
        keep = keep & (segments[:, None, m, None] == segments[:, None, None, n])
    return np.where(keep, s, -np.inf)


def reduce_to(ds, shape):
    """Sums a tile of dS over the batch rows and heads that share a bias."""
    if shape[0] == 1:
        ds = ds[-1:] if FAULT == "shared-dbias-stored-not-added" else ds.sum(0, keepdims=True)
    return ds.sum(1, keepdims=True) if shape[1] == 1 else ds


def backward(do, q, k, v, out, lse, *, dlse, scale, causal, prefix, segments, bias, sinks):
    dtype, length = q.dtype, q.shape[2]
    q, k, v, do = (x.astype(F32) for x in (q, k, v, do))
    dq, dk, dv = (np.zeros(x.shape, F32) for x in (q, k, v))
    dbias = None if bias is None else np.zeros(bias.shape, F32)
    dsinks = None if sinks is None else np.zeros(sinks.shape, F32)

    # The derivative of LSE by a score is its weight, so dLSE folds into Delta.
    delta = (do * out.astype(F32)).sum(-1, keepdims=True)
    if dlse is not None:
        delta += dlse[..., None] if FAULT == "dlse-added-to-delta" else -dlse[..., None]
    # An infinite LSE gives an empty row weights of 0 rather than NaN.
    lse = np.where(np.isinf(lse), np.inf, lse)[..., None]

    for m0 in range(0, length, BLOCK_M):
        m = slice(m0, min(m0 + BLOCK_M, length))
        for n, live in live_tiles(m, length, causal, prefix, segments):
            p = np.exp(tile_scores(q, k, m, n, live, scale, causal, prefix, segments, bias) - lse[:, :, m])
            ds = p * (do[:, :, m] @ v[:, :, n].swapaxes(-1, -2) - delta[:, :, m])
            dv[:, :, n] += dot(p.swapaxes(-1, -2), do[:, :, m], dtype)
            dk[:, :, n] += dot(ds.swapaxes(-1, -2), q[:, :, m], dtype)
            dq[:, :, m] += dot(ds, k[:, :, n], dtype)
            if bias is not None:
                dbias[:, :, m, n] = reduce_to(ds, bias.shape)
        if sinks is not None:
            part = -(np.exp(sinks[:, None, None] - lse[:, :, m]) * delta[:, :, m]).sum((0, 2, 3))
            dsinks = part if FAULT == "dsinks-keeps-last-query-tile" else dsinks + part

    dq, dk, dv = (x.astype(dtype) for x in (dq * F32(scale), dk * F32(scale), dv))
    return dq, dk, dv, None if bias is None else dbias.astype(bias.dtype), dsinks


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64],
    q_lengths=range(1, 193),
    kv_lengths=range(1, 193),
    backward=backward,
    gradients={"bias", "sinks", "lse"},
)
def kernel(q, k, v, *, scale, causal, prefix, segments, bias, sinks, return_lse):
    dtype, (batch, heads, length, _) = q.dtype, q.shape
    q, k, v = (x.astype(F32) for x in (q, k, v))
    out, lse = np.zeros(q.shape, dtype), np.zeros((batch, heads, length), F32)

    for m0 in range(0, length, BLOCK_M):
        m = slice(m0, min(m0 + BLOCK_M, length))
        row_max = np.full((batch, heads, m.stop - m0, 1), -np.inf, F32)
        row_sum, acc = np.zeros_like(row_max), np.zeros_like(q[:, :, m])
        # A sink is a first key without a value, so it only seeds the running state.
        if sinks is not None:
            row_max[:] = sinks[:, None, None]
            row_sum[:] = np.exp(row_max) if FAULT == "sink-seeds-sum-unshifted" else 1

        for n, live in live_tiles(m, length, causal, prefix, segments):
            s = tile_scores(q, k, m, n, live, scale, causal, prefix, segments, bias)
            new_max = np.maximum(row_max, s.max(-1, keepdims=True))
            base = np.where(np.isinf(new_max), 0, new_max)
            p, alpha = np.exp(s - base), np.exp(row_max - base)
            row_sum = row_sum * alpha + p.sum(-1, keepdims=True)
            acc = acc * alpha + dot(p, v[:, :, n], dtype)
            row_max = new_max

        row_sum = np.where(row_sum == 0, 1, row_sum)
        out[:, :, m] = acc / row_sum
        lse[:, :, m] = (row_max + np.log(row_sum))[..., 0]
    return (out, lse) if return_lse else out
