"""Top-k sparse attention over a latent cache whose keys hold the values, after FlashMLA."""

import os

import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")

BLOCK_TOPK = 32
LOG2E = np.float32(1.4426950408889634)
LN2 = np.float32(0.6931471805599453)


def attend_token(q, cache, indices, latent_dim, scale, dtype):
    """Attend all heads of one token, [Hkv, group, D], to the listed rows of a [slots, Hkv, D] cache."""
    q_latent, q_rope = q[..., :latent_dim], q[..., latent_dim:]
    top = np.full(q.shape[:2], -np.inf, np.float32)
    total = np.zeros(q.shape[:2], np.float32)
    acc = np.zeros(q_latent.shape, np.float32)
    for tile in range(0, len(indices), BLOCK_TOPK):
        slots = indices[tile : tile + BLOCK_TOPK]
        valid = slots > 0 if FAULT == "slot-zero-taken-for-padding" else slots >= 0
        # Padding may stand anywhere in the list, so an empty tile does not end it.
        if not valid.any():
            if FAULT == "stops-at-first-empty-tile":
                break
            continue
        rows = np.zeros((len(slots), *cache.shape[1:]), np.float32)
        rows[valid] = cache[slots[valid]]
        rows = rows.transpose(1, 0, 2)
        latent, rope = rows[..., :latent_dim], rows[..., latent_dim:]

        # Two products keep each tile's width a power of two, and the latent tile then serves as V.
        s_latent = q_latent @ latent.swapaxes(1, 2)
        s_rope = q_rope @ rope.swapaxes(1, 2)
        if FAULT == "rope-scores-unscaled":
            s = (s_latent * scale + s_rope) * LOG2E
        else:
            s = (s_latent + s_rope) * (scale * LOG2E)
        if FAULT != "padding-scores-unmasked":
            s = np.where(valid, s, np.float32(-np.inf))

        new_top = np.maximum(top, s.max(2))
        alpha = np.exp2(top - new_top)
        p = np.exp2(s - new_top[..., None])
        total = total * alpha + p.sum(2)
        # Most tiles raise no maximum, so the heads vote on whether to rescale the accumulator.
        raised = new_top > top
        if raised.all() if FAULT == "rescale-vote-needs-all-heads" else raised.any():
            acc *= alpha[..., None]
        acc += p.astype(dtype).astype(np.float32) @ latent
        top = new_top

    # An empty list leaves a zero accumulator and a maximum of -inf, which are the results wanted.
    total = np.where(total == 0, np.float32(1), total)
    lse = top + np.log(total) if FAULT == "lse-maximum-left-in-base-2" else top * LN2 + np.log(total)
    return acc / total[..., None], lse


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[80, 96],
    v_head_dims=[64],
    layout="bshd",
    gqa=True,
    page_sizes=[1, 64],
    v_in_k=True,
    unused_keys="any",
    empty_lse="-inf",
    where=["v_in_k=true"],
)
def kernel(q, k, v, *, cu_seqlens_q, key_indices, scale, return_lse):
    tokens, heads, dim = q.shape
    kv_heads, latent_dim = v.shape[2:]
    cache = k.reshape(-1, kv_heads, dim)
    out = np.zeros((tokens, heads, latent_dim), q.dtype)
    lse = np.zeros((heads, tokens), np.float32)
    # One program for each token: its indices say all that it needs to know of its sequence.
    for t in range(int(cu_seqlens_q[-1])):
        query = q[t].astype(np.float32).reshape(kv_heads, -1, dim)
        o, row_lse = attend_token(query, cache, key_indices[t], latent_dim, np.float32(scale), q.dtype)
        out[t], lse[:, t] = o.reshape(heads, latent_dim), row_lse.reshape(heads)
    return (out, lse) if return_lse else out
