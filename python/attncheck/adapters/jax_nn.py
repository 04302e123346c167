"""The two implementations of jax.nn.dot_product_attention.

Its LSE has the type of the inputs, which is too coarse to judge, so it is not asked for.
"""

import functools

import attncheck
from attncheck._frameworks.cuda_driver import gpu_count
from attncheck.adapters._libraries import needing

with needing("JAX 0.8.2 or later"):
    import jax
    from jax import Array

    if jax.__version_info__ < (0, 8, 2):
        raise ImportError(f"{jax.__version__} ignores a window that comes without another mask")

Window = tuple[int | None, int | None] | None

attention = jax.jit(
    jax.nn.dot_product_attention,
    static_argnames=("scale", "is_causal", "local_window_size", "implementation"),
)


def attend(
    implementation: str,
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    causal: bool,
    window: Window,
    q_lens: Array | None,
    kv_lens: Array | None,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    # It has no open side, but a side as long as the sequence is one.
    longest = max(q.shape[1], k.shape[1])
    sides = window and tuple(longest if side is None else min(side, longest) for side in window)
    try:
        result: Array = attention(
            *(q, k, v, bias, mask),
            scale=scale,
            is_causal=causal,
            query_seq_lengths=q_lens,
            key_value_seq_lengths=kv_lens,
            local_window_size=sides,
            implementation=implementation,
        )
    except (NotImplementedError, ValueError, jax.errors.JaxRuntimeError) as error:
        # XLA has no limits of its own, so what it does not support is a bug.
        if not isinstance(error, NotImplementedError) and (
            implementation == "xla" or "support" not in str(error)
        ):
            raise
        raise attncheck.Unsupported(f"JAX refuses it: {str(error).splitlines()[0]}") from None
    return result


declare = functools.partial(
    attncheck.attention,
    framework="jax",
    layout="bshd",
    bias_dtypes=("bf16", "fp16", "fp32"),
    gqa=True,
    cross=True,
    backward=True,
    shared_rows=True,
)


on_gpu = gpu_count() > 0


# Autodiff holds dP in the input type. On a GPU, XLA multiplies float32 in TF32, and a vector or a tiny matrix
# in the input type, in q.k and in P V. On a CPU it has no FP16 product.
@declare(
    dtypes=("bf16", "fp32", *["fp16"] * on_gpu),
    empty_rows="mean",
    precision=("dp", *["tf32", "products", "out-partials"] * on_gpu),
)
def xla(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float,
    causal: bool,
    window: Window,
    q_lens: Array | None,
    kv_lens: Array | None,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    return attend("xla", q, k, v, scale, causal, window, q_lens, kv_lens, mask, bias)


def cudnn_takes(case: attncheck.Case) -> bool:
    """The limits that JAX checks: a window's right side, and odd lengths in a backward pass with a bias."""
    has_window = (case.window_left, case.window_right) != (None, None)
    if has_window and case.window_right != 0 and not (case.causal and case.q_lens == case.kv_lens == "none"):
        return False
    has_bias = (case.mask, case.bias) != ("none", "none")
    return not (case.backward and has_bias and (case.q_len % 2 or case.kv_len % 2))


# JAX does not say what a query that sees no key gets here.
@declare(
    device="cuda",
    dtypes=("bf16", "fp16"),
    head_dims=range(8, 257, 8),
    empty_rows="never",
    supports=cudnn_takes,
)
def cudnn(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float,
    causal: bool,
    window: Window,
    q_lens: Array | None,
    kv_lens: Array | None,
    mask: Array | None,
    bias: Array | None,
) -> Array:
    return attend("cudnn", q, k, v, scale, causal, window, q_lens, kv_lens, mask, bias)
