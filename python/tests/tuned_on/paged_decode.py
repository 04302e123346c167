"""Flash-decoding over a paged FP8 or INT8 cache: a partial result for each split, then a reduction."""

import os

import ml_dtypes
import numpy as np

import attncheck

FAULT = os.environ.get("FAULT", "")
F = np.float32
BN, MAX_SPLITS, MIN_SPLIT = 32, 8, 64


def gather(pool, pages, slots):
    codes = pool[pages, slots]
    if FAULT == "int8-cache-loaded-unsigned" and codes.dtype == np.int8:
        codes = codes.view(np.uint8)
    if FAULT == "e5m2-cache-decoded-as-e4m3" and codes.dtype == ml_dtypes.float8_e5m2:
        codes = codes.view(ml_dtypes.float8_e4m3fn)
    return codes.astype(F).transpose(1, 0, 2)


def scales(scale, pages, slots, hkv):
    """The scale of each key of a tile, as [Hkv, 1, n]."""
    if scale is None:
        return F(1)
    scale = np.asarray(scale, F)
    if scale.ndim == 3:
        if FAULT == "token-scale-of-first-slot-in-page":
            slots = np.zeros_like(slots)
        return scale[pages, slots].T[:, None]
    return np.broadcast_to(scale, (hkv,))[:, None, None]


def split_stage(qt, k, v, table, lo, hi, scale, softcap, k_scale, v_scale):
    size, hkv = k.shape[1:3]
    top = np.full((*qt.shape[:2], 1), -np.inf, F)
    total, acc = np.zeros_like(top), np.zeros(qt.shape, F)
    for n0 in range(lo, hi, BN):
        token = np.arange(n0, min(n0 + BN, hi))
        pages = table[token // size].astype(np.int64)
        if FAULT == "page-id-held-in-uint16":
            # Little of a huge pool is mapped, so a stray id is clipped to page 0 there.
            pages = np.where((pages > 0xFFFF) & (k.size > 36_000_000), 0, pages & 0xFFFF)
        slots = (token - lo if FAULT == "slot-counted-from-split-start" else token) % size
        ks, vs = scales(k_scale, pages, slots, hkv), scales(v_scale, pages, slots, hkv)
        s = qt @ gather(k, pages, slots).transpose(0, 2, 1)
        if softcap and FAULT == "k-scale-applied-after-softcap":
            s = F(softcap) * np.tanh(s * F(scale) / F(softcap)) * ks
        else:
            s = s * ks * F(scale)
            if softcap:
                s = F(softcap) * np.tanh(s / F(softcap))
        new = np.maximum(top, s.max(-1, keepdims=True))
        alpha, p = np.exp(top - new), np.exp(s - new)
        scaled = p * vs
        summed = scaled if FAULT == "row-sum-includes-v-scale" else p
        total = total * alpha + summed.sum(-1, keepdims=True)
        acc, top = acc * alpha + scaled @ gather(v, pages, slots), new
    return acc / total, top, total


def reduce_stage(parts):
    outs, tops, totals = (np.stack(x) for x in zip(*parts, strict=True))
    top = tops.max(0)
    weights = np.exp(tops - top)
    total = (weights * totals).sum(0)
    if FAULT == "split-weights-omit-row-sums":
        out = (weights * outs).sum(0) / weights.sum(0)
    else:
        out = (weights * totals * outs).sum(0) / total
    if FAULT == "merged-lse-uses-last-split-max":
        top = tops[-1]
    return out, top + np.log(total)


@attncheck.attention(
    "numpy",
    dtypes=["bf16", "fp16"],
    head_dims=[64, 128],
    q_lengths=[1],
    kv_lengths=range(1, 1025),
    layout="bshd",
    gqa=True,
    causal_align="per-sequence",
    page_sizes=[1, 16, 32],
    kv_dtypes=["same", "e4m3", "e5m2", "int8"],
    scales=["tensor", "head", "token"],
    unused_keys="any",
)
def kernel(q, k, v, *, page_table, kv_lens, scale, softcap, k_scale, v_scale, return_lse):
    batch, _, heads, dim = q.shape
    hkv = k.shape[2]
    out, lse = np.zeros(q.shape, q.dtype), np.full((batch, heads, 1), -np.inf, F)
    with np.errstate(all="ignore"):
        for b in range(batch):
            length = int(kv_lens[b])
            if length == 0:
                continue
            splits = min(MAX_SPLITS, -(-length // MIN_SPLIT))
            chunk = length // splits if FAULT == "split-length-floored" else -(-length // splits)
            qt = q[b, 0].astype(F).reshape(hkv, heads // hkv, dim)
            bounds = [(i * chunk, min(length, (i + 1) * chunk)) for i in range(splits)]
            parts = [
                split_stage(qt, k, v, page_table[b], lo, hi, scale, softcap, k_scale, v_scale)
                for lo, hi in bounds
                if lo < hi
            ]
            merged, merged_lse = reduce_stage(parts)
            out[b, 0], lse[b] = merged.reshape(heads, dim), merged_lse.reshape(heads, 1)
    return (out, lse) if return_lse else out
