"""Dense attention in the style of Triton's FlashAttention 2, with separate passes for dQ and for dK, dV."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_M, BLOCK_N = 64, 32
F32 = np.float32
LOG2E, LN2 = F32(np.log2(np.e)), F32(np.log(2))
# An open side of a window is wider than any distance, so one mask serves every case.
OPEN = 1 << 30


def load(x, start, size):
    """A float32 tile along the token axis, with zeros past the end."""
    part = x[:, :, start : start + size]
    tile = np.zeros((*x.shape[:2], size, *x.shape[3:]), F32)
    tile[:, :, : part.shape[2]] = part
    return tile


def store(x, start, tile):
    part = x[:, :, start : start + tile.shape[2]]
    part[...] = tile[:, :, : part.shape[2]]


def rounded(x, dtype):
    """Tensor cores take their operands in the input type."""
    return x.astype(dtype).astype(F32)


class Tiling:
    """The loop bounds and the scores of a tile, which all three passes share."""

    def __init__(self, q, k, scale, causal, window, softcap, slopes):
        self.q_len, self.kv_len = q.shape[2], k.shape[2]
        self.group = q.shape[1] // k.shape[1]
        self.shift = self.kv_len - self.q_len
        self.left, self.right = (OPEN if side is None else side for side in window or (None, None))
        if causal:
            self.right = min(self.right, 0)
        self.scale, self.softcap, self.slopes = F32(scale), softcap, slopes

    def load_keys(self, x, n):
        return np.repeat(load(x, n, BLOCK_N), self.group, axis=1)

    def key_tiles(self, m):
        first = max(m + self.shift - self.left, 0)
        end = min(m + BLOCK_M + self.shift + self.right, self.kv_len)
        return range(first // BLOCK_N * BLOCK_N, end, BLOCK_N)

    def query_tiles(self, n):
        first = max(n - self.shift - self.right, 0)
        if FAULT == "dkdv-start-ignores-shift":
            first = max(n - self.right, 0)
        end = min(n + BLOCK_N - self.shift + self.left, self.q_len)
        return range(first // BLOCK_M * BLOCK_M, end, BLOCK_M)

    def needs_mask(self, m, n):
        top, bottom = m + self.shift, m + BLOCK_M - 1 + self.shift
        crosses_left = n < bottom - self.left
        if FAULT == "window-edge-tested-at-first-row":
            crosses_left = n < top - self.left
        crosses_right = n + BLOCK_N - 1 > top + self.right
        crosses_end = n + BLOCK_N > self.kv_len
        if FAULT == "last-tile-taken-as-full":
            crosses_end = False
        return crosses_left or crosses_right or crosses_end

    def scores(self, q_tile, k_tile, m, n):
        """Masked scores in base 2, and the derivative of the cap."""
        s = (q_tile @ k_tile.swapaxes(2, 3)) * self.scale
        cols = n + np.arange(BLOCK_N)
        distance = cols - (m + self.shift + np.arange(BLOCK_M))[:, None]
        cap_slope = F32(1)
        if self.softcap:
            t = np.tanh(s / F32(self.softcap))
            s, cap_slope = t * F32(self.softcap), 1 - t * t
        if self.slopes is not None:
            penalty = self.slopes[:, None, None] * np.abs(distance).astype(F32)
            if FAULT == "alibi-not-in-base-two":
                penalty = penalty / LOG2E
            s = s - penalty
        if FAULT == "cap-derivative-after-alibi" and self.softcap:
            cap_slope = 1 - np.square(s / F32(self.softcap))
        s = s * LOG2E
        if self.needs_mask(m, n):
            visible = (distance >= -self.left) & (distance <= self.right) & (cols < self.kv_len)
            s = np.where(visible, s, F32(-np.inf))
        return s, cap_slope


def row_deltas(do, out):
    if FAULT == "delta-assumes-contiguous-do":
        do = np.lib.stride_tricks.as_strided(do, strides=np.empty(do.shape, do.dtype).strides)
    return (do.astype(F32) * out.astype(F32)).sum(-1)


@np.errstate(all="ignore")
def backward(do, q, k, v, out, lse, *, scale, causal, window, softcap, alibi_slopes):
    tiling = Tiling(q, k, scale, causal, window, softcap, alibi_slopes)
    batch, heads, _, dim = q.shape
    delta = row_deltas(do, out)

    def recompute(q_tile, k_tile, v_tile, do_tile, m, n):
        s, cap_slope = tiling.scores(q_tile, k_tile, m, n)
        row_lse = load(lse, m, BLOCK_M)
        # An LSE of +inf gives empty and padded rows weights of 0.
        live = (m + np.arange(BLOCK_M) < tiling.q_len) & (row_lse != -np.inf)
        p = np.exp2(s - np.where(live, row_lse * LOG2E, F32(np.inf))[..., None])
        dp = do_tile @ v_tile.swapaxes(2, 3)
        ds = p * (dp - load(delta, m, BLOCK_M)[..., None]) * cap_slope
        return rounded(p, q.dtype), rounded(ds, q.dtype)

    def sum_groups(x):
        if FAULT == "group-sum-over-wrong-axis":
            return x.reshape(batch, tiling.group, -1, BLOCK_N, dim).sum(1)
        return x.reshape(batch, -1, tiling.group, BLOCK_N, dim).sum(2)

    dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (q, k, v))
    for n in range(0, tiling.kv_len, BLOCK_N):
        k_tile, v_tile = tiling.load_keys(k, n), tiling.load_keys(v, n)
        dk_acc, dv_acc = np.zeros((2, batch, heads, BLOCK_N, dim), F32)
        for m in tiling.query_tiles(n):
            q_tile, do_tile = load(q, m, BLOCK_M), load(do, m, BLOCK_M)
            p, ds = recompute(q_tile, k_tile, v_tile, do_tile, m, n)
            dv_acc += p.swapaxes(2, 3) @ do_tile
            dk_acc += ds.swapaxes(2, 3) @ q_tile
        dk_scale = F32(1) if FAULT == "dk-not-scaled" else tiling.scale
        store(dk, n, sum_groups(dk_acc) * dk_scale)
        store(dv, n, sum_groups(dv_acc))

    # Recomputing the scores costs time, but spares dQ the atomics.
    for m in range(0, tiling.q_len, BLOCK_M):
        q_tile, do_tile = load(q, m, BLOCK_M), load(do, m, BLOCK_M)
        dq_acc = np.zeros_like(q_tile)
        for n in tiling.key_tiles(m):
            k_tile, v_tile = tiling.load_keys(k, n), tiling.load_keys(v, n)
            _, ds = recompute(q_tile, k_tile, v_tile, do_tile, m, n)
            dq_acc += ds @ k_tile
        store(dq, m, dq_acc * tiling.scale)
    return dq, dk, dv


@attncheck.attention(
    framework="numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[32, 64, 128],
    gqa=True,
    cross=True,
    causal_align="bottom-right",
    strided="outer",
    empty_lse="-inf",
    deterministic=True,
    backward=backward,
)
def kernel(q, k, v, *, scale, causal, window, softcap, alibi_slopes, return_lse):
    tiling = Tiling(q, k, scale, causal, window, softcap, alibi_slopes)
    out, lse = np.zeros(q.shape, q.dtype), np.zeros(q.shape[:3], F32)
    with np.errstate(all="ignore"):
        for m in range(0, tiling.q_len, BLOCK_M):
            q_tile = load(q, m, BLOCK_M)
            acc = np.zeros_like(q_tile)
            row_max, row_sum = np.full(acc.shape[:3], -np.inf, F32), np.zeros(acc.shape[:3], F32)
            for n in tiling.key_tiles(m):
                s, _ = tiling.scores(q_tile, tiling.load_keys(k, n), m, n)
                new_max = np.maximum(row_max, s.max(-1))
                # A row that has seen no key yet must not form -inf minus -inf.
                base = np.where(new_max == -np.inf, F32(0), new_max)
                if FAULT == "masked-row-max-unguarded":
                    base = new_max
                p, alpha = np.exp2(s - base[..., None]), np.exp2(row_max - base)
                acc = acc * alpha[..., None] + rounded(p, q.dtype) @ tiling.load_keys(v, n)
                row_max, row_sum = new_max, row_sum * alpha + p.sum(-1)
            store(out, m, acc / np.where(row_sum == 0, F32(1), row_sum)[..., None])
            store(lse, m, (row_max + np.log2(row_sum)) * LN2)
    return (out, lse) if return_lse else out
