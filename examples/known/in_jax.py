"""JAX's bugs, without attncheck: python in_jax.py NAME."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import dot_product_attention


def normal(length: int, heads: int = 2, width: int = 64, dtype: Any = jnp.bfloat16) -> list[Array]:
    return list(jax.random.normal(jax.random.key(length), (3, 1, length, heads, width), dtype))


def difference(a: Array, b: Array) -> None:
    print(jnp.abs(a.astype(jnp.float32) - b.astype(jnp.float32)).max())


def cudnn_against_xla(*inputs: Array, **options: Any) -> None:
    xla = dot_product_attention(*inputs, **options, implementation="xla")
    difference(xla, dot_product_attention(*inputs, **options, implementation="cudnn"))


def cudnn_finite_mask() -> None:
    q, k, v = normal(8, dtype=jnp.float16)
    cudnn_against_xla(abs(q), k.at[:, 7].set(6e4), v, mask=jnp.ones((1, 1, 8, 8), bool).at[..., 7].set(False))


def cudnn_low_scores() -> None:
    q, k, v = normal(64)
    q, k = q.at[..., 0].set(32), k.at[..., 0].set(-32)

    def dq(implementation: Any) -> Any:
        return jax.grad(lambda x: dot_product_attention(x, k, v, implementation=implementation).sum())(q)

    difference(dq("xla"), dq("cudnn"))


def xla_finite_mask() -> None:
    """Query 0 may see only key 0, whose bias is -inf. It gets the value of key 1, which is in its future."""
    q, k, v = normal(2)
    bias = jnp.zeros((1, 1, 2, 2)).at[..., 0].set(-jnp.inf)
    print((dot_product_attention(q, k, v, bias, is_causal=True)[0, 0] == v[0, 1]).all())


def xla_fp16_vector(queries: int, keys: int, width: int) -> None:
    q, (_, k, v) = normal(queries, 2, width, jnp.float16)[0], normal(keys, 2, width, jnp.float16)
    print(jax.jit(jax.grad(lambda x: dot_product_attention(x, k, v).sum()))(q).sum())


def pallas_causal_past_the_keys() -> None:
    from jax.experimental.pallas.ops.gpu.attention import mha

    q, (_, k, v) = normal(384)[0], normal(64)
    difference(
        mha(q, k, v, None, sm_scale=0.125, causal=True), dot_product_attention(q, k, v, is_causal=True)
    )


def pallas_fp16_partials() -> None:
    """Each split's sum of P V is stored in FP16 before it is divided by the row sum."""
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    q, v = jnp.zeros((1, 1, 64), jnp.float16), jnp.full((1, 8, 16, 64), 1000, jnp.float16)
    out = paged_attention(q, v, v, jnp.arange(8)[None], jnp.array([128]), k_splits=1)
    print(out[0, 0, 0], "should be 1000")


BUGS = {
    "cudnn/window-without-causal": lambda: cudnn_against_xla(*normal(64), local_window_size=(8, 0)),
    "cudnn/scale-not-positive": lambda: cudnn_against_xla(*normal(8), scale=-0.125),
    "cudnn/finite-mask": cudnn_finite_mask,
    "cudnn/low-scores": cudnn_low_scores,
    "cudnn/grid-limit": lambda: cudnn_against_xla(*normal(1, heads=65536, width=8)),
    "xla/finite-mask": xla_finite_mask,
    "xla/fp16-vector": lambda: xla_fp16_vector(1, 64, 64),
    "xla/fp16-vector-of-keys": lambda: xla_fp16_vector(64, 1, 64),
    "xla/fp16-vector-of-channels": lambda: xla_fp16_vector(64, 64, 1),
    "xla/one-channel": lambda: print(jax.jit(dot_product_attention)(*normal(64, width=1)).sum()),
    "xla/one-score": lambda: print(jax.jit(dot_product_attention)(*normal(1, heads=1)).sum()),
    "pallas/causal-past-the-keys": pallas_causal_past_the_keys,
    "pallas/fp16-partials": pallas_fp16_partials,
}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in BUGS:
        sys.exit("\n".join(["Name one of:", *BUGS]))
    BUGS[sys.argv[1]]()
