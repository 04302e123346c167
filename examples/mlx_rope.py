"""MLX's RoPE, which forms its own angles: attncheck gate examples/mlx_rope.py

On the CPU, mlx 0.29.4 forms them in the type of the input, and fails. 0.32.4 passes.
"""

from typing import Any

import mlx.core as mx
import numpy as np

import attncheck

Array = Any


# It takes one offset for each batch row, and counts up from there.
@attncheck.rope(
    "numpy", dtypes=["bf16", "fp16", "fp32"], where=["positions=counting,offset", "q_len<=max_position"]
)
def rope(q: Array, *, positions: Array, theta: float, rotary_dim: int, interleaved: bool) -> Array:
    # NumPy's bfloat16 is not MLX's, so the values travel as float32.
    x = mx.array(q.astype(np.float32)).astype(getattr(mx, q.dtype.name))
    offsets = mx.array(positions[:, 0].astype(np.int32))
    out = mx.fast.rope(x, rotary_dim, traditional=interleaved, base=theta, scale=1.0, offset=offsets)
    return np.array(out.astype(mx.float32)).astype(q.dtype)
