"""Fused rotary embedding of Q and K from cached tables, with partial rotation and a backward pass."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_T, BLOCK_H = 32, 4
F32 = np.float32


def load_angles(table, positions, half, dim):
    """Reads each token's row of a table by address, as [tokens, 1, R / 2]."""
    stride = dim // 2 if FAULT == "table-stride-from-head-dim" else half
    address = positions[:, None] * stride + np.arange(half)
    return table.reshape(-1).take(address, mode="clip").astype(F32)[:, None, :]


def rotate(tile, cos, sin, first, second):
    a, b = tile[..., first].astype(F32), tile[..., second].astype(F32)
    tile[..., first] = a * cos - b * sin
    if FAULT == "second-half-reads-rotated-first":
        a = tile[..., first].astype(F32)
    tile[..., second] = b * cos + a * sin


def launch(q, k, cos, sin, positions, rotary_dim, interleaved, inverse):
    """Rotates Q and K in place. One program loads a block of angles, and uses it for all heads of both."""
    batch, tokens, _, dim = q.shape
    half = rotary_dim // 2
    pairs = np.arange(half)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)

    for b in range(batch):
        row = positions[0 if FAULT == "positions-of-first-batch-row" else b]
        for t0 in range(0, tokens, BLOCK_T):
            block = row[t0 : t0 + BLOCK_T]
            if FAULT == "positions-assumed-consecutive-in-block":
                block = block[0] + np.arange(len(block))
            c, s = (load_angles(table, block, half, dim) for table in (cos, sin))
            # A rotation's transpose is the rotation by the opposite angle.
            if inverse:
                s = -s
            for x in (q, k):
                heads = x.shape[2]
                if FAULT == "query-head-loop-ends-at-kv-heads":
                    heads = min(heads, k.shape[2])
                for h0 in range(0, heads, BLOCK_H):
                    rotate(x[b, t0 : t0 + BLOCK_T, h0 : min(h0 + BLOCK_H, heads)], c, s, first, second)


def backward(dq, dk, *, cos, sin, positions, rotary_dim, interleaved):
    dq, dk = dq.copy(), dk.copy()
    if FAULT == "backward-drops-interleaved-flag":
        interleaved = False
    launch(dq, dk, cos, sin, positions, rotary_dim, interleaved, inverse=True)
    return dq, dk


@attncheck.rope(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    table_dtypes=["fp32"],
    head_dims=[32, 64, 96, 128],
    layout="bshd",
    in_place=True,
    strided="outer",
    backward=backward,
)
def kernel(q, k, *, cos, sin, positions, rotary_dim, interleaved):
    launch(q, k, cos, sin, positions, rotary_dim, interleaved, inverse=False)
