"""What is known of a call before it is made."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from attncheck._host import Tensor
from attncheck._judged import JudgedCall
from attncheck._saving import Savable


class CannotJudge(Exception):
    """The text says why."""


class Judgeable(Protocol):
    def with_tensors(self, tensors: Mapping[str, Tensor], copy: bool = False) -> "Judgeable": ...
    def allowing(self, precision: int) -> "Judgeable": ...
    def in_type_of_results(self) -> "Judgeable": ...
    def judge(self, sample: bool = False, explain: bool = True) -> JudgedCall: ...
    def to_save(self, result: JudgedCall) -> Savable | None: ...


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


@dataclass
class Reading:
    call: Judgeable  # with copies of the inputs, which the kernel or a cache may overwrite
    results: Callable[[Any], Mapping[str, Tensor]]  # among what the function returns
    leaves: Mapping[str, Tensor]  # the inputs whose gradients can be judged, by those gradients' names
    arranged: Callable[[Tensor], Tensor] = _as_it_is  # a result or its gradient, with the call's axes
    arranged_leaf: Callable[[Tensor], Tensor] = _as_it_is  # likewise, a leaf's gradient
    doubt: str = ""  # why a failure might be a misreading of the arguments
    remarks: list[str] = field(default_factory=list)  # for a failure


@dataclass(frozen=True)
class Source:
    """A function that is watched."""

    op: str
    label: str
    read: Callable[..., Reading]  # takes the function's arguments
    kernel: str = ""  # as `attncheck replay` names it, if it is a decorated one
    # The roundings that it is known to make on these arguments, as bits.
    roundings: Callable[..., int] = lambda *_, **__: 0
    is_the_models_own: bool = False  # RoPE that nobody has replaced
    overwrites: bool = False  # its inputs, so that aliases of them would change what autograd allows
