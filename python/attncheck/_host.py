"""Tensors of any framework as NumPy arrays of their own type."""

from typing import Any, NamedTuple

from attncheck._spelling import dtype_name

Tensor = Any


def format_of(tensor: Tensor) -> str:
    return dtype_name(tensor.dtype)


def strides_of(tensor: Tensor) -> tuple[int, ...] | None:
    """In elements. JAX's arrays have none."""
    if hasattr(tensor, "detach"):
        return tuple(tensor.stride())
    return (
        tuple(stride // tensor.itemsize for stride in tensor.strides) if hasattr(tensor, "strides") else None
    )


class HostTensor(NamedTuple):
    values: Any
    strides: tuple[int, ...] | None = None  # in elements, as the kernel had them

    @property
    def format(self) -> str:
        return format_of(self.values)

    def as_type(self, dtype: Any) -> "HostTensor":
        return self._replace(values=self.values.astype(dtype, copy=False))

    def for_core(self) -> tuple[Any, str]:
        """Python's buffers know no BF16, so the core gets the bits."""
        return self.values.view(f"u{self.values.itemsize}"), self.format


def _once(strides: tuple[int, ...]) -> tuple[slice, ...]:
    """Leaves one entry of each broadcast axis."""
    return tuple(slice(1 if stride == 0 else None) for stride in strides)


def _from_torch(tensor: Tensor, copy: bool) -> Any:
    import ml_dtypes
    import torch

    held = tensor.detach()[_once(tensor.stride())].to("cpu", copy=copy)
    narrow = getattr(ml_dtypes, str(held.dtype).removeprefix("torch."), None)
    if narrow is None:
        return held.numpy()
    return held.view(torch.int16 if held.element_size() == 2 else torch.int8).numpy().view(narrow)


def host_tensor(tensor: Tensor, copy: bool = False) -> HostTensor:
    """Without `copy`, a tensor on the host is not copied."""
    import numpy as np

    if hasattr(tensor, "detach"):
        return HostTensor(np.broadcast_to(_from_torch(tensor, copy), tensor.shape), strides_of(tensor))
    values = np.asarray(tensor)
    if not isinstance(tensor, np.ndarray) or values.ndim == 0:
        return HostTensor(values)
    if copy or not values.flags.aligned:
        values = np.broadcast_to(values[_once(values.strides)].copy(), values.shape)
    return HostTensor(values, strides_of(tensor))


def picked_from(tensor: Tensor, index: tuple[Any, ...]) -> Any:
    """A copy of `tensor[index]`, where the index holds NumPy's arrays."""
    return host_tensor((tensor.detach() if hasattr(tensor, "detach") else tensor)[index]).values
