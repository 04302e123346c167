"""Fused RoPE on Q and K from a cos/sin cache, with positions, partial rotation and a backward pass."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")
F = np.float32
BLOCK_T, BLOCK_H = 16, 4


def fetch(table, at):
    flat = np.ascontiguousarray(table).reshape(-1)
    return flat[np.clip(at, 0, len(flat) - 1)].astype(F)[:, None, :]


def launch(q, k, cos, sin, positions, rotary_dim, interleaved, conjugate):
    batch, length, _, dim = q.shape
    half = rotary_dim // 2
    pair = np.arange(half)
    if FAULT == "bwd-pairing-flag-not-passed" and conjugate:
        interleaved = False
    if interleaved:
        first, second = 2 * pair, 2 * pair + 1
    else:
        first, second = pair, pair + (dim // 2 if FAULT == "partner-offset-from-head-dim" else half)
    column = first % half if FAULT == "interleaved-table-indexed-by-channel" else pair
    pitch = dim // 2 if FAULT == "table-row-pitch-from-head-dim" else half
    where = np.ascontiguousarray(positions).reshape(-1)
    sources = [np.ascontiguousarray(x).reshape(batch * length, x.shape[2], dim) for x in (q, k)]
    results = [x.copy() for x in sources]
    if FAULT == "bwd-pass-through-channels-zeroed" and conjugate:
        results = [np.zeros_like(x) for x in sources]
    for t0 in range(0, batch * length, BLOCK_T):
        t = slice(t0, min(t0 + BLOCK_T, batch * length))
        token = np.arange(t.start, t.stop)
        pos = where[token % length if FAULT == "positions-batch-stride-dropped" else token]
        if FAULT == "positions-assumed-consecutive-in-block":
            start = np.maximum(t0, token // length * length)
            pos = where[start] + token - start
        if FAULT == "position-narrowed-to-16-bits":
            pos = pos.astype(np.uint16).astype(np.int64)
        at = pos[:, None] * pitch + column
        c, forward_sine = fetch(cos, at), fetch(sin, at)
        for is_k, (x, y) in enumerate(zip(sources, results, strict=True)):
            flip = conjugate and not (FAULT == "bwd-sine-not-negated-for-k" and is_k)
            s = -forward_sine if flip else forward_sine
            heads = x.shape[1]
            if FAULT == "q-head-loop-bounded-by-kv-heads":
                heads = k.shape[2]
            for h0 in range(0, heads, BLOCK_H):
                h = slice(h0, min(h0 + BLOCK_H, heads))
                a, b = x[t, h][..., first].astype(F), x[t, h][..., second].astype(F)
                y[t, h, first] = a * c - b * s
                if FAULT == "second-half-uses-rotated-first":
                    a = y[t, h][..., first].astype(F)
                live = slice(None)
                if FAULT == "second-half-store-covers-power-of-two":
                    live = slice(1 << (half.bit_length() - 1))
                y[t, h, second[live]] = (b * c + a * s)[..., live]
    return results[0].reshape(q.shape), results[1].reshape(k.shape)


def backward(dq, dk, *, cos, sin, positions, rotary_dim, interleaved):
    return launch(dq, dk, cos, sin, positions, rotary_dim, interleaved, True)


@attncheck.rope(
    "numpy",
    dtypes=["bf16", "fp16"],
    table_dtypes=["fp32"],
    head_dims=[16, 32, 64, 80, 96, 128],
    layout="bshd",
    backward=backward,
    where=["q_len<=512"],
)
def kernel(q, k, *, cos, sin, positions, rotary_dim, interleaved):
    return launch(q, k, cos, sin, positions, rotary_dim, interleaved, False)
