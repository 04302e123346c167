"""Packed attention with sinks in the style of FlashAttention 3 and 4, with a one-pass backward."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N = 128, 64
BWD_BLOCK_M, BWD_BLOCK_N = 32, 128
F32 = np.float32
LOG2E, LN2 = F32(np.log2(np.e)), F32(np.log(2))
# An open side of a window is wider than any distance, so one mask serves every case.
OPEN = 1 << 30
# The accumulator is rescaled only when the maximum grows by more than this, in base 2.
RESCALE_THRESHOLD = 8


def rounded(x, dtype):
    """Tensor cores take their operands in the input type."""
    return x.astype(dtype).astype(F32)


def load(x, start, end):
    """Tokens of a packed tensor as a float32 tile, with heads first."""
    return x[start:end].astype(F32).swapaxes(0, 1)


class Sequence:
    """Where one sequence lies in the packed tensors, and which keys its queries see."""

    def __init__(self, b, cu_seqlens_q, cu_seqlens_k, causal, window):
        self.q_start, self.k_start = int(cu_seqlens_q[b]), int(cu_seqlens_k[b])
        self.q_len = int(cu_seqlens_q[b + 1]) - self.q_start
        self.kv_len = int(cu_seqlens_k[b + 1]) - self.k_start
        self.shift = self.kv_len - self.q_len
        self.left, self.right = (OPEN if side is None else side for side in window or (None, None))
        if causal:
            self.right = min(self.right, 0)

    def mask(self, s, tokens, n):
        distance = n + np.arange(s.shape[-1]) - (tokens + self.shift)[:, None]
        return np.where((distance >= -self.left) & (distance <= self.right), s, F32(-np.inf))


def forward_tile(q, k, v, out, lse, seq, m, scale, sinks):
    """One tile of rows for each KV head. The heads of a group share a tile, so K and V are read once."""
    kv_heads = k.shape[1]
    group = q.shape[1] // kv_heads
    row_end = min(m + BLOCK_M, seq.q_len * group)
    tokens, members = np.divmod(np.arange(m, row_end), group)
    kv_head = np.arange(kv_heads)[:, None]
    heads = kv_head * group + members
    q_tile = q[seq.q_start + tokens, heads].astype(F32)

    token_end = -(-row_end // group)
    if FAULT == "packed-rows-end-rounded-down":
        token_end = row_end // group
    first_block = max(m // group + seq.shift - seq.left, 0) // BLOCK_N
    end_block = -(-min(token_end + seq.shift + seq.right, seq.kv_len) // BLOCK_N)

    acc = np.zeros_like(q_tile)
    row_max, row_sum = np.full(heads.shape, -np.inf, F32), np.zeros(heads.shape, F32)
    # Keys go last to first, as in FlashAttention, where that puts the diagonal tiles at the start.
    for block in reversed(range(first_block, end_block)):
        n = block * BLOCK_N
        start, end = seq.k_start + n, seq.k_start + min(n + BLOCK_N, seq.kv_len)
        if FAULT == "keys-bounded-by-total":
            end = min(start + BLOCK_N, len(k))
        s = seq.mask((q_tile @ load(k, start, end).swapaxes(1, 2)) * (scale * LOG2E), tokens, n)
        true_max = np.maximum(row_max, s.max(-1))
        rescale = true_max - row_max > RESCALE_THRESHOLD
        new_max = np.where(rescale, true_max, row_max)
        if FAULT == "max-advances-without-rescale":
            new_max = true_max
        alpha = np.where(rescale, np.exp2(row_max - new_max), F32(1))
        p = np.exp2(s - np.where(new_max == -np.inf, F32(0), new_max)[..., None])
        acc = acc * alpha[..., None] + rounded(p, q.dtype) @ load(v, start, end)
        row_max, row_sum = new_max, row_sum * alpha + p.sum(-1)

    if sinks is not None:
        sink = sinks[kv_head if FAULT == "sink-of-kv-head" else heads] * LOG2E
        # The sink may be far above every score, so it joins the maximum too.
        new_max = np.maximum(row_max, sink)
        base = np.where(new_max == -np.inf, F32(0), new_max)
        alpha = np.exp2(row_max - base)
        acc = acc * alpha[..., None]
        row_max, row_sum = new_max, row_sum * alpha + np.exp2(sink - base)
    out[seq.q_start + tokens, heads] = acc / np.where(row_sum == 0, F32(1), row_sum)[..., None]
    lse[heads, seq.q_start + tokens] = (row_max + np.log2(row_sum)) * LN2


def workspace_start(seq, b):
    """Each sequence gets whole tiles of the dQ accumulator, so that the atomics need no bounds check."""
    if FAULT == "dq-workspace-overlaps":
        return seq.q_start // BWD_BLOCK_M * BWD_BLOCK_M
    return (seq.q_start + b * BWD_BLOCK_M) // BWD_BLOCK_M * BWD_BLOCK_M


@np.errstate(all="ignore")
def backward(do, q, k, v, out, lse, *, cu_seqlens_q, cu_seqlens_k, scale, causal, window, sinks):
    (total, heads, dim), kv_heads, scale = q.shape, k.shape[1], F32(scale)
    group = heads // kv_heads
    sequences = [
        Sequence(b, cu_seqlens_q, cu_seqlens_k, causal, window) for b in range(len(cu_seqlens_q) - 1)
    ]
    delta = (do.astype(F32) * out.astype(F32)).sum(-1).T
    # An LSE of +inf gives an empty row weights of 0.
    lse = np.where(lse == -np.inf, F32(np.inf), lse)
    dq_acc = np.zeros((heads, total + len(sequences) * BWD_BLOCK_M, dim), F32)
    dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (q, k, v))

    for b, seq in enumerate(sequences):
        workspace = dq_acc[:, workspace_start(seq, b) :]
        for n in range(0, seq.kv_len, BWD_BLOCK_N):
            start, end = seq.k_start + n, seq.k_start + min(n + BWD_BLOCK_N, seq.kv_len)
            k_tile, v_tile = (np.repeat(load(x, start, end), group, axis=0) for x in (k, v))
            dk_acc, dv_acc = np.zeros_like(k_tile), np.zeros_like(v_tile)
            reach = seq.left
            if FAULT == "backward-window-reach-short":
                reach = seq.left - 1
            first = max(n - seq.shift - seq.right, 0) // BWD_BLOCK_M * BWD_BLOCK_M
            for m in range(first, min(n + BWD_BLOCK_N - seq.shift + reach, seq.q_len), BWD_BLOCK_M):
                m_end = min(m + BWD_BLOCK_M, seq.q_len)
                rows = slice(seq.q_start + m, seq.q_start + m_end)
                q_tile, do_tile = (load(x, rows.start, rows.stop) for x in (q, do))
                s = seq.mask((q_tile @ k_tile.swapaxes(1, 2)) * (scale * LOG2E), np.arange(m, m_end), n)
                p = np.exp2(s - lse[:, rows, None] * LOG2E)
                ds = rounded(p * (do_tile @ v_tile.swapaxes(1, 2) - delta[:, rows, None]), q.dtype)
                dv_acc += rounded(p, q.dtype).swapaxes(1, 2) @ do_tile
                dk_acc += ds.swapaxes(1, 2) @ q_tile
                workspace[:, m:m_end] += ds @ k_tile
            dk[start:end] = dk_acc.reshape(kv_heads, group, -1, dim).sum(1).swapaxes(0, 1) * scale
            dv[start:end] = dv_acc.reshape(kv_heads, group, -1, dim).sum(1).swapaxes(0, 1)

    # dQ is complete only after every key tile, so a last launch scales and converts it.
    dsinks = None if sinks is None else np.zeros(heads, F32)
    for b, seq in enumerate(sequences):
        rows, start = slice(seq.q_start, seq.q_start + seq.q_len), workspace_start(seq, b)
        dq[rows] = dq_acc[:, start : start + seq.q_len].swapaxes(0, 1) * scale
        if sinks is not None and seq.q_len:
            part = -(np.exp(sinks[:, None] - lse[:, rows]) * delta[:, rows]).sum(1)
            dsinks = part if FAULT == "dsinks-stored-not-added" else dsinks + part
    return dq, dk, dv, dsinks


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[64, 96, 128],
    layout="bshd",
    gqa=True,
    cross=True,
    causal_align="per-sequence",
    empty_lse="-inf",
    backward=backward,
)
def kernel(
    q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_q_len, max_kv_len, scale, causal, window, sinks, return_lse
):
    out, lse = np.zeros(q.shape, q.dtype), np.zeros((q.shape[1], q.shape[0]), F32)
    group = q.shape[1] // k.shape[1]
    grid_rows = max_q_len if FAULT == "grid-ignores-packed-heads" else max_q_len * group
    with np.errstate(all="ignore"):
        for b in range(len(cu_seqlens_q) - 1):
            seq = Sequence(b, cu_seqlens_q, cu_seqlens_k, causal, window)
            if FAULT == "diagonal-from-max-lengths":
                seq.shift = max_kv_len - max_q_len
            # The grid fits the longest sequence, and the spare tiles of the others exit at once.
            for m in range(0, min(grid_rows, seq.q_len * group), BLOCK_M):
                forward_tile(q, k, v, out, lse, seq, m, F32(scale), sinks)
    return (out, lse) if return_lse else out
