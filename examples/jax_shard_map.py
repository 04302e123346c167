"""Three versions of context parallelism on JAX's shard_map. attncheck sets up the 8 host devices.

attncheck gate examples/jax_shard_map.py:unpadded    raises when the length does not divide
attncheck gate examples/jax_shard_map.py:leaky       lets the padding into the softmax
attncheck gate examples/jax_shard_map.py:correct
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

import attncheck

TOKENS = PartitionSpec(None, None, "context", None)

declare = attncheck.attention(framework="jax", head_dims=range(8, 129, 8), meshes=range(1, 9))
compiled = functools.partial(jax.jit, static_argnames="mesh")


def sharded(q: Array, k: Array, v: Array, valid_keys: int, mesh: int) -> Array:
    def one_rank(q: Array, k: Array, v: Array) -> Array:
        k, v = (jax.lax.all_gather(x, "context", axis=2, tiled=True).astype(jnp.float32) for x in (k, v))
        scores = jnp.matmul(q.astype(jnp.float32), k.mT, precision="highest") * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[2]) < valid_keys, scores, -jnp.inf))
        return jnp.matmul(weights, v, precision="highest").astype(q.dtype)

    devices = Mesh(np.array(jax.devices()[:mesh]), ("context",))
    return jax.shard_map(one_rank, mesh=devices, in_specs=TOKENS, out_specs=TOKENS)(q, k, v)


def padded(x: Array, mesh: int) -> Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % mesh), (0, 0)))


@declare
@compiled
def unpadded(q: Array, k: Array, v: Array, *, mesh: int) -> Array:
    return sharded(q, k, v, k.shape[2], mesh)


@declare
@compiled
def leaky(q: Array, k: Array, v: Array, *, mesh: int) -> Array:
    length = q.shape[2]
    q, k, v = padded(q, mesh), padded(k, mesh), padded(v, mesh)
    return sharded(q, k, v, k.shape[2], mesh)[:, :, :length]


@declare
@compiled
def correct(q: Array, k: Array, v: Array, *, mesh: int) -> Array:
    length = q.shape[2]
    return sharded(padded(q, mesh), padded(k, mesh), padded(v, mesh), length, mesh)[:, :, :length]
