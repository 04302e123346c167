"""Dense training attention in the style of FlashAttention-2, with a recomputing backward pass."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N, BLOCK_D = 64, 32, 64
F32 = np.float32
LOG2E, LN2 = F32(np.log2(np.e)), F32(np.log(2))


def dot(a, b, dtype):
    """Tensor cores take operands of the input type, and accumulate in float32."""
    return a.astype(dtype).astype(F32) @ b


def reach(causal, window):
    """Causality is a window whose right side is 0, so one mask serves both."""
    left, right = (2**40 if side is None else side for side in window or (None, None))
    return left, min(right, 0) if causal else right


def head_slopes(alibi_slopes, heads, group):
    if alibi_slopes is None:
        return None
    index = np.arange(heads)
    if FAULT == "alibi-slope-of-kv-head":
        index //= group
    return alibi_slopes[index][:, None, None]


def tile_scores(q, k, pos, cols, scale, softcap, slopes, left, right):
    """Returns the masked scores in base 2, and the tanh that the cap's derivative needs."""
    s, tanh = (q @ k.swapaxes(-1, -2)) * F32(scale), None
    if softcap:
        cap = F32(softcap) * LN2 if FAULT == "softcap-in-log2-units" else F32(softcap)
        tanh = np.tanh(s / cap)
        s = cap * tanh
    ahead = cols[None, :] - pos[:, None]
    if slopes is not None:
        s = s - slopes * np.abs(ahead).astype(F32)
    return np.where((ahead >= -left) & (ahead <= right), s * LOG2E, -np.inf), tanh


def backward(do, q, k, v, out, lse, *, scale, causal, window, softcap, alibi_slopes):
    dtype, (batch, heads, sq, dim), (_, kv_heads, sk, _) = q.dtype, q.shape, k.shape
    group, shift = heads // kv_heads, sk - sq
    left, right = reach(causal, window)
    slopes = head_slopes(alibi_slopes, heads, group)
    q, do = q.astype(F32), do.astype(F32)
    k, v = (np.repeat(x.astype(F32), group, axis=1) for x in (k, v))

    channels = BLOCK_D if FAULT == "delta-over-first-channel-block" else dim
    delta = (do * out.astype(F32))[..., :channels].sum(-1, keepdims=True)
    # An infinite LSE gives an empty row weights of 0 rather than NaN.
    lse2 = np.where(np.isinf(lse), np.inf, lse * LOG2E)[..., None]

    dq, dk, dv = (np.zeros(x.shape, F32) for x in (q, k, v))
    for n0 in range(0, sk, BLOCK_N):
        n1 = min(n0 + BLOCK_N, sk)
        kt, vt = k[:, :, n0:n1], v[:, :, n0:n1]
        first = n0 - right if FAULT == "backward-first-query-ignores-shift" else n0 - right - shift
        for m0 in range(max(first, 0) // BLOCK_M * BLOCK_M, min(sq, n1 + left - shift), BLOCK_M):
            m1 = min(m0 + BLOCK_M, sq)
            qt, grad = q[:, :, m0:m1], do[:, :, m0:m1]
            pos = np.arange(m0, m1) + shift
            s, tanh = tile_scores(qt, kt, pos, np.arange(n0, n1), scale, softcap, slopes, left, right)
            p = np.exp2(s - lse2[:, :, m0:m1])
            ds = p * (grad @ vt.swapaxes(-1, -2) - delta[:, :, m0:m1])
            if softcap:
                ds *= 1 - tanh if FAULT == "softcap-derivative-not-squared" else 1 - tanh * tanh
            dv[:, :, n0:n1] += dot(p.swapaxes(-1, -2), grad, dtype)
            dk[:, :, n0:n1] += dot(ds.swapaxes(-1, -2), qt, dtype)
            dq[:, :, m0:m1] += dot(ds, kt, dtype)

    dq *= F32(scale)
    dk *= F32(scale) * LOG2E if FAULT == "dk-scaled-by-log2-scale" else F32(scale)
    # Each query head has its own partial dK and dV, so that no atomics are needed.
    dk, dv = (x.reshape(batch, kv_heads, group, sk, dim) for x in (dk, dv))
    dk, dv = (x.mean(2) if FAULT == "group-gradients-averaged" else x.sum(2) for x in (dk, dv))
    return dq.astype(dtype), dk.astype(dtype), dv.astype(dtype)


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64, 96, 128],
    q_lengths=range(1, 321),
    kv_lengths=range(1, 321),
    gqa=True,
    cross=True,
    causal_align="bottom-right",
    backward=backward,
)
def kernel(q, k, v, *, scale, causal, window, softcap, alibi_slopes, return_lse):
    dtype, (batch, heads, sq, _), (_, kv_heads, sk, _) = q.dtype, q.shape, k.shape
    group, shift = heads // kv_heads, sk - sq
    left, right = reach(causal, window)
    slopes = head_slopes(alibi_slopes, heads, group)
    k, v = (np.repeat(x.astype(F32), group, axis=1) for x in (k, v))
    out, lse = np.zeros(q.shape, dtype), np.zeros((batch, heads, sq), F32)

    for m0 in range(0, sq, BLOCK_M):
        m1 = min(m0 + BLOCK_M, sq)
        qt, pos = q[:, :, m0:m1].astype(F32), np.arange(m0, m1) + shift
        row_max = np.full((batch, heads, m1 - m0, 1), -np.inf, F32)
        row_sum, acc = np.zeros_like(row_max), np.zeros_like(qt)

        # Key tiles that no row of this tile can see are never loaded.
        first = (pos[-1] if FAULT == "window-start-from-last-row" else pos[0]) - left
        for n0 in range(max(first, 0) // BLOCK_N * BLOCK_N, min(sk, pos[-1] + right + 1), BLOCK_N):
            n1 = min(n0 + BLOCK_N, sk)
            cols = np.arange(n0, n1)
            s, _ = tile_scores(qt, k[:, :, n0:n1], pos, cols, scale, softcap, slopes, left, right)
            new_max = np.maximum(row_max, s.max(-1, keepdims=True))
            base = np.where(np.isinf(new_max), 0, new_max)
            p, alpha = np.exp2(s - base), np.exp2(row_max - base)
            if FAULT != "row-sum-not-rescaled":
                row_sum *= alpha
            row_sum += p.sum(-1, keepdims=True)
            acc = acc * alpha + dot(p, v[:, :, n0:n1], dtype)
            row_max = new_max

        row_sum = np.where(row_sum == 0, 1, row_sum)
        out[:, :, m0:m1] = acc / row_sum
        lse[:, :, m0:m1] = (row_max * LN2 + np.log(row_sum))[..., 0]
    return (out, lse) if return_lse else out
