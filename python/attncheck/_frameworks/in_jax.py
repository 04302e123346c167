import contextlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from attncheck._buffer import Buffer
from attncheck._frameworks import DIRTY_COPIES, Framework, NoDevice, Pullback, Tensor
from attncheck._frameworks.cuda_driver import Stream, gpu_count
from attncheck._frameworks.expected_gpu import allow_cpu
from attncheck._frameworks.in_numpy import view_of
from attncheck._kernel import Declaration


class Jax(Framework):
    """Its arrays are always dense and its own, so they are copies, made through the host."""

    tensor_type = jax.Array
    is_immutable = True

    def __init__(self, device: Any, on_mesh: bool, declared_device: str | None) -> None:
        self.on_gpu = device.platform == "gpu"
        self.fell_back_to_cpu = declared_device is None and not self.on_gpu
        self.spans_gpus = self.on_gpu and jax.device_count() > 1
        self._platform = device.platform
        # An array that is committed to one device cannot enter a mesh.
        self._device = None if on_mesh and device == jax.devices()[0] else device
        self._stream: Stream | None = None

    def versions(self) -> dict[str, str]:
        return {"JAX": jax.__version__}

    def enter(self, stream: int) -> None:
        if self.on_gpu:
            self._stream = Stream(stream)
            self._stream.wait()

    def wrap(self, buffer: Buffer) -> Tensor:
        if self._stream is not None:
            memory = np.empty(buffer.span_bytes, np.uint8)
            self._stream.download(memory.ctypes.data, buffer.address, memory.nbytes)
            buffer = buffer._replace(address=memory.ctypes.data)
        return jax.device_put(view_of(buffer).copy(), self._device)

    def peak_bytes(self) -> float:
        return math.inf  # it copies every input

    def store(self, result: Tensor, buffer: Buffer) -> None:
        values = np.ascontiguousarray(result)
        if self._stream is None:
            np.copyto(view_of(buffer), values)
        else:
            self._stream.upload(buffer.address, values.ctypes.data, values.nbytes)

    def dirty_free_memory(self, byte_counts: Sequence[int]) -> None:
        blocks = [np.full(count, 0xFF, np.uint8) for count in byte_counts for _ in range(DIRTY_COPIES)]
        jax.block_until_ready(jax.device_put(blocks, self._device))

    def misplaced(self, result: Tensor) -> str | None:
        return next((str(device) for device in result.devices() if device.platform != self._platform), None)

    # Waiting keeps the work, and its errors, within the pass.
    def call(self, function: Callable[[], Any]) -> Any:
        return jax.block_until_ready(function())

    def differentiate(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], through_lse: bool
    ) -> tuple[Any, Pullback]:
        first, pullback, *rest = (
            jax.vjp(function, *inputs) if through_lse else jax.vjp(function, *inputs, has_aux=True)
        )

        def gradients(d_out: Tensor, d_lse: Tensor | None) -> Any:
            # A gradient must be sharded as its result is.
            incoming = (d_out, d_lse) if through_lse else d_out
            placed = jax.tree.map(
                lambda given, result: jax.device_put(given, result.sharding), incoming, first
            )
            return jax.block_until_ready(pullback(placed))

        return jax.block_until_ready(first if through_lse else (first, *rest)), gradients


def open_for(declaration: Declaration) -> Framework:
    ranks = max(declaration.meshes)
    wants_cpu = declaration.device == "cpu" or jax.config.values["jax_platforms"] == "cpu"
    on_host = declaration.device == "cpu" or (declaration.device is None and gpu_count() < ranks)
    # None of these can change once the kernel's module has used a device.
    with contextlib.suppress(RuntimeError):
        if on_host and ranks > int(os.environ.get("JAX_NUM_CPU_DEVICES", ranks)):
            jax.config.update("jax_num_cpu_devices", ranks)
    if on_host:
        jax.config.update("jax_platforms", "cpu")
    elif jax.config.values["jax_cuda_visible_devices"] == "all":  # JAX would open a context on each
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(min(ranks, gpu_count()) or 1))))

    devices = jax.devices("cpu" if on_host else None)
    if declaration.device == "cuda" and devices[0].platform != "gpu":
        raise NoDevice(f"no GPU: the kernel needs one, and JAX {jax.__version__} finds none")
    if devices[0].platform != "gpu" and not wants_cpu:
        allow_cpu(f"JAX {jax.__version__}", gpu_count() if on_host else 0)
    return Jax(devices[0], on_mesh=ranks > 1, declared_device=declaration.device)
