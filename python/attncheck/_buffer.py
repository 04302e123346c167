"""Memory that the harness has laid out among its guard bands."""

import ctypes
import math
from typing import NamedTuple

from attncheck import _core

# ctypes makes a type for each size, so there is one size.
_ADDRESS_SPACE = ctypes.c_char * (1 << 46)


class Buffer(NamedTuple):
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    @property
    def item_bytes(self) -> int:
        return _core.item_bytes[self.dtype]

    @property
    def dense_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def span_bytes(self) -> int:
        """From the first element to the end of the last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.item_bytes if all(self.shape) else 0

    @property
    def end(self) -> int:
        return self.address + self.span_bytes

    def with_axes(self, *order: int) -> "Buffer":
        """An axis that is left out must have size 1."""
        return self._replace(
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )

    def tokens_first(self) -> "Buffer":
        """[B, H, S, D] as [B, S, H, D]."""
        return self.with_axes(0, 2, 1, 3)

    def with_heads_merged(self) -> "Buffer | None":
        """[B, H, T, D] as [B, T, H * D], if its strides allow that."""
        (batch, heads, tokens, channels), strides = self.shape, self.strides
        if heads > 1 and strides[1] != channels * strides[3]:
            return None
        return self._replace(shape=(batch, tokens, heads * channels), strides=(strides[0], *strides[2:]))


def host_bytes(address: int, count: int) -> memoryview:
    return memoryview(_ADDRESS_SPACE.from_address(address))[:count]
