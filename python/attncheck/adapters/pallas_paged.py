"""jax.experimental.pallas.ops.gpu.paged_attention, a decode kernel that does not scale its scores."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import attncheck
from attncheck.adapters._libraries import imported

paged_attention = imported(
    "JAX 0.10 to 0.12.0",
    "jax.experimental.pallas.ops.gpu.paged_attention",
    "paged_attention",
    "k_scales_pages",
)


@functools.partial(jax.jit, static_argnames=("softcap", "splits", "pages_per_block"))
def attend(
    q: Array,
    cache: tuple[Array | None, ...],
    table: Array,
    lengths: Array,
    softcap: float | None,
    splits: int,
    pages_per_block: int,
) -> Array:
    k, v, k_scale, v_scale = (None if pool is None else pool.swapaxes(0, 1) for pool in cache)
    # Each split takes a whole number of blocks.
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % (splits * pages_per_block))), mode="edge")
    out: Array = paged_attention(
        *(q[:, :, 0], k, v, table, lengths, k_scale, v_scale),
        k_splits=splits,
        pages_per_compute_block=pages_per_block,
        attn_logits_soft_cap=softcap,
    )
    return out[:, :, None]


# It holds each split's sum of P V in the input type, and divides their total by the row sum in that type.
@attncheck.attention(
    framework="jax",
    device="cuda",
    dtypes=("bf16", "fp16", "fp32"),
    kv_dtypes=("same", "e4m3", "int8"),
    scales="token",
    head_dims=(16, 32, 64, 128, 256),
    q_lengths=[1],
    page_sizes=(8, 16, 32),
    gqa=True,
    where="scale=1",
    configs={"default": (16, 8), "one-split": (1, 4), "small-blocks": (4, 2)},
    precision=("tf32", "out-partials", "row-sum"),
)
def paged(
    q: Array,
    k: Array,
    v: Array,
    *,
    page_table: Array,
    kv_lens: Array,
    scale: float,
    softcap: float | None,
    k_scale: Array | None,
    v_scale: Array | None,
    config: tuple[int, int],
) -> Array:
    try:
        out: Array = attend(q, (k, v, k_scale, v_scale), page_table, kv_lens, softcap, *config)
    except Exception as error:
        if "Shared memory size limit exceeded" not in str(error):
            raise
        raise attncheck.Unsupported("its blocks do not fit in shared memory") from None
    return out
