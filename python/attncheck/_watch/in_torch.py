"""Watches scaled_dot_product_attention in PyTorch's dispatcher, which sees it under any name and in any
thread, after autocast."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attncheck import _arguments as read
from attncheck._calls import attention_call
from attncheck._watch import observing
from attncheck._watch.hooks import Patcher
from attncheck._watch.reading import CannotJudge, Reading, Source

_OPERATOR = "aten::scaled_dot_product_attention"
# Inference mode passes over the first two.
_DISPATCH_KEYS = ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA")


def roundings(*names: str) -> int:
    return read.bit_set("precision", names, read.PRECISIONS)


def of_matmul(q: Tensor) -> int:
    return roundings("tf32") if q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else 0


def _known_roundings(q: Tensor, *_: Any, **__: Any) -> int:
    """The CPU's kernel adds up dK and dV in the input type."""
    return of_matmul(q) | (roundings("partials") if q.is_cpu else 0)


def _with_four_axes(tensor: Tensor, leading: torch.Size) -> Tensor:
    """`leading` is the shape before the heads, which may have any number of axes."""
    tensor = tensor.detach()[(None,) * max(0, 3 - tensor.ndim)]
    if tensor.shape[:-3].numel() == 1 and leading.numel() == 1:
        return tensor.reshape(1, *tensor.shape[-3:])
    return tensor.expand(*leading, *tensor.shape[-3:]).flatten(0, -4)


def _read(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Reading:
    if dropout_p > 0:
        raise CannotJudge("it has dropout, so its results are random")
    side = "mask" if attn_mask is None or attn_mask.dtype == torch.bool else "bias"
    given = {"q": q, "k": k, "v": v} | ({} if attn_mask is None else {side: attn_mask})
    leaves = {
        f"d{name}": tensor
        for name, tensor in given.items()
        if name != "bias" or tensor.shape[-2:] == (q.shape[-2], k.shape[-2])
    }
    arranged: Callable[[Tensor], Tensor] = Tensor.detach
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]):
        leading = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in (q, k, v)))
        arranged = functools.partial(_with_four_axes, leading=leading)
        # The gradient of a tensor that is broadcast is a sum.
        leaves = {name: tensor for name, tensor in leaves.items() if tensor.shape[:-3] == leading}
        given = {name: arranged(tensor) for name, tensor in given.items()}
    call = attention_call({**given, "causal": is_causal, "scale": scale}, copy=True)
    return Reading(call, lambda out: {"out": out}, leaves, arranged, arranged)


_SOURCE = Source("attention", "scaled_dot_product_attention", _read, roundings=_known_roundings)


def _watcher(own: Any) -> Callable[..., Any]:
    def watched(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        function = functools.partial(own.call_boxed, keys)
        if torch.compiler.is_compiling():
            return function(*arguments, **keywords)
        return observing.observe(_SOURCE, function, arguments, keywords)

    # Between two graphs of a compiled model, it would be compiled itself.
    return torch.compiler.disable(watched) if "torch._dynamo" in sys.modules else watched


def install(patcher: Patcher) -> None:
    own = {key: torch.library.get_kernel(_OPERATOR, key) for key in _DISPATCH_KEYS}
    library = torch.library.Library("aten", "IMPL")
    patcher.on_exit(library._destroy)
    for key, kernel in own.items():
        library.impl(_OPERATOR, _watcher(kernel), key, with_keyset=True)
