"""What differs between NumPy, PyTorch and JAX."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from attncheck._buffer import Buffer
from attncheck._kernel import Declaration

Tensor = Any
Pullback = Callable[[Tensor, Tensor | None], Sequence[Tensor]]  # from the gradients of out and of LSE

# How many blocks of each output's size are left dirty for the kernel to be given.
DIRTY_COPIES = 3


class NoDevice(Exception):
    """The kernel cannot run on this machine."""


class Framework(ABC):
    on_gpu = False
    fell_back_to_cpu = False  # the kernel names no device, and there is no GPU for it
    spans_gpus = False
    is_immutable = False
    tensor_type: type

    @abstractmethod
    def versions(self) -> dict[str, str]: ...

    def enter(self, stream: int) -> None:  # noqa: B027
        """Comes before each pass, with the stream on which its inputs arrive."""

    @abstractmethod
    def wrap(self, buffer: Buffer) -> Tensor: ...

    def wrap_views(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        """These lie in one pool."""
        return [self.wrap(buffer) for buffer in buffers]

    @abstractmethod
    def store(self, result: Tensor, buffer: Buffer) -> None: ...

    @abstractmethod
    def dirty_free_memory(self, byte_counts: Sequence[int]) -> None:
        """Fills with NaN what the next allocations of these sizes get, so that an unwritten element shows."""

    def to_numpy(self, tensor: Tensor) -> Any:
        """A dense copy."""
        import numpy as np

        return np.array(tensor, order="C")

    def misplaced(self, result: Tensor) -> str | None:
        """The result's device, if that is not the inputs'."""
        return None

    def call(self, function: Callable[[], Any]) -> Any:
        """Calls it with no gradients to follow."""
        return function()

    def differentiate(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], through_lse: bool
    ) -> tuple[Any, Pullback]:
        """The function returns (out, lse)."""
        raise NotImplementedError

    def capture(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Returns what replays it, and gives its results. The host has no graphs."""
        return function

    def peak_bytes(self) -> float:
        """The most that was allocated on a GPU since the last call of this."""
        return 0.0

    def wait(self) -> None:  # noqa: B027
        """For the work on every stream."""

    # A framework whose tensors are immutable needs none of these three.
    def addresses(self, tensor: Tensor) -> range:
        raise NotImplementedError

    def with_copy(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Itself, without what it was computed from, and a copy."""
        raise NotImplementedError

    def same_bits(self, a: Tensor, b: Tensor) -> bool:
        raise NotImplementedError


def span(address: int, shape: Sequence[int], byte_strides: Sequence[int], item_bytes: int) -> range:
    reaches = [(size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True)]
    first = address + sum(reach for reach in reaches if reach < 0)
    return range(first, first + sum(map(abs, reaches)) + item_bytes)


def open_framework(declaration: Declaration) -> Framework:
    module = importlib.import_module(f"{__name__}.in_{declaration.framework}")
    framework: Framework = module.open_for(declaration)
    return framework
