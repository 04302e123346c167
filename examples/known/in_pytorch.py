"""PyTorch's bugs, without attncheck: python in_pytorch.py NAME. Some end the CUDA context."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

CUDNN, FLASH, EFFICIENT = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def compare(
    backend: SDPBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    backward: bool = False,
    **options: Any,
) -> None:
    """Prints the largest difference from the math backend, in O and then in each gradient."""
    results = []
    for chosen in (SDPBackend.MATH, backend):
        inputs = [x.detach().requires_grad_(backward) for x in (q, k, v)]
        with sdpa_kernel(chosen):
            out = scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], mask, **options)
        results.append([out, *(torch.autograd.grad(out, inputs, torch.ones_like(out)) if backward else ())])
    print([(a.float() - b.float()).abs().max().item() for a, b in zip(*results, strict=True)])


def low_scores() -> None:
    q, k, v = (normal(1, 2, 64, 64) for _ in range(3))
    q[..., 0], k[..., 0] = 32, -32
    compare(CUDNN, q, k, v, torch.ones(64, 64, dtype=torch.bool, device="cuda"), backward=True)


def low_scores_in_fp16() -> None:
    q, k, v = (normal(1, 2, 64, 64, dtype=torch.float16) for _ in range(3))
    q[..., 0], k[..., 0] = 12, -12  # scores of about -18
    compare(CUDNN, q, k, v, torch.ones(64, 64, dtype=torch.bool, device="cuda"), backward=True)


def float32_bias(backend: SDPBackend) -> None:
    q, k, v = (normal(2, 4, 32, 16, dtype=torch.float16) for _ in range(3))
    compare(backend, q, k, v, normal(2, 4, 32, 32, dtype=torch.float32))


def misaligned(backend: SDPBackend, dtype: torch.dtype) -> None:
    q, k, v = (normal(1 + 64 * 64, dtype=dtype)[1:].view(1, 1, 64, 64) for _ in range(3))
    compare(backend, q, k, v)


def misaligned_rows(backend: SDPBackend) -> None:
    q, k, v = (normal(1, 2, 64, 66)[..., :64] for _ in range(3))
    compare(backend, q, k, v)


def broadcast_heads() -> None:
    k, v = (normal(1, 1, 65, 64).expand(1, 2, 65, 64) for _ in range(2))
    compare(EFFICIENT, normal(1, 2, 65, 64), k, v, normal(1, 2, 65, 65))


def scale_not_positive(backend: SDPBackend, device: str = "cuda") -> None:
    q, k, v = (
        normal(1, 1, 8, 64).to(device) if device == "cuda" else torch.randn(1, 1, 8, 64) for _ in range(3)
    )
    for scale in (-0.125, 0.0):
        compare(backend, q, k, v, is_causal=True, scale=scale)


def finite_mask() -> None:
    q, k, v = (normal(1, 1, 8, 64) for _ in range(3))
    mask = torch.ones(8, 8, dtype=torch.bool, device="cuda")
    mask[0] = False
    compare(CUDNN, q, k, v, mask)
    mask[0], mask[:, 7], k[:, :, 7] = True, False, 6e4
    compare(CUDNN, q.abs(), k, v, mask)


def empty_rows() -> None:
    k, v = normal(1, 1, 8, 64), normal(1, 1, 8, 64)
    compare(CUDNN, normal(1, 1, 1, 64), k, v, normal(1, 8).fill_(-torch.inf), backward=True)


def grid_limit(backend: SDPBackend) -> None:
    compare(backend, normal(1, 65536, 1, 8), normal(1, 65536, 2, 8), normal(1, 65536, 2, 8))


def broadcast_batch() -> None:
    q, k, v = normal(1, 1, 1, 8).expand(65536, -1, -1, -1), normal(65536, 1, 2, 8), normal(65536, 1, 2, 8)
    compare(EFFICIENT, q, k, v, backward=True)


def far_apart(stride: int, heads: int) -> Tensor:
    x = torch.empty_strided(
        (1, heads, 32, 16), (heads * stride, stride, 16, 1), dtype=torch.bfloat16, device="cuda"
    )
    return x.copy_(normal(1, heads, 32, 16))


def large_strides(stride: int, heads: int) -> None:
    compare(EFFICIENT, normal(1, heads, 32, 16), far_apart(stride, heads), normal(1, heads, 32, 16))


def cudnn_large_row_stride() -> None:
    k, v = normal(1, 1, 256, 32), normal(1, 1, 256, 32)
    q = torch.empty_strided((1, 1, 2, 32), (32, 32, 2**32 + 2**23, 1), dtype=k.dtype, device="cuda")
    compare(CUDNN, q.copy_(normal(1, 1, 2, 32)), k, v)


def cudnn_gradients(do: Tensor) -> None:
    q, k, v = (normal(*do.shape).requires_grad_() for _ in range(3))
    with sdpa_kernel(CUDNN):
        out = scaled_dot_product_attention(q, k, v)
    gradients = torch.autograd.grad(out, (q, k, v), do)
    with sdpa_kernel(SDPBackend.MATH):
        exact = torch.autograd.grad(scaled_dot_product_attention(q, k, v), (q, k, v), do.contiguous())
    print([(a - b).abs().max().item() for a, b in zip(gradients, exact, strict=True)])


def stale_do_strides() -> None:
    """Each call is right alone. The second gets the plan of the first."""
    cudnn_gradients(normal(1, 2, 32, 16))
    cudnn_gradients(normal(1, 32, 2, 16).transpose(1, 2))


def large_row_stride() -> None:
    q, k = (normal(1, 1, 2, 16, dtype=torch.float32) for _ in range(2))
    v = torch.empty_strided(k.shape, (0, 0, 2**31 + 1024, 1), device="cuda").copy_(k)
    compare(SDPBackend.MATH, q, k, v)


def broadcast_query() -> None:
    """The first call raises an error, and the second ends the process."""
    q, k, v = normal(1, 2, 192, 128).expand(3, -1, -1, -1), normal(3, 2, 192, 128), normal(3, 2, 192, 32)
    for _ in range(2):
        try:
            compare(CUDNN, q, k, v, backward=True)
        except RuntimeError as error:
            print(error, flush=True)


def flex_shared_memory() -> None:
    bias = normal(2, 1, 128, 308, dtype=torch.float32)
    blocks = create_block_mask(lambda b, h, i, j: i - j <= 128, None, None, 128, 308)
    q, k, v = (normal(2, 2, length, 64).requires_grad_() for length in (128, 308, 308))
    torch.compile(flex_attention)(q, k, v, lambda score, b, h, i, j: score + bias[b, 0, i, j], blocks)


def flex_shared_memory_in_float32() -> None:
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 303, 303)
    q, k, v = (normal(1, 1, 303, 132, dtype=torch.float32) for _ in range(3))
    torch.compile(flex_attention)(q, k, v, block_mask=blocks)


def flex_large_strides() -> None:
    lengths = torch.tensor([9], device="cuda")
    blocks = create_block_mask(lambda b, h, i, j: j < lengths[b], 1, None, 1, 32)
    torch.compile(flex_attention)(
        normal(1, 3, 1, 16), far_apart(2**31 + 1024, 3), normal(1, 3, 32, 16), block_mask=blocks
    )


def flex_large_mask_stride() -> None:
    mask = torch.empty_strided((2, 2, 2), (2**32 + 2**23, 2, 1), dtype=torch.bool, device="cuda").fill_(True)
    blocks = create_block_mask(lambda b, h, i, j: mask[b, i, j], 2, None, 2, 2)
    q, k, v = (normal(2, 1, 2, 64) for _ in range(3))
    torch.compile(flex_attention)(q, k, v, block_mask=blocks)


def flex_grid_limit() -> None:
    q, k, v = (normal(1, 65536, 2, 16) for _ in range(3))
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, 65536, 2, 2)
    torch.compile(flex_attention)(q, k, v, block_mask=blocks)


def flex_short_grouped_queries() -> None:
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, 64, 199)
    q, k, v = normal(1, 4, 64, 64), normal(1, 1, 199, 64), normal(1, 1, 199, 64)
    torch.compile(flex_attention)(q, k, v, block_mask=blocks, enable_gqa=True)


BUGS = {
    "cudnn/low-scores": low_scores,
    "cudnn/low-scores-in-fp16": low_scores_in_fp16,
    "cudnn/float32-bias": lambda: float32_bias(CUDNN),
    "cudnn/finite-mask": finite_mask,
    "cudnn/empty-rows": empty_rows,
    "cudnn/scale-not-positive": lambda: scale_not_positive(CUDNN),
    "cudnn/misaligned": lambda: misaligned(CUDNN, torch.bfloat16),
    "cudnn/misaligned-rows": lambda: misaligned_rows(CUDNN),
    "cudnn/grid-limit": lambda: grid_limit(CUDNN),
    "cudnn/broadcast-query": broadcast_query,
    "cudnn/large-strides": cudnn_large_row_stride,
    "cudnn/large-strides-of-do": lambda: cudnn_gradients(far_apart(2**32 + 2**23, 2)),
    "cudnn/stale-do-strides": stale_do_strides,
    "math/large-strides": large_row_stride,
    "flash/scale-not-positive": lambda: scale_not_positive(FLASH),
    "flash/scale-not-positive-on-cpu": lambda: scale_not_positive(FLASH, "cpu"),
    "flash/misaligned": lambda: misaligned(FLASH, torch.bfloat16),
    "flash/grid-limit": lambda: grid_limit(FLASH),
    "efficient/misaligned": lambda: misaligned(EFFICIENT, torch.float32),
    "efficient/misaligned-rows": lambda: misaligned_rows(EFFICIENT),
    "efficient/broadcast-heads": broadcast_heads,
    "efficient/broadcast-batch": broadcast_batch,
    "efficient/float32-bias": lambda: float32_bias(EFFICIENT),
    "efficient/grid-limit": lambda: grid_limit(EFFICIENT),
    "efficient/large-strides": lambda: large_strides(1_500_000_000, 4),
    "efficient/larger-strides": lambda: large_strides(2**31 + 1024, 2),
    "flex/grid-limit": flex_grid_limit,
    "flex/large-strides": flex_large_strides,
    "flex/large-strides-of-a-mask": flex_large_mask_stride,
    "flex/shared-memory": flex_shared_memory,
    "flex/shared-memory-in-float32": flex_shared_memory_in_float32,
    "flex/short-grouped-queries": flex_short_grouped_queries,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in BUGS:
        sys.exit("\n".join(["Name one of:", *BUGS]))
    torch.manual_seed(0)
    BUGS[sys.argv[1]]()
