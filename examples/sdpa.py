"""attncheck gate examples/sdpa.py:mine

It passes on a CPU. On a GPU it meets the bugs in docs/bugs-found.md, of the backend that PyTorch chooses.
"""

import torch.nn.functional as F
from torch import Tensor

import attncheck


# PyTorch's CPU kernel adds up dK and dV in the input type, which is what "partials" allows.
@attncheck.attention(
    dtypes=["bf16", "fp16"], head_dims=range(8, 257, 8), backward=True, precision={"partials"}
)
def mine(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)
