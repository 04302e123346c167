"""Table-driven RoPE for Q and K in the style of Triton kernels, which also serves as its own backward."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_T, BLOCK_H = 32, 4
F32 = np.float32


def element_strides(x):
    return tuple(stride // x.itemsize for stride in x.strides)


def pointer(x):
    """The memory under a view, from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, element_strides(x), strict=True))
    return np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,))


def load(memory, offsets):
    # Clipping keeps a stray offset inside the buffer.
    return memory.take(offsets, mode="clip")


def rotate(x, strides, cos, sin, positions, rotary_dim, interleaved, conjugate):
    batch, length, heads, dim = x.shape
    out, memory = np.zeros(x.shape, x.dtype), pointer(x)
    half = rotary_dim // 2
    pairs = np.arange(half)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)

    copy_from = rotary_dim
    if FAULT == "copy-starts-at-padded-width":
        copy_from = 1 << (rotary_dim - 1).bit_length()
    rest = np.arange(copy_from, dim)
    head_blocks = -(-heads // BLOCK_H)
    if FAULT == "head-blocks-rounded-down":
        head_blocks = max(heads // BLOCK_H, 1)
    table_stride = dim // 2 if FAULT == "table-stride-from-head-dim" else half

    rows = np.arange(batch)[:, None]
    for t in range(0, length, BLOCK_T):
        tokens = np.arange(t, min(t + BLOCK_T, length))
        position = positions[0 * rows if FAULT == "positions-lack-batch-offset" else rows, tokens]
        # The tables are read once for all heads of a token.
        entries = position[:, :, None, None] * table_stride + pairs
        c, s = (load(table.reshape(-1), entries).astype(F32) for table in (cos, sin))
        if conjugate:
            s = -s
        token_offsets = (rows * strides[0] + tokens * strides[1])[:, :, None, None]
        for h in range(0, head_blocks * BLOCK_H, BLOCK_H):
            offsets = token_offsets + np.arange(h, min(h + BLOCK_H, heads))[:, None] * strides[2]
            a, b = (load(memory, offsets + channels).astype(F32) for channels in (first, second))
            tile = out[:, t : t + BLOCK_T, h : h + BLOCK_H]
            tile[..., first] = a * c - b * s
            tile[..., second] = b * c + a * s
            tile[..., rest] = load(memory, offsets + rest)
    return out


@np.errstate(all="ignore")
def launch(q, k, *arguments, conjugate):
    q_strides, k_strides = element_strides(q), element_strides(k)
    if FAULT == "k-read-with-q-token-stride":
        k_strides = (k_strides[0], q_strides[1], *k_strides[2:])
    return rotate(q, q_strides, *arguments, conjugate), rotate(k, k_strides, *arguments, conjugate)


def backward(dq, dk, *, cos, sin, positions, rotary_dim, interleaved):
    if FAULT == "backward-forgets-pairing":
        interleaved = False
    # A rotation's transpose is the rotation by the opposite angle.
    return launch(dq, dk, cos, sin, positions, rotary_dim, interleaved, conjugate=True)


@attncheck.rope(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    table_dtypes=["bf16", "fp16", "fp32"],
    layout="bshd",
    head_dims=[32, 64, 80, 96, 128],
    strided="outer",
    rounding="single",
    deterministic=True,
    backward=backward,
)
def kernel(q, k, *, cos, sin, positions, rotary_dim, interleaved):
    return launch(q, k, cos, sin, positions, rotary_dim, interleaved, conjugate=False)
