"""jax.experimental.pallas.ops.gpu.attention.mha, with its default blocks."""

from typing import Any

import attncheck
from attncheck.adapters._libraries import imported, needing

RELEASES = "JAX 0.8.2 to 0.12.0"

with needing(RELEASES):
    from jax import Array

mha = imported(RELEASES, "jax.experimental.pallas.ops.gpu.attention", "mha", "return_residuals")

# A length must be a whole number of blocks, and Triton's blocks are powers of two from 16.
LENGTHS = (16, 32, 64, range(128, 2**31, 128))


def is_documented(case: attncheck.Case) -> bool:
    """Its backward pass takes no LSE and needs equal lengths. The ids are those of the keys."""
    return not case.backward or (case.q_len == case.kv_len and not case.return_lse)


@attncheck.attention(
    framework="jax",
    device="cuda",
    layout="bshd",
    dtypes=("bf16", "fp16", "fp32"),
    head_dims=range(9, 257),
    q_lengths=LENGTHS,
    kv_lengths=LENGTHS,
    cross=True,
    backward=True,
    lse_base=2,
    precision=("tf32", "delta"),
    supports=is_documented,
)
def pallas(
    q: Array, k: Array, v: Array, *, scale: float, causal: bool, segments: Array | None, return_lse: bool
) -> Any:
    try:
        return mha(q, k, v, segments, sm_scale=scale, causal=causal, return_residuals=return_lse)
    except Exception as error:
        if "Shared memory size limit exceeded" not in str(error):
            raise
        raise attncheck.Unsupported("its default blocks do not fit in shared memory") from None
