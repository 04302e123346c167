"""transformers' apply_rotary_pos_emb, as Llama and most other models have it."""

from typing import Any

from torch import Tensor

import attncheck
from attncheck.adapters._libraries import imported

apply_rotary_pos_emb = imported(
    "transformers", "transformers.models.llama.modeling_llama", "apply_rotary_pos_emb"
)


@attncheck.rope(
    dtypes=("bf16", "fp16", "fp32"), rounding="eager", strided=True, backward=True, deterministic=True
)
def apply(q: Tensor, k: Tensor, *, cos: Tensor, sin: Tensor) -> Any:
    # Its tables hold each angle twice.
    return apply_rotary_pos_emb(q, k, cos.tile(2), sin.tile(2))
