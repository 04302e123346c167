"""Gets from PyTorch's autograd the gradients that flow into one call, and those that come out of it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attncheck._host import Tensor
from attncheck._watch.reading import Reading

_INCOMING = {"out": "do", "lse": "dlse"}


def _is_learnt(value: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    return type(value) in (torch.Tensor, torch.nn.Parameter) and getattr(value, "requires_grad", False)


class Aliases:
    """A tensor's gradient is the sum over all its uses. That of an alias which only one call gets is that
    call's own."""

    def __init__(self, arguments: Sequence[Any], keywords: Mapping[str, Any], are_wanted: bool) -> None:
        self._are_wanted = are_wanted
        self._made: list[Tensor] = []
        self.arguments = [self._alias(value) for value in arguments]
        self.keywords = {name: self._alias(value) for name, value in keywords.items()}

    def _alias(self, value: Any) -> Any:
        if not self._are_wanted or not _is_learnt(value) or value.is_nested:
            return value
        self._made.append(sys.modules["torch"].ops.aten.alias(value))
        return self._made[-1]

    def among(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if any(tensor is own for own in self._made)}


def with_aliased_extras(returned: Any) -> Any:
    """The weights or the LSE that a function returns may also be steps on its way to O. An alias of one gets
    only the gradient that comes from outside."""
    if type(returned) is not tuple:
        return returned
    return (*returned[:1], *Aliases(returned[1:], {}, are_wanted=True).arguments)


def await_gradients(
    reading: Reading,
    returned: Any,
    leaves: Mapping[str, Tensor],
    judge: Callable[[Mapping[str, Tensor]], None],
) -> None:
    """The hooks live on the call's own nodes of the graph, and end with them."""
    import torch

    results = {name: tensor for name, tensor in reading.results(returned).items() if _is_learnt(tensor)}
    others = [
        tensor
        for tensor in (returned if isinstance(returned, tuple | list) else ())
        if _is_learnt(tensor) and not any(tensor is result for result in results.values())
    ]
    incoming, outgoing = [_INCOMING.get(name, f"d{name}") for name in results], list(leaves)
    arranged = dict.fromkeys(incoming, reading.arranged) | dict.fromkeys(outgoing, reading.arranged_leaf)

    def hook(gradients: Sequence[Tensor | None]) -> None:
        given = {
            name: gradient
            for name, gradient in zip([*incoming, *outgoing], gradients, strict=False)
            if gradient is not None
        }
        # Eager attention also returns its weights, and a loss on those is no part of attention's gradients.
        by_another_way = any(gradient is not None for gradient in gradients[len(incoming) + len(outgoing) :])
        if incoming[0] in given and given.keys() & outgoing and not by_another_way:
            judge({name: arranged[name](tensor) for name, tensor in given.items()})

    if results:
        torch.autograd.graph.register_multi_grad_hook([*results.values(), *leaves.values(), *others], hook)
