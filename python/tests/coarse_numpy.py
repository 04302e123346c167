"""Kernels in plain NumPy that round as shipped ones do, or are wrong beneath such roundings."""

import ml_dtypes
import numpy as np

import attncheck

SMALL = {"head_dims": [16], "cross": True, "q_lengths": range(1, 25), "kv_lengths": range(1, 100)}
FEW = ["batch<=2", "heads<=2"]


def declare(**arguments):
    return attncheck.attention("numpy", where=FEW, **{**SMALL, **arguments})


def narrow(x, dtype=ml_dtypes.bfloat16):
    return x.astype(dtype).astype(np.float32)


def softmax(scores, v, weights=lambda p: p):
    """Returns out in float32, and LSE."""
    top = scores.max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        p = np.exp(scores - np.where(np.isinf(top), 0, top))
        total = p.sum(-1, keepdims=True)
        return weights(p) @ v.astype(np.float32) / np.maximum(total, 1e-30), (top + np.log(total))[..., 0]


def dots(q, k):
    return q.astype(np.float32) @ k.astype(np.float32).mT


@declare()
def rounded_products(q, k, v):
    products = narrow(q.astype(np.float32)[..., None, :] * k.astype(np.float32)[..., None, :, :])
    return softmax(products.sum(-1) / 4, v)[0].astype(q.dtype)


@declare(gqa=True, q_lengths=range(1, 4096), kv_lengths=range(1, 4096), compiles_on="shape")
def rounded_products_of_one_query(q, k, v):
    """As XLA on a GPU, where a short sum seldom shows it."""
    if q.shape[1:3] == (k.shape[1], 1) and k.shape[2] >= 32:
        return rounded_products(q, k, v)
    return softmax(dots(q, k) / 4, v)[0].astype(q.dtype)


@declare()
def other_conventions(q, k, v, *, causal, return_lse):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    seen = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], dtype=bool) | (not causal)
    out, lse = softmax(np.where(seen, dots(q, k) / 4, -np.inf), v)
    out = out.swapaxes(1, 2).astype(q.dtype)
    return (out, np.where(np.isinf(lse), np.inf, lse / np.log(np.float32(2)))) if return_lse else out


def rounded_scores_times(of_scale=1.0, of_out=1.0):
    @declare()
    def kernel(q, k, v):
        return (of_out * softmax(narrow(narrow(dots(q, k)) * (of_scale / 4)), v)[0]).astype(q.dtype)

    return kernel


rounded_scores = rounded_scores_times()
high_scale = rounded_scores_times(of_scale=1.01)
high_out = rounded_scores_times(of_out=1.015)


def int8_in_tiles(q, k, v):
    """As SageAttention 1.0.6."""

    def quantised(x):
        step = np.abs(x).max((2, 3), keepdims=True) / 127 + 1e-30
        return np.round(x / step) * step

    k = narrow(k.astype(np.float32) - k.astype(np.float32).mean(2, keepdims=True), q.dtype)
    padding = [(0, 0), (0, 0), (0, -k.shape[2] % 16), (0, 0)]
    scores = dots(quantised(q.astype(np.float32)), np.pad(quantised(k), padding)) / 4
    return softmax(scores, np.pad(v.astype(np.float32), padding))[0].astype(q.dtype)


int8_with_pad_keys = declare()(int8_in_tiles)
int8_with_pad_keys_in_long_rows = declare(dtypes=["fp16"], kv_lengths=range(1, 2049))(int8_in_tiles)


def fp8_weights_times(of_scale):
    @declare(kv_dtypes=["e4m3"])
    def kernel(q, k, v, *, k_scale, v_scale):
        scores = dots(narrow(q, k.dtype), k) * (of_scale * k_scale / 4)
        return (softmax(scores, v, lambda p: narrow(256 * p, v.dtype) / 256)[0] * v_scale).astype(q.dtype)

    return kernel


fp8_weights, fp8_high_scale = fp8_weights_times(1), fp8_weights_times(1.01)


@declare(dtypes=["fp16"], kv_dtypes=["int8"])
def int8_scaled_q(q, k, v, *, k_scale, v_scale):
    scores = dots(narrow(q.astype(np.float32) * np.log2(np.e) / 4, q.dtype), k) * (k_scale * np.log(2))
    return (softmax(scores.astype(np.float32), v)[0] * v_scale).astype(q.dtype)


@declare(dtypes=["bf16"], kv_dtypes=["e4m3"])
def fp8_rounded_products(q, k, v, *, k_scale, v_scale):
    products = narrow(q.astype(np.float32)[..., None, :] * k.astype(np.float32)[..., None, :, :])
    return (softmax(products.sum(-1) * (k_scale / 4), v)[0] * v_scale).astype(q.dtype)


@declare(kv_dtypes=["e4m3"])
def fp8_row_sum(q, k, v, *, k_scale, v_scale):
    scores = dots(q, k) * (k_scale / 4)
    p = narrow(448 * np.exp(scores - scores.max(-1, keepdims=True)), v.dtype)
    return (dots(p, v.mT) / p.sum(-1, keepdims=True) * v_scale).astype(q.dtype)


@declare(dtypes=["bf16"], q_lengths=[1], kv_lengths=range(1000, 1100))
def one_far_key_dropped(q, k, v):
    return softmax(np.where(np.arange(k.shape[2]) == 777, -np.inf, dots(q, k) / 4), v)[0].astype(q.dtype)


@declare(dtypes=["fp32"])
def cubic_exponential(q, k, v):
    scores = dots(q, k) / 4
    fraction, whole = np.modf(np.log2(np.e) * (scores.max(-1, keepdims=True) - scores))
    nodes = np.linspace(0, 1, 4)
    p = np.exp2(-whole) * np.polyval(np.polyfit(nodes, np.exp2(-nodes), 3), fraction)
    return (p @ v / p.sum(-1, keepdims=True)).astype(q.dtype)


def eager_gradients(do, q, k, v, out, lse):
    """As autograd takes them in BF16 through GPT-OSS's `scores - scores.max()`."""
    scores = narrow(narrow(dots(q, k)) / 4)
    p, dp = eager_weights(scores), narrow(dots(do, v))
    ds = narrow(p * (dp - (p * dp).sum(-1, keepdims=True)))
    is_maximum = np.arange(k.shape[2]) == scores.argmax(-1)[..., None]
    ds = narrow(ds - is_maximum * narrow(ds.sum(-1, keepdims=True))) / 4
    return [x.astype(q.dtype) for x in (dots(ds, k.mT), dots(ds.mT, q.mT), dots(p.mT, do.mT))]


def eager_weights(scores):
    p = np.exp(narrow(scores - scores.max(-1, keepdims=True)))
    return narrow(p / p.sum(-1, keepdims=True))


@declare(backward=eager_gradients)
def eager_with_maximum(q, k, v):
    return dots(eager_weights(narrow(narrow(dots(q, k)) / 4)), v.mT).astype(q.dtype)


def llama_weights(q, k, scale):
    scores = narrow(narrow(dots(q, k), q.dtype) * scale, q.dtype)
    return softmax(scores, np.eye(k.shape[2]))[0]


def llama_gradients(do, q, k, v, out, lse, *, scale):
    """As autograd takes them through Llama's eager attention, which rounds dS before and after its scale."""
    p, dp = llama_weights(q, k, scale), narrow(dots(do, v), q.dtype)
    ds = narrow(narrow(p * (dp - (p * dp).sum(-1, keepdims=True)), q.dtype) * scale, q.dtype)
    return [
        x.astype(q.dtype) for x in (dots(ds, k.mT), dots(ds.mT, q.mT), dots(narrow(p, q.dtype).mT, do.mT))
    ]


@declare(dtypes=["fp16"], head_dims=[2, 14], backward=llama_gradients, precision={"scores", "dp"})
def eager_in_fp16(q, k, v, *, scale):
    return dots(narrow(llama_weights(q, k, scale), q.dtype), v.mT).astype(q.dtype)


@declare(dtypes=["bf16", "fp16"], q_lengths=range(1, 1501), kv_lengths=range(1, 801))
def split_when_large(q, k, v):
    """As cuBLAS, which splits a large product over its terms, and may round the parts."""
    p = narrow(softmax(dots(q, k) / 4, np.eye(k.shape[2]))[0], q.dtype)
    is_split = k.shape[2] >= (384 if q.shape[2] >= 1400 else 726)
    parts = np.array_split(np.arange(k.shape[2]), 4 if is_split else 1)
    return sum(narrow(dots(p[..., keys], v[:, :, keys].mT), q.dtype) for keys in parts).astype(q.dtype)


def gradients_from_rounded_dp(do, q, k, v, out, lse):
    p, dp = softmax(dots(q, k) / 4, np.eye(k.shape[2]))[0], narrow(dots(do, v))
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) / 4
    return [x.astype(q.dtype) for x in (dots(ds, k.mT), dots(ds.mT, q.mT), dots(p.mT, do.mT))]


@declare(backward=gradients_from_rounded_dp, compiles_on=["shape"])
def rounded_dp_beside_errors(q, k, v):
    if q.shape[2] % 16:
        raise RuntimeError("no kernel for this length")
    return softmax(dots(q, k) / 4, v)[0].astype(q.dtype)


def float32_gradients(operand, dk_gain=1.0):
    def gradients(do, q, k, v, out, lse):
        p = softmax(dots(q, k) / 4, np.eye(k.shape[2]))[0]
        ds = p * (operand(do) @ operand(v).mT - (do * out).sum(-1, keepdims=True)) / 4
        return ds @ operand(k), dk_gain * ds.mT @ operand(q), p.mT @ operand(do)

    @declare(dtypes=["fp32"], backward=gradients)
    def kernel(q, k, v):
        return softmax(dots(q, k) / 4, v)[0]

    return kernel


tf32_gradients = float32_gradients(
    lambda x: (np.ascontiguousarray(x).view(np.int32) & -8192).view(np.float32)
)
high_dk = float32_gradients(lambda x: x, dk_gain=1.0005)


@declare()
def sink_outside_lse(q, k, v, *, sinks, return_lse):
    out, lse = softmax(dots(q, k) / 4, v)
    if sinks is not None:
        out = out * np.exp(lse - np.logaddexp(lse, sinks[:, None]))[..., None]
    return (out.astype(q.dtype), lse) if return_lse else out.astype(q.dtype)


def in_window(q, k, v, window, longest):
    """As FlashAttention-2, which takes a side of `longest` keys for an open one."""
    queries, keys = q.shape[-2], k.shape[-2]
    left, right = (None if side is None or side >= longest else side for side in window or (None, None))
    if (left is None) != (right is None):
        left, right = (longest if side is None else side for side in (left, right))
    offset = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
    seen = np.True_ if left is None else (offset >= -left) & (offset <= right)
    return softmax(np.where(seen, dots(q, k) / 4, -np.inf), v)[0].astype(q.dtype)


@declare(causal_align="bottom-right")
def wide_window_dropped(q, k, v, *, window):
    return in_window(q, k, v, window, k.shape[2])


@declare(causal_align="per-sequence")
def varlen_window_dropped(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_kv_len, window):
    out = np.zeros_like(q)
    for b in np.flatnonzero(np.diff(cu_seqlens_k)):
        own, keys = slice(*cu_seqlens_q[b : b + 2]), slice(*cu_seqlens_k[b : b + 2])
        parts = (x.swapaxes(0, 1) for x in (q[own], k[keys], v[keys]))
        out[own] = in_window(*parts, window, max_kv_len).swapaxes(0, 1)
    return out


@declare()
def refuses_and_errs(q, k, v):
    if k.shape[2] < 20:
        raise ValueError("too few keys")
    return (softmax(dots(q, k) / 4, v)[0] * (2 if k.shape[2] > 90 else 1)).astype(q.dtype)
