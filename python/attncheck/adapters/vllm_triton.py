"""vLLM's Triton unified attention, called as its TRITON_ATTN backend calls it."""

import functools
import inspect

import torch
from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported, triton_device

from_vllm = functools.partial(imported, "vLLM 0.20 to 0.36")
MODULE = "vllm.v1.attention.ops.triton_unified_attention"
unified_attention = from_vllm(MODULE, "unified_attention", "softmax_segm_output", "kv_quant_mode")
KVQuantMode = from_vllm(MODULE, "KVQuantMode")
# 0.20 refuses a scale for Q, and attention that is not causal.
KERNEL_PARAMETERS = inspect.signature(from_vllm(MODULE, "kernel_unified_attention").fn).parameters

# A batch of at most so many short sequences is split over the keys, into so many segments.
MOST_SPLIT_SEQUENCES, SEGMENTS = 128, 16


def is_documented(case: attncheck.Case) -> bool:
    """Without `causal`, a window has two equal sides and there is no ALiBi."""
    if not case.causal and (case.window_left != case.window_right or case.alibi != "none"):
        return False
    if case.q_dtype != "plain":
        return bool(case.kv_dtype == "e4m3" and case.scales == "tensor")
    return bool(case.kv_dtype != "int8" or case.scales == "token")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_q_len: int,
    page_table: Tensor,
    kv_lens: Tensor,
    max_kv_len: int,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_scale: Tensor | None = None,
) -> None:
    if k_scale is not None and k_scale.ndim > 0:
        mode = KVQuantMode.INT8_PER_TOKEN_HEAD if k.dtype == torch.int8 else KVQuantMode.FP8_PER_TOKEN_HEAD
        scales = {"k_descale": None, "v_descale": None, "k_scale_cache": k_scale, "v_scale_cache": v_scale}
    else:
        mode = KVQuantMode.NONE if k_scale is None else KVQuantMode.FP8_PER_TENSOR
        scales = {"k_descale": k_scale, "v_descale": v_scale}
    left = -1 if window is None or window[0] is None else window[0]
    segments = (min(len(q), MOST_SPLIT_SEQUENCES), q.shape[1], SEGMENTS)
    scratch = functools.partial(torch.empty, dtype=torch.float32, device=q.device)
    unified_attention(
        *(q, k, v, out, cu_seqlens_q, max_q_len, kv_lens, max_kv_len, scale, causal),
        window_size=(left, 0 if causal else left),
        # A server's tables have one width. Triton would compile anew for a width of 1 and for odd ones.
        block_table=torch.nn.functional.pad(page_table, (0, 16 - page_table.shape[1] % 16)),
        softcap=softcap or 0.0,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        seq_threshold_3D=MOST_SPLIT_SEQUENCES // k.shape[2] if len(q) <= MOST_SPLIT_SEQUENCES else None,
        num_par_softmax_segments=SEGMENTS,
        softmax_segm_output=scratch((*segments, 1 << (q.shape[2] - 1).bit_length())),
        softmax_segm_max=scratch(segments),
        softmax_segm_expsum=scratch(segments),
        kv_quant_mode=mode,
        q_descale=q_scale,
        **scales,
    )


if "q_scale" not in KERNEL_PARAMETERS:
    *others, _ = inspect.signature(attend).parameters.values()
    attend.__signature__ = inspect.Signature(others)  # type: ignore[attr-defined]

unified = attncheck.attention(
    device=triton_device(),
    layout="bshd",
    dtypes=("bf16", "fp16", "fp32", "e4m3"),
    kv_dtypes=("same", "e4m3", "e5m2", "int8"),
    scales=("tensor", "token"),
    head_dims=(range(32, 257, 8), 512),
    page_sizes=(16, range(32, 1057, 16)),
    gqa=True,
    causal_align="per-sequence",
    where=("q_len<=kv_len", *["causal=true"] * ("USE_CAUSAL" not in KERNEL_PARAMETERS)),
    supports=is_documented,
    strided="outer",
    unused_keys="any",
    unused_entries="any",
    graph=True,
    invariant=from_vllm(MODULE, "is_batch_invariant"),
    precision=("tf32", "p-fp8", "fp8-sums"),
    compiles_on=(
        *("dtype", "q_dtype", "kv_dtype", "scales", "batch", "heads", "kv_heads", "head_dim", "page_size"),
        *("strides", "kv_pool", "causal", "window", "softcap", "alibi", "sinks"),
    ),
)(attend)
