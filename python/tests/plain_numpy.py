"""Correct attention and RoPE, from which the tests make their kernels."""

import numpy as np


def _scores(q, k, *, scale=None, softcap=None, bias=None, alibi_slopes=None, offset=0, **conditions):
    """The scores with -inf for hidden keys, and their derivative by q.k."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores, slope = scale * (q @ k.mT), scale
    if softcap:
        squashed = np.tanh(scores / softcap)
        scores, slope = softcap * squashed, scale * (1 - squashed**2)
    if bias is not None:
        scores = scores + bias.astype(float)
    i, j = np.arange(q.shape[2])[:, None] + offset, np.arange(k.shape[2])
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * abs(i - j)
    return np.where(_visible(i, j, **conditions), scores, -np.inf), slope


def _visible(i, j, causal=False, prefix=None, window=None, kv_lens=None, mask=None, segments=None, **ids):
    seen = (j <= i) | (j < (prefix or 0)) | (not causal)
    left, right = (np.inf if side is None else side for side in window or (None, None))
    seen = seen & (i - j <= left) & (j - i <= right)
    q_ids, kv_ids = ids.pop("q_segments", segments), ids.pop("kv_segments", segments)
    assert not ids
    if q_ids is not None:
        seen = seen & (q_ids[:, None, :, None] == kv_ids[:, None, None, :])
    if kv_lens is not None:
        seen = seen & (j < kv_lens[:, None, None, None])
    return seen if mask is None else seen & mask


def _softmax(scores, sinks=None):
    if sinks is not None:
        column = np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        weights, lse = _softmax(np.concatenate([scores, column], -1))
        return weights[..., :-1], lse
    highest = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
    weights = np.exp(scores - highest)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        return weights / np.maximum(total, 1), (highest + np.log(total))[..., 0]


def _widened(q, k, v):
    return [x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]


def attend(q, k, v, *, return_lse=False, sinks=None, **features):
    wide_q, wide_k, wide_v = _widened(q, k, v)
    weights, lse = _softmax(_scores(wide_q, wide_k, **features)[0], sinks)
    out = (weights @ wide_v).astype(q.dtype)
    return (out, lse.astype(np.float32)) if return_lse else out


def gradients(do, q, k, v, out, lse, *, features):
    wide_q, wide_k, wide_v = _widened(q, k, v)
    scores, slope = _scores(wide_q, wide_k, **{n: f for n, f in features.items() if n != "return_lse"})
    weights = _softmax(scores)[0]
    d_weights = do.astype(float) @ wide_v.mT
    d_dots = slope * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    dk, dv = (
        x.reshape(*k.shape[:2], -1, *x.shape[2:]).sum(2)
        for x in (d_dots.mT @ wide_q, weights.mT @ do.astype(float))
    )
    return [x.astype(q.dtype) for x in (d_dots @ wide_k, dk, dv)]


def rotate(x, cos, sin, rounding="bf16-ordered", pairing="split"):
    batch, heads, tokens, half = cos.shape
    channels = x.astype(np.float32).reshape(batch, tokens, heads, 2 * half)
    cos, sin = (table.astype(np.float32).swapaxes(1, 2) for table in (cos, sin))
    first, second = (np.s_[..., :half], np.s_[..., half:])
    if pairing == "interleaved":
        first, second = np.s_[..., ::2], np.s_[..., 1::2]

    def times_cos(values):
        return (values * cos).astype(np.float32 if rounding == "single" else x.dtype).astype(np.float32)

    out = np.empty_like(channels)
    out[first] = times_cos(channels[first]) - channels[second] * sin
    out[second] = times_cos(channels[second]) + channels[first] * sin
    return out.astype(x.dtype).reshape(x.shape)
