"""FlashInfer's batch decode and batch prefill on a paged cache: `plan`, and then `run`."""

import functools
from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported

from_flashinfer = functools.partial(imported, "FlashInfer 0.5 (flashinfer-python)", "flashinfer")
Decode = from_flashinfer("BatchDecodeWithPagedKVCacheWrapper", "use_tensor_cores")
Prefill = from_flashinfer("BatchPrefillWithPagedKVCacheWrapper", "backend")

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
WORKSPACE_BYTES = 256 << 20


@functools.cache
def wrapper(kind: Any, **options: Any) -> Any:
    """As in a server, one wrapper and its workspace serve every call."""
    return kind(torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"), "NHD", **options)


def plan(kernel: Any, *lists: Tensor, **options: Any) -> None:
    try:
        kernel.plan(*lists, **options)
    except RuntimeError as error:
        if "Increase the workspace buffer size" not in str(error):
            raise
        raise attncheck.Unsupported("it asks for more than twice the recommended workspace") from None


def planned(
    q: Tensor, k: Tensor, scale: float, window: tuple[int | None, int | None] | None, softcap: float | None
) -> dict[str, Any]:
    return {
        "num_qo_heads": q.shape[-2],
        "num_kv_heads": k.shape[2],
        "page_size": k.shape[1],
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
        "sm_scale": scale,
        "window_left": -1 if window is None or window[0] is None else window[0],
        "logits_soft_cap": softcap,
    }


def numbers(**scales: Tensor | None) -> dict[str, float]:
    return {name: scale.item() for name, scale in scales.items() if scale is not None}


def has_one_view(case: attncheck.Case) -> bool:
    """K and V must have the same strides."""
    return bool(case.k_view == case.v_view)


def has_nan_before_a_window(case: attncheck.Case) -> bool:
    """Only the FlashAttention-2 kernel starts at the window. The others weigh earlier values by 0."""
    return bool(case.window_left is not None and case.unused_keys == "nan")


def decode_takes(case: attncheck.Case) -> bool:
    on_tensor_cores = case.config == 1
    on_cuda_cores = case.heads // case.kv_heads in (1, 2, 3, 4, 8) and not has_nan_before_a_window(case)
    return has_one_view(case) and (on_tensor_cores or on_cuda_cores)


def prefill_takes(case: attncheck.Case) -> bool:
    is_fa2 = case.config == 0
    return has_one_view(case) and (is_fa2 or (case.kv_dtype == "plain" and not has_nan_before_a_window(case)))


# It splits long sequences over the keys, and holds the parts' results in the input type.
declare = functools.partial(
    attncheck.attention,
    device="cuda",
    layout="bshd",
    dtypes=("bf16", "fp16"),
    kv_dtypes=("same", "e4m3", "e5m2"),
    head_dims=(64, 128, 256),
    page_sizes=range(1, 1025),
    gqa=True,
    causal_align="per-sequence",
    strided="outer",
    align=16,
    unused_keys="any",
    lse_base=2,
    precision=("out-partials", "v-scaled"),
    compiles_on=("dtype", "kv_dtype", "head_dim", "window", "softcap", "config"),
)


@declare(
    q_lengths=[1], where="window_right=none", supports=decode_takes, configs=("cuda-cores", "tensor-cores")
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor,
    scale: float,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    return_lse: bool,
    config: str,
) -> Any:
    kernel = wrapper(Decode, use_tensor_cores=config == "tensor-cores")
    options = planned(q, k, scale, window, softcap)
    plan(kernel, kv_indptr, kv_indices, last_page_len, head_dim=q.shape[3], **options)
    result = kernel.run(q[:, 0], (k, v), return_lse=return_lse, **numbers(k_scale=k_scale, v_scale=v_scale))
    return (result[0][:, None], result[1][..., None]) if return_lse else result[:, None]


@declare(
    where=("q_len<=kv_len", "window_right=none"),
    supports=prefill_takes,
    configs=("fa2", *["fa3"] * ON_HOPPER),
)
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    return_lse: bool,
    config: str,
) -> Any:
    kernel = wrapper(Prefill, backend=config)
    options = planned(q, k, scale, window, softcap)
    lists = cu_seqlens_q, kv_indptr, kv_indices, last_page_len
    plan(kernel, *lists, head_dim_qk=q.shape[2], causal=causal, **options)
    result = kernel.run(q, (k, v), return_lse=return_lse, **numbers(k_scale=k_scale, v_scale=v_scale))
    return (result[0], result[1].T) if return_lse else result
