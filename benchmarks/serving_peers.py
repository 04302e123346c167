"""Others' serving kernels, each bound to a batch. What they plan on the host is left out of their time."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

import torch
from serving_batch import Attend, Batch, int32
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

FLASHINFER_WORKSPACE_BYTES = 256 << 20


def _flashinfer(wrapper: str, **options: object) -> Any:
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    return getattr(importlib.import_module("flashinfer"), wrapper)(workspace, **options)


def _planned_on_pages(wrapper: Any, batch: Batch, *queries: Tensor, **options: object) -> Attend:
    lists = batch.kv_indptr, batch.kv_indices, batch.last_page_len
    sizes = batch.heads, batch.kv_heads, batch.dim, batch.page_size
    wrapper.plan(
        *queries, *lists, *sizes, q_data_type=batch.q.dtype, kv_data_type=batch.pools.dtype, **options
    )
    return partial(wrapper.run, batch.q, tuple(batch.pools), k_scale=batch.k_scale)


def flashinfer_paged(batch: Batch) -> list[Attend]:
    """Each of FlashInfer's kernels for the batch."""
    if max(batch.q_lens) == 1:
        wrappers = [
            _flashinfer("BatchDecodeWithPagedKVCacheWrapper", use_tensor_cores=on) for on in (False, True)
        ]
        return [_planned_on_pages(wrapper, batch) for wrapper in wrappers]
    backends = ["fa2"] if batch.fp8 else ["fa2", "fa3"]
    wrappers = [_flashinfer("BatchPrefillWithPagedKVCacheWrapper", backend=backend) for backend in backends]
    return [_planned_on_pages(wrapper, batch, batch.cu_seqlens_q, causal=True) for wrapper in wrappers]


def flashinfer_packed(batch: Batch) -> Attend:
    wrapper = _flashinfer("BatchPrefillWithRaggedKVCacheWrapper", backend="fa3")
    sizes = batch.heads, batch.kv_heads, batch.dim
    wrapper.plan(batch.cu_seqlens_q, batch.cu_seqlens_k, *sizes, causal=True, q_data_type=batch.q.dtype)
    return partial(wrapper.run, batch.q, *batch.packed)


def vllm_paged(batch: Batch) -> Attend:
    unified = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention").unified_attention
    out = torch.empty_like(batch.q)
    lengths = batch.cu_seqlens_q, max(batch.q_lens), int32(batch.kv_lens), max(batch.kv_lens)

    def attend() -> Tensor:
        unified(
            batch.q,
            *batch.pools,
            out,
            *lengths,
            softmax_scale=batch.scale,
            causal=True,
            window_size=(-1, -1),
            block_table=batch.page_table,
            softcap=0,
            **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        )
        return out

    return attend


def torch_packed(batch: Batch) -> Attend:
    k, v = batch.packed
    lengths = batch.cu_seqlens_q, batch.cu_seqlens_k, max(batch.q_lens), max(batch.kv_lens)

    def attend() -> Tensor:
        out = varlen_attn(batch.q, k, v, *lengths, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out

    return attend
