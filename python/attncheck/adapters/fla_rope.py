"""flash-linear-attention's Triton rotary_embedding, on dense rows and on packed sequences."""

from typing import Any

import torch
from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported, triton_device

LIBRARY, MODULE = "fla-core 0.6.2 or later", "fla.modules.rotary.ops"
rotary_embedding = imported(LIBRARY, MODULE, "rotary_embedding", "cu_seqlens")
# Each would compile 15 launches for every new shape, and keep the fastest. A case names one instead.
TUNERS = [imported(LIBRARY, MODULE, f"rotary_embedding{kind}_kernel") for kind in ("", "_inplace")]
# The kernel has no loop, so its number of stages changes nothing.
LAUNCHES = {launch.num_warps: launch for launch in TUNERS[0].configs}


@attncheck.rope(
    device=triton_device(),
    dtypes=("bf16", "fp16", "fp32"),
    head_dims=range(2, 257),
    layout="bshd",
    rounding="single",
    strided=True,
    in_place="maybe",
    backward=True,
    deterministic=True,
    configs=[{"num_warps": warps, "inplace": inplace} for warps in LAUNCHES for inplace in (False, True)],
    # Its block of tokens also follows q_len, but takes only a few sizes.
    compiles_on=("dtype", "batch", "heads", "head_dim", "rotary_dim", "max_position", "pairing", "config"),
)
def apply(
    q: Tensor,
    *,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int,  # the tables' width tells it
    interleaved: bool,
    config: dict[str, Any],
) -> Any:
    for tuner in TUNERS:
        tuner.configs = [LAUNCHES[config["num_warps"]]]
    inplace = config["inplace"] and q.is_contiguous()
    if (positions.diff() == 1).all():
        offsets = int(positions[0, 0]) if len(positions) == 1 else positions[:, 0]
        return rotary_embedding(q, cos, sin, interleaved, inplace, offsets)
    # Each run of consecutive positions is a sequence of one packed row.
    tokens, flat = q.flatten(0, 1)[None], positions.flatten()
    bounds = torch.nonzero(flat.diff(prepend=flat[:1], append=flat[-1:]) != 1).flatten()
    return rotary_embedding(tokens, cos, sin, interleaved, inplace, flat[bounds[:-1]], bounds).view_as(q)
