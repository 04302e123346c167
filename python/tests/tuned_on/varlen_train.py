"""Packed varlen attention with ALiBi and its own V width; backward in Delta, dK/dV and dQ passes."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")
F = np.float32
BM, BN = 32, 64


def load(x, start, idx, heads):
    return x[np.clip(start + idx, 0, len(x) - 1)][:, heads].astype(F).swapaxes(0, 1)


def sequences(cu_q, cu_k):
    for b in range(len(cu_q) - 1):
        yield b, int(cu_q[b]), int(cu_q[b + 1] - cu_q[b]), int(cu_k[b]), int(cu_k[b + 1] - cu_k[b])


def band(causal, window):
    left, right = (1 << 40 if side is None else side for side in window or (None, None))
    if FAULT == "window-side-zero-means-open":
        left, right = left or 1 << 40, right or 1 << 40
    return left, min(right, 0) if causal else right


def scores(qt, kt, pos, cols, scale, sides, slopes, alibi_shift=0):
    s, gap = (qt @ kt.swapaxes(1, 2)) * F(scale), pos[:, None] - cols
    if slopes is not None:
        s -= slopes[:, None, None] * np.abs(gap + alibi_shift).astype(F)
    return np.where((gap <= sides[0]) & (-gap <= sides[1]), s, F(-np.inf))


def padded(start, b, tile=BM):
    return (start + b * tile) // tile * tile


@np.errstate(all="ignore")
def backward(
    do,
    q,
    k,
    v,
    out,
    lse,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_q_len,
    max_kv_len,
    scale,
    causal,
    window,
    alibi_slopes,
):
    nh, nkv, sides = q.shape[1], k.shape[1], band(causal, window)
    hs, seqs = np.arange(nh), list(sequences(cu_seqlens_q, cu_seqlens_k))
    kvh = hs // (nh // nkv)
    dq, dk, dv = (np.zeros(x.shape, F) for x in (q, k, v))
    delta = np.zeros((nh, len(q) + (len(seqs) + 1) * 128), F)
    for b, q0, lq, _, _ in seqs:
        at = padded(q0, b, 128 if FAULT == "delta-offset-padded-to-other-tile" else BM)
        delta[:, at : at + lq] = (out[q0 : q0 + lq].astype(F) * do[q0 : q0 + lq].astype(F)).sum(-1).T

    def tile(seq, m0, n0, heads, width=None, slopes=alibi_slopes):
        b, q0, lq, k0, lk = seq
        rows, cols = np.arange(m0, min(m0 + BM, lq)), np.arange(n0, min(n0 + BN, lk))
        qt, dot = load(q, q0, rows, hs), load(do, q0, rows, hs)
        kt, vt = load(k, k0, cols, heads), load(v, k0, cols, heads)
        s = scores(qt, kt, rows + lk - lq, cols, scale, sides, slopes)
        row_lse = lse[:, (0 if FAULT == "backward-lse-without-sequence-start" else q0) + rows, None]
        p = np.where((s == -np.inf) | np.isinf(row_lse), F(0), np.exp(s - row_lse))
        dp = dot[..., :width] @ vt[..., :width].swapaxes(1, 2)
        return p, p * (dp - delta[:, padded(q0, b) + rows, None]), qt, kt, dot

    owner = np.minimum(hs // nkv, nkv - 1) if FAULT == "dkdv-head-divided-by-kv-heads" else kvh
    grid = max_q_len if FAULT == "dkdv-grid-from-max-q-len" else max_kv_len
    for seq in seqs:
        _, q0, lq, k0, lk = seq
        for n0 in range(0, min(grid, lk), BN):
            n1 = min(n0 + BN, lk)
            for m0 in range(max(0, n0 - lk + lq - sides[1]) // BM * BM, min(lq, n1 - lk + lq + sides[0]), BM):
                p, ds, qt, _, dot = tile(seq, m0, n0, owner)
                dk_part, dv_part = ds.swapaxes(1, 2) @ qt * F(scale), p.swapaxes(1, 2) @ dot
                for h in hs:
                    dk[k0 + n0 : k0 + n1, owner[h]] += dk_part[h]
                    dv[k0 + n0 : k0 + n1, owner[h]] += dv_part[h]
        width = q.shape[2] if FAULT == "dq-pass-masks-v-by-qk-dim" else None
        slopes = None if FAULT == "dq-pass-omits-alibi" else alibi_slopes
        for m0 in range(0, min(max_q_len, lq), BM):
            m1 = min(m0 + BM, lq)
            for n0 in range(max(0, m0 + lk - lq - sides[0]) // BN * BN, min(lk, m1 + lk - lq + sides[1]), BN):
                _, ds, _, kt, _ = tile(seq, m0, n0, kvh, width, slopes)
                dq[q0 + m0 : q0 + m1] += (ds @ kt * F(scale)).swapaxes(0, 1)
    return tuple(x.astype(q.dtype) for x in (dq, dk, dv))


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[16, 32, 48],
    v_head_dims=[16, 32, 64],
    layout="bshd",
    q_lengths=range(1, 201),
    kv_lengths=range(1, 261),
    gqa=True,
    cross=True,
    causal_align="per-sequence",
    empty_lse="-inf",
    backward=backward,
)
def kernel(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_q_len,
    max_kv_len,
    scale,
    causal,
    window,
    alibi_slopes,
    return_lse,
):
    (tokens, nh, _), sides = q.shape, band(causal, window)
    hs = np.arange(nh)
    kvh = hs // (nh // k.shape[1])
    out, lse = np.zeros((tokens, nh, v.shape[2]), q.dtype), np.zeros((nh, tokens), F)
    with np.errstate(all="ignore"):
        for b, q0, lq, k0, lk in sequences(cu_seqlens_q, cu_seqlens_k):
            shift = max_kv_len - max_q_len - (lk - lq) if FAULT == "alibi-diagonal-from-max-lengths" else 0
            for m0 in range(0, min(max_q_len, lq), BM):
                rows = np.arange(m0, min(m0 + BM, lq))
                pos = rows + lk - lq
                lo, hi = max(0, pos[0] - sides[0]) // BN * BN, min(lk, pos[-1] + sides[1] + 1)
                if lo >= hi:
                    at = hs[:, None] * tokens + q0 + rows
                    if FAULT == "early-exit-lse-in-padded-layout":
                        at = np.minimum((b * nh + hs[:, None]) * max_q_len + rows, lse.size - 1)
                    lse.reshape(-1)[at] = -np.inf
                    continue
                qt, m = load(q, q0, rows, hs), np.full((nh, len(rows), 1), -np.inf, F)
                total, acc = np.zeros_like(m), np.zeros((nh, len(rows), v.shape[2]), F)
                for n0 in reversed(range(lo, hi, BN)):
                    cols = np.arange(n0, min(n0 + BN, lk))
                    s = scores(qt, load(k, k0, cols, kvh), pos, cols, scale, sides, alibi_slopes, shift)
                    new = np.maximum(m, s.max(-1, keepdims=True))
                    safe = np.where(new == -np.inf, F(0), new)
                    p, alpha = np.exp(s - safe), np.exp(m - safe)
                    total = total * alpha + p.sum(-1, keepdims=True)
                    acc = acc * alpha + p.astype(q.dtype).astype(F) @ load(v, k0, cols, kvh)
                    m = new
                out[q0 + rows] = (acc / np.where(total == 0, F(1), total)).swapaxes(0, 1)
                lse[:, q0 + rows] = (m + np.log(total))[..., 0]
    return (out, lse) if return_lse else out
