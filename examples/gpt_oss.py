"""Attention with sinks, as GPT-OSS runs it: eagerly, and in FlexAttention with the sinks applied last.

attncheck gate examples/gpt_oss.py:eager      # needs transformers
attncheck gate examples/gpt_oss.py:flex       # needs a GPU
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import attncheck

compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


@attncheck.attention(
    dtypes=["bf16", "fp32"],
    gqa=True,
    cross=True,
    backward=True,
    gradients={"sinks", "bias"},
    precision={"scores", "dp", "max"},
    empty_rows="never",  # without a sink, such a row is NaN
)
def eager(q: Tensor, k: Tensor, v: Tensor, *, scale: float, bias: Tensor | None, sinks: Tensor | None) -> Any:
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    logits = torch.full((q.shape[1],), -torch.inf, device=q.device) if sinks is None else sinks
    layer = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], sinks=logits, training=False)
    return eager_attention_forward(layer, q, k, v, bias, scale)[0].transpose(1, 2)


@attncheck.attention(
    device="cuda",
    head_dims=[64, 128],
    gqa=True,
    backward=True,
    precision="do-scaled",
    compiles_on=["shape", "causal", "sinks", "dsinks"],
)
def flex(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, sinks: Tensor | None) -> Any:
    length = q.shape[2]
    blocks = (
        create_block_mask(lambda _b, _h, i, j: j <= i, None, None, length, length, q.device)
        if causal
        else None
    )
    result: Any = compiled(q, k, v, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
    out, aux = result
    return out if sinks is None else (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
