"""attncheck gate examples/jax_attention.py:attention"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

import attncheck


@attncheck.attention(framework="jax", dtypes=["bf16", "fp32"], layout="bshd", cross=True, backward=True)
@functools.partial(jax.jit, static_argnames="causal")
def attention(q: Array, k: Array, v: Array, *, scale: float, causal: bool) -> Array:
    product = functools.partial(jnp.einsum, precision="highest")  # a GPU would otherwise use TF32
    scores = scale * product("bqhd,bkhd->bhqk", q.astype(jnp.float32), k.astype(jnp.float32))
    if causal:
        scores = jnp.where(jnp.tri(q.shape[1], k.shape[1], dtype=bool), scores, -jnp.inf)
    out: Array = product("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v.astype(jnp.float32))
    return out.astype(q.dtype)
