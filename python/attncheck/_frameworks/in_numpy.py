from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from attncheck._buffer import Buffer, host_bytes
from attncheck._frameworks import DIRTY_COPIES, Framework, Tensor, span
from attncheck._kernel import Declaration

DTYPES: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
    "int32": np.int32,
    "bool": np.bool_,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "int8": np.int8,
    "int64": np.int64,
}


def view_of(buffer: Buffer) -> Tensor:
    strides = [stride * buffer.item_bytes for stride in buffer.strides]
    memory = host_bytes(buffer.address, buffer.span_bytes)
    return np.ndarray(buffer.shape, DTYPES[buffer.dtype], memory, strides=strides)


class NumPy(Framework):
    tensor_type = np.ndarray

    def versions(self) -> dict[str, str]:
        return {"NumPy": np.__version__}

    def wrap(self, buffer: Buffer) -> Tensor:
        return view_of(buffer)

    def store(self, result: Tensor, buffer: Buffer) -> None:
        np.copyto(view_of(buffer), result)

    def dirty_free_memory(self, byte_counts: Sequence[int]) -> None:
        blocks = [np.full(count, 0xFF, np.uint8) for count in byte_counts for _ in range(DIRTY_COPIES)]
        blocks.clear()

    def addresses(self, tensor: Tensor) -> range:
        return span(tensor.ctypes.data, tensor.shape, tensor.strides, tensor.itemsize)

    def with_copy(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return tensor, tensor.copy()

    def same_bits(self, a: Tensor, b: Tensor) -> bool:
        return np.array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


def open_for(_: Declaration) -> Framework:
    return NumPy()
