"""SGLang's Triton kernels for decoding and for extending a cached prefix."""

import functools
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported, triton_device

from_sglang = functools.partial(imported, "SGLang 1.0")
FOLDER = "sglang.kernels.ops.attention"
decode_attention_fwd = from_sglang(f"{FOLDER}.decode_attention", "decode_attention_fwd", "k_scale", "lse_out")
extend_attention_fwd = from_sglang(
    f"{FOLDER}.extend_attention", "extend_attention_fwd", "k_scale", "lse_extend"
)

COMPILED_IN = (
    *("dtype", "kv_dtype", "heads", "kv_heads", "head_dim", "v_head_dim", "batch", "strides", "kv_pool"),
    *("softcap", "sinks", "return_lse"),
)


def as_number(scale: Tensor | None) -> float:
    return 1.0 if scale is None else scale.item()


def is_documented(case: attncheck.Case) -> bool:
    """MLA's head dims go together. Scales are numbers on the host, so a graph cannot take new ones."""
    if (case.head_dim == 576) != (case.v_head_dim == 512) or (case.graph and case.kv_dtype != "plain"):
        return False
    return bool(case.causal or case.window_left == case.window_right)


declare = functools.partial(
    attncheck.attention,
    layout="bshd",
    dtypes=("bf16", "fp16"),
    kv_dtypes=("same", "e4m3", "e5m2"),
    head_dims=(range(32, 257, 8), 576),
    v_head_dims=(range(32, 257, 8), 512),
    page_sizes=[1],
    gqa=True,
    causal_align="per-sequence",
    supports=is_documented,
    unused_entries="any",
    graph=True,
)


# A request always has its own token in the cache. The configurations are numbers of splits over the keys.
@declare(
    device=triton_device(),
    q_lengths=[1],
    empty_rows="never",
    sink_in_lse=False,
    unused_keys="any",
    strided="outer",
    configs=(1, 8, 64),
    precision=("products", "q-fp8", "p-fp8-unscaled", "fp8-sums"),
    compiles_on=(*COMPILED_IN, "config"),
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    return_lse: bool,
    config: int,
) -> Any:
    batch, _, heads, channels = out.shape
    floats = functools.partial(torch.empty, dtype=torch.float32, device=q.device)
    lse = floats(batch, heads, 1)
    # The server's slots are int64, and the kernel forms its offsets in their type.
    decode_attention_fwd(
        *(q[:, 0], k[:, 0], v[:, 0], out[:, 0], kv_indptr, kv_indices.long()),
        attn_logits=floats(batch, heads, config, channels),
        attn_lse=floats(batch, heads, config),
        num_kv_splits=kv_indptr.new_full((batch,), config),
        max_kv_splits=config,
        sm_scale=scale,
        k_scale=as_number(k_scale),
        v_scale=as_number(v_scale),
        logit_cap=softcap or 0.0,
        sinks=sinks,
        lse_out=lse[..., 0] if return_lse else None,
    )
    return (out, lse) if return_lse else out


# A scale of 0 stands for the default, and a window of 0 for none. Only the pool may be a view. It reads
# slots before the window, so those must be finite.
@declare(
    device="cuda",
    where=("new_keys=true", "scale!=0", "window_left!=0"),
    strided={"k": "outer", "v": "outer"},
    precision=("q-fp8", "p-fp8-unscaled", "fp8-sums"),
    compiles_on=(*COMPILED_IN, "causal", "window"),
)
def extend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_q_len: int,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    return_lse: bool,
) -> Any:
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    extend_attention_fwd(
        *(q, k_new, v_new, out, k[:, 0], v[:, 0], cu_seqlens_q, kv_indptr, kv_indices),
        custom_mask=None,
        is_causal=causal,
        mask_indptr=None,
        max_len_extend=max_q_len,
        k_scale=as_number(k_scale),
        v_scale=as_number(v_scale),
        sm_scale=scale,
        logit_cap=softcap or 0.0,
        sliding_window_size=-1 if window is None or window[0] is None else window[0],
        sinks=sinks,
        lse_extend=lse if return_lse else None,
    )
    return (out, lse.T) if return_lse else out
