"""The four backends of torch.nn.functional.scaled_dot_product_attention."""

import functools
import warnings
from collections.abc import Callable

import attncheck
from attncheck.adapters._libraries import needing

with needing("PyTorch 2.9 or later"):
    import torch
    from torch import Tensor
    from torch.backends import cuda
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    from attncheck._frameworks.in_torch import DTYPES

ON_GPU = torch.cuda.is_available()
HALF_TYPES = ("bf16", "fp16")
ALL_TYPES = (*HALF_TYPES, "fp32")
ANY_HEAD_DIM = range(1, 1025)
CUDNN_HEAD_DIMS = range(8, 257 if ON_GPU and torch.cuda.get_device_capability() == (9, 0) else 129, 8)

# TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which NVIDIA's containers set, would make the math backend round more.
torch.set_float32_matmul_precision("highest")


def attend(
    backend: SDPBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -torch.inf)
    with sdpa_kernel(backend), warnings.catch_warnings(record=True) as objections:
        warnings.simplefilter("always")
        try:
            grouped = q.shape[1] != k.shape[1]
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
    reasons = [str(objection.message).partition(" (Triggered")[0] for objection in objections]
    reasons = [reason for reason in reasons if "not used because" not in reason and "disabled" not in reason]
    raise attncheck.Unsupported(f"PyTorch refuses it: {next(iter(reasons), 'no kernel is available')}")


def is_documented(case: attncheck.Case) -> bool:
    """is_causal excludes attn_mask, which has Q's type or is float32."""
    return not (case.causal and (case.mask, case.bias) != ("none", "none")) and case.bias_dtype in (
        case.dtype,
        "fp32",
    )


def asking(can_use: Callable[[cuda.SDPAParams], bool]) -> Callable[[attncheck.Case], bool]:
    """A fused backend's limits depend on the GPU and the versions. PyTorch tells them from the shapes."""

    def supports(case: attncheck.Case) -> bool:
        def shaped(heads: int, rows: int, columns: int, gradients: bool = case.backward) -> Tensor:
            row = torch.empty(columns, dtype=DTYPES[case.dtype], device="cuda", requires_grad=gradients)
            return row.expand(case.batch, heads, rows, columns)

        q = shaped(case.heads, case.q_len, case.head_dim)
        k, v = (shaped(case.kv_heads, case.kv_len, width) for width in (case.head_dim, case.v_head_dim))
        has_mask = (case.mask, case.bias) != ("none", "none")
        mask = shaped(case.heads, case.q_len, case.kv_len, gradients=case.dbias) if has_mask else None
        grouped = case.heads != case.kv_heads
        return is_documented(case) and can_use(cuda.SDPAParams(q, k, v, mask, 0.0, case.causal, grouped))

    return supports


declare = functools.partial(attncheck.attention, cross=True, backward=True, supports=is_documented)
# The fused kernels ask that the last stride of Q, K and V be 1, and nothing else.
FUSED_VIEWS = {
    "q": "broadcast",
    "k": "broadcast",
    "v": "broadcast",
    "do": "any",
    "mask": "any",
    "bias": "any",
}


@declare(
    dtypes=ALL_TYPES,
    bias_dtypes=ALL_TYPES,
    v_head_dims=ANY_HEAD_DIM,
    gqa=True,
    strided=True,
    shared_rows=True,
    gradients="bias",
)
def math(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    return attend(SDPBackend.MATH, q, k, v, scale, causal, mask, bias)


@declare(
    device="cuda",
    dtypes=HALF_TYPES,
    bias_dtypes=ALL_TYPES,
    head_dims=CUDNN_HEAD_DIMS,
    v_head_dims=CUDNN_HEAD_DIMS,
    where="kv_len>1",
    supports=asking(cuda.can_use_cudnn_attention),
    gqa=True,
    strided=FUSED_VIEWS,
    shared_rows=True,
    # cuDNN builds a plan for each.
    compiles_on=("dtype", "shape", "strides", "causal", "mask", "bias", "shared_rows"),
)
def cudnn(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    return attend(SDPBackend.CUDNN_ATTENTION, q, k, v, scale, causal, mask, bias)


@declare(
    device="cuda",
    dtypes=ALL_TYPES,
    bias_dtypes=ALL_TYPES,
    head_dims=range(4, 1025, 4),
    v_head_dims=range(4, 1025, 4),
    supports=asking(cuda.can_use_efficient_attention),
    gradients="bias",
    strided=FUSED_VIEWS,
    shared_rows=True,
)
def efficient(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    return attend(SDPBackend.EFFICIENT_ATTENTION, q, k, v, scale, causal, mask, bias)


@declare(
    dtypes=HALF_TYPES,
    head_dims=range(1, 257),
    supports=asking(cuda.can_use_flash_attention),
    gqa=True,
    strided=FUSED_VIEWS,
)
def flash_on_gpu(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    return attend(SDPBackend.FLASH_ATTENTION, q, k, v, scale, causal)


# It adds up dK and dV in the input type.
@declare(
    dtypes=ALL_TYPES,
    bias_dtypes=ALL_TYPES,
    gqa=True,
    strided=FUSED_VIEWS,
    shared_rows=True,
    precision="partials",
)
def flash_on_cpu(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    return attend(SDPBackend.FLASH_ATTENTION, q, k, v, scale, causal, mask, bias)


flash = flash_on_gpu if ON_GPU else flash_on_cpu
