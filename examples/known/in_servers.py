"""Bugs of serving and RoPE kernels, without attncheck: python in_servers.py NAME. Some end the context."""

import importlib
import os
import sys
from typing import Any

import torch
from torch import Tensor


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def int32(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def compare(out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | float = 0) -> None:
    """Prints the largest difference from float64, for tensors of one head. A further column is a sink."""
    q, k, v = (x.flatten(0, -2).double() for x in (q, k, v))
    bias = torch.as_tensor(bias, device="cuda")
    scores = torch.nn.functional.pad(scale * q @ k.T, (0, bias.shape[-1] - len(k) if bias.ndim else 0))
    exact = (scores + bias).softmax(-1)[:, : len(k)] @ v
    print((out.flatten(0, -2) - exact).abs().max().item())


def vllm(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True, window: int = -1, **options: Any) -> Tensor:
    """One sequence on one page."""
    module = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    out = torch.empty(q.shape, dtype=torch.bfloat16, device="cuda")
    module.unified_attention(
        *(q, k[None], v[None], out, int32([0, len(q)]), len(q), int32([len(k)]), len(k), 0.125, causal),
        window_size=(window, 0 if causal else window),
        block_table=int32([[0]]),
        **{"softcap": 0, "q_descale": None, "k_descale": None, "v_descale": None, **options},
    )
    return out


def distances(count: int) -> Tensor:
    """j - i"""
    return torch.arange(count, device="cuda") - torch.arange(count, device="cuda")[:, None]


def vllm_alibi_with_sinks() -> None:
    q, k, v = normal(3, 16, 1, 64)
    slope, sink = torch.tensor([[0.5], [2.0]], device="cuda")
    bias = torch.where(distances(16) <= 0, slope * distances(16), -torch.inf)
    out = vllm(q, k, v, alibi_slopes=slope, sinks=sink)
    compare(out, q, k, v, 0.125, torch.cat([bias, sink.expand(16, 1)], 1))


def vllm_window_without_causal() -> None:
    q, k, v = normal(3, 16, 1, 64)
    bias = torch.where(distances(16).abs() <= 2, 0, -torch.inf)
    compare(vllm(q, k, v, causal=False, window=2), q, k, v, 0.125, bias)


def vllm_softcap() -> None:
    q = 4 * torch.ones(16, 1, 64, dtype=torch.bfloat16, device="cuda")
    print(vllm(q, q, q, softcap=1.0).isnan().all().item())


def vllm_window_and_low_scores() -> None:
    """The second query's window hides the whole of the first tile."""
    v = torch.ones(41, 1, 64, dtype=torch.float16, device="cuda")
    print(vllm(v[:2], -3 * v, v, window=8)[1, 0, 0].item(), "should be 1")


def vllm_fp8_scales() -> None:
    q, k, v = normal(3, 32, 1, 64).to(torch.float8_e4m3fn)
    mode = importlib.import_module("vllm.v1.kv_cache_interface").KVQuantMode.FP8_PER_TENSOR
    one = torch.ones((), device="cuda")
    plain, scaled = (vllm(q, k, v, k_descale=one, v_descale=by * one, kv_quant_mode=mode) for by in (1, 4))
    print((scaled.float().norm() / plain.float().norm()).item(), "should be 4")


def vllm_scales_before_the_window() -> None:
    """The first slot lies before the window, where a server has freed the pages."""
    q = torch.ones(2, 1, 64, dtype=torch.float16, device="cuda")
    codes, scales = (
        torch.ones(32, 1, 64, dtype=torch.int8, device="cuda"),
        torch.ones(1, 32, 1, device="cuda"),
    )
    scales[0, 0] = torch.nan
    mode = importlib.import_module("vllm.v1.kv_cache_interface").KVQuantMode.INT8_PER_TOKEN_HEAD
    out = vllm(q, codes, codes, window=8, kv_quant_mode=mode, k_scale_cache=scales, v_scale_cache=scales)
    print(out[0, 0, 0].item(), "should be 1")


def sglang_fp16_products() -> None:
    """The real keys are 1, and their codes 1,024."""
    decode = importlib.import_module("sglang.kernels.ops.attention.decode_attention").decode_attention_fwd
    q = torch.full((1, 1, 64), 128, dtype=torch.float16, device="cuda")
    k, out = torch.full_like(q, 1024).to(torch.float8_e5m2), torch.empty_like(q)
    scratch = torch.empty(1, 1, 1, 64, device="cuda"), torch.empty(1, 1, 1, device="cuda")
    decode(q, k, k, out, int32([0, 1]), int32([0]), *scratch, int32([1]), 1, 0.125, 1 / 1024, 1 / 1024)
    print(out[0, 0, 0].item(), "should be 1")


def sglang_extend(q: Tensor, k: Tensor, v: Tensor, cache: Any = None, **options: Any) -> Tensor:
    """One causal sequence, whose last keys are new. `cache` is the type of the others."""
    module = importlib.import_module("sglang.kernels.ops.attention.extend_attention")
    cached = len(k) - len(q)
    out = torch.empty_like(v[cached:])
    lists = int32([0, len(q)]), int32([0, cached]), int32(range(cached))
    tensors = q, k[cached:], v[cached:], out, k.to(cache), v.to(cache)
    module.extend_attention_fwd(*tensors, *lists, None, True, None, len(q), 1.0, 1.0, 0.125, **options)
    return out


def sglang_window(cached: int, queries: int, dim: int, v_dim: int, window: int) -> None:
    q, k, v = normal(queries, 1, dim), normal(cached + queries, 1, dim), normal(cached + queries, 1, v_dim)
    behind = -distances(cached + queries)[cached:]
    bias = torch.where((behind >= 0) & (behind <= window), 0, -torch.inf)
    compare(sglang_extend(q, k, v, sliding_window_size=window), q, k, v, 0.125, bias)


def sglang_fp8_split_head() -> None:
    """A head of 192 channels is multiplied in two parts. FP8 holds all these values exactly."""
    q, k, v = (
        normal(rows, 1, dim).to(torch.float8_e4m3fn).bfloat16()
        for rows, dim in [(1, 192), (4, 192), (4, 128)]
    )
    compare(sglang_extend(q, k, v, torch.float8_e4m3fn), q, k, v, 0.125)


def sglang_high_sink() -> None:
    """The sink is no part of the row's maximum, so its exponential overflows."""
    lse, sink = torch.tensor([[[0.0]], [[100.0]]], device="cuda")
    sglang_extend(*normal(3, 1, 1, 64), sinks=sink[0], lse_extend=lse)
    print(lse.item(), "should be 100")


def vllm_merge_grid_limit() -> None:
    merge = importlib.import_module("vllm.v1.attention.ops.triton_merge_attn_states").merge_attn_states
    side, lse = normal(1, 65536, 8), torch.zeros(65536, 1, device="cuda")
    merge(torch.empty_like(side), side, lse, side, lse)


def fla_grid_limit() -> None:
    rotate = importlib.import_module("fla.modules.rotary").rotary_embedding
    rotate(normal(1, 1, 65536, 8), *normal(2, 1, 4))


def liger_one_token_tables() -> None:
    """With one token, a table counts as contiguous whatever the stride of its token axis."""
    rotate = importlib.import_module("liger_kernel.transformers.rope").liger_rotary_pos_emb
    q, (cos, sin) = normal(2, 1, 1, 8), normal(2, 2, 1, 8)
    right, _ = rotate(q.clone(), q.clone(), cos, sin)
    wrong, _ = rotate(q.clone(), q.clone(), cos, sin.as_strided(sin.shape, (8, 0, 1)))
    print((right - wrong).abs().max().item())


def flashinfer_decode(q: Tensor, k: Tensor, v: Tensor, scale: float, **scales: float) -> Tensor:
    """Each query has the one page, which is full."""
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    module = importlib.import_module("flashinfer")
    kernel = module.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
    lists = int32(range(len(q) + 1)), int32([0] * len(q)), int32([len(k)] * len(q))
    kernel.plan(*lists, 1, 1, 128, len(k), q_data_type=q.dtype, kv_data_type=k.dtype, sm_scale=scale)
    out: Tensor = kernel.run(q, (k[None], v[None]), **scales)
    return out


def flashinfer_finite_mask() -> None:
    """Hidden and padding keys get a q.k of -50,000, and these keys have less."""
    q, (k, v) = normal(1, 1, 128), normal(2, 5, 1, 128)
    q[..., 0], k[..., 0] = 256, -256
    compare(flashinfer_decode(q, k, v, 0.01), q, k, v, 0.01)


def flashinfer_small_scales() -> None:
    """The scale multiplies those -50,000 too."""
    q, (k, v) = normal(1, 1, 128), normal(2, 5, 1, 128)
    for scale in (1e-5, 0.0, -0.125):
        compare(flashinfer_decode(q, k, v, scale), q, k, v, scale)


def flashinfer_fp8_scales() -> None:
    """So does K's scale, which is small when the codes fill their range."""
    q, (k, v) = normal(1, 1, 128), normal(2, 5, 1, 128)
    k_scale = k.abs().max().item() / 448
    codes, v = (k / k_scale).to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    out = flashinfer_decode(q, codes, v, 0.005, k_scale=k_scale)
    compare(out, q, codes.float() * k_scale, v.float(), 0.005)


def flashinfer_large_strides() -> None:
    q = torch.zeros(3, 2**31 + 128, dtype=torch.bfloat16, device="cuda")[:, None, :128].normal_()
    k, v = normal(2, 5, 1, 128)
    compare(flashinfer_decode(q, k, v, 0.125), q, k, v, 0.125)


def flashinfer_prefill(backend: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """One sequence, on pages of one slot."""
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    module = importlib.import_module("flashinfer")
    kernel = module.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
    lists = int32([0, len(q)]), int32([0, len(k)]), int32(range(len(k))), int32([1])
    kernel.plan(*lists, 1, 1, 128, 1, q_data_type=q.dtype, sm_scale=0.125, **options)
    out: Tensor = kernel.run(q, (k[:, None], v[:, None]))
    return out


def flashinfer_window_without_causal() -> None:
    """It splits as many keys as a causal window would have, and drops the later ones."""
    q, k, v = normal(3, 512, 1, 128)
    out = flashinfer_prefill("fa2", q, k, v, window_left=4)
    compare(out, q, k, v, 0.125, torch.where(distances(512) >= -4, 0, -torch.inf))


def flashinfer_reads_past_the_list() -> None:
    """It reads a whole tile's entries of `kv_indices`. That seldom faults, so run it in compute-sanitizer."""
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    print(flashinfer_prefill("fa3", *normal(3, 8, 1, 128)).sum().item())


def varlen(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    attend = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    out: Tensor = attend(q, k, v, int32([0, len(q)]), int32([0, len(k)]), len(q), len(k), **options)
    return out


def varlen_wide_window() -> None:
    """A side that is at least the number of keys is taken for no limit, though there are more queries."""
    q, (k, v) = normal(8, 1, 64), normal(2, 2, 1, 64)
    print(varlen(q, k, v, window_size=(-1, 2))[0].abs().max().item(), "should be 0, since it sees no key")


def varlen_scale_not_positive() -> None:
    q, k, v = normal(3, 8, 1, 64)
    compare(varlen(q, k, v, scale=-0.125), q, k, v, -0.125)


def varlen_no_keys() -> None:
    q, k = normal(8, 1, 64).requires_grad_(), normal(0, 1, 64)
    varlen(q, k, k).sum().backward()


BUGS = {
    "vllm/alibi-with-sinks": vllm_alibi_with_sinks,
    "vllm/window-without-causal": vllm_window_without_causal,
    "vllm/scales-before-the-window": vllm_scales_before_the_window,
    "vllm/widest-window": lambda: vllm(*normal(3, 16, 1, 64), window=2**31 - 1),
    "vllm/softcap": vllm_softcap,
    "vllm/fp8-scales": vllm_fp8_scales,
    "vllm/window-and-low-scores": vllm_window_and_low_scores,
    "vllm/merge-grid-limit": vllm_merge_grid_limit,
    "sglang/fp16-products": sglang_fp16_products,
    "sglang/widest-window": lambda: sglang_window(4, 4, 64, 64, 2**31 - 1),
    "sglang/narrow-values": lambda: sglang_window(17, 1, 40, 32, 1),
    "sglang/fp8-split-head": sglang_fp8_split_head,
    "sglang/high-sink": sglang_high_sink,
    "flashinfer/finite-mask": flashinfer_finite_mask,
    "flashinfer/finite-mask-and-small-scales": flashinfer_small_scales,
    "flashinfer/finite-mask-and-fp8-scales": flashinfer_fp8_scales,
    "flashinfer/large-strides": flashinfer_large_strides,
    "flashinfer/window-without-causal": flashinfer_window_without_causal,
    "flashinfer/reads-past-the-list": flashinfer_reads_past_the_list,
    "varlen/wide-window": varlen_wide_window,
    "varlen/scale-not-positive": varlen_scale_not_positive,
    "varlen/no-tokens": lambda: varlen(normal(0, 1, 64), *normal(2, 8, 1, 64)),
    "varlen/no-tokens-in-backward": varlen_no_keys,
    "varlen/grid-limit": lambda: varlen(*normal(3, 2, 65536, 8)),
    "fla/grid-limit": fla_grid_limit,
    "liger/one-token-tables": liger_one_token_tables,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in BUGS:
        sys.exit("\n".join(["Name one of:", *BUGS]))
    torch.manual_seed(0)
    BUGS[sys.argv[1]]()
