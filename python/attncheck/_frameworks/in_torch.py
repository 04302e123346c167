import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attncheck._buffer import Buffer, host_bytes
from attncheck._frameworks import DIRTY_COPIES, Framework, NoDevice, Pullback, Tensor, span
from attncheck._frameworks.expected_gpu import allow_cpu
from attncheck._kernel import Declaration

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
    "bool": torch.bool,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "int64": torch.int64,
}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# PyTorch's allocators start each storage at a multiple of this.
_STORAGE_ALIGNMENT = 256
# Workers share the GPU, so none keeps a large case's memory.
_MOST_CACHED_BYTES = 1 << 30
_RECOMPILE_LIMIT = 64


class _DeviceBytes:
    def __init__(self, address: int, count: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (count,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class _WithGradients(torch.autograd.Function):
    """A scalar that passes the given gradients on to the results. Handing them to autograd.grad itself
    would import SymPy, which takes each new worker seconds."""

    @staticmethod
    def forward(context: Any, gradients: Sequence[Tensor], *results: Tensor) -> Tensor:
        context.gradients = gradients
        return results[0].new_empty(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        return None, *context.gradients


def _always_compiled(function: Callable[[], Any]) -> Any:
    """Past its recompile limit, torch.compile silently runs other code, which must not pass."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return function()
    dynamo.config.suppress_errors = False
    dynamo.config.fail_on_recompile_limit_hit = True
    dynamo.config.recompile_limit = max(dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
    try:
        return function()
    except dynamo.exc.FailOnRecompileLimitHit:
        dynamo.reset()
    return function()


class Torch(Framework):
    tensor_type = torch.Tensor

    def __init__(self, device: torch.device, declared_device: str | None) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.fell_back_to_cpu = declared_device is None and not self.on_gpu
        self._stream = self._held_bytes = 0
        # What starts on first use must not count towards a kernel's time-out.
        weights = torch.ones(2, 2, device=device, requires_grad=True)
        torch.autograd.grad((weights * weights).sum(), weights)

    def versions(self) -> dict[str, str]:
        found = {"PyTorch": str(torch.__version__)}
        if self.on_gpu:
            found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        if "triton" in sys.modules:
            found["Triton"] = sys.modules["triton"].__version__
        return found

    def enter(self, stream: int) -> None:
        if self.on_gpu and stream != self._stream:
            torch.cuda.synchronize()
            torch.cuda.set_stream(
                torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
            )
            self._stream = stream

    def wrap(self, buffer: Buffer) -> Tensor:
        if buffer.span_bytes == 0:
            return torch.empty(buffer.shape, dtype=DTYPES[buffer.dtype], device=self.device)
        return self.wrap_views([buffer])[0]

    def wrap_views(self, buffers: Sequence[Buffer]) -> list[Tensor]:
        # Like a user's own views, they lie at offsets in one aligned storage.
        start = min(buffer.address for buffer in buffers) // _STORAGE_ALIGNMENT * _STORAGE_ALIGNMENT
        count = max(buffer.end for buffer in buffers) - start
        if self.on_gpu:
            memory = torch.as_tensor(_DeviceBytes(start, count), device=self.device)
        else:
            memory = torch.frombuffer(host_bytes(start, count), dtype=torch.uint8)
        return [
            torch.empty(0, dtype=DTYPES[view.dtype], device=self.device).set_(
                memory.untyped_storage(), (view.address - start) // view.item_bytes, view.shape, view.strides
            )
            for view in buffers
        ]

    def store(self, result: Tensor, buffer: Buffer) -> None:
        self.wrap(buffer).copy_(result.detach())

    def dirty_free_memory(self, byte_counts: Sequence[int]) -> None:
        if self.on_gpu and torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()
        counts = [count for count in byte_counts for _ in range(DIRTY_COPIES)]
        blocks = [torch.full((count,), 0xFF, dtype=torch.uint8, device=self.device) for count in counts]
        blocks.clear()

    def to_numpy(self, tensor: Tensor) -> Any:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
            import ml_dtypes  # it takes a second, and few workers and no rank need it

            return (
                dense.view(_INTEGERS[dense.element_size()])
                .numpy()
                .view(getattr(ml_dtypes, str(dense.dtype).removeprefix("torch.")))
            )
        return dense.numpy()

    def misplaced(self, result: Tensor) -> str | None:
        return None if result.device == self.device else str(result.device)

    def call(self, function: Callable[[], Any]) -> Any:
        with torch.no_grad():
            return _always_compiled(function)

    def differentiate(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], through_lse: bool
    ) -> tuple[Any, Pullback]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            result = _always_compiled(lambda: function(*leaves))

        def pullback(d_out: Tensor, d_lse: Tensor | None) -> Sequence[Tensor]:
            if not result[0].requires_grad:
                return [None] * len(leaves)
            # An LSE that is detached passes nothing on, and the gradients then show it.
            count = 2 if through_lse and result[1].requires_grad else 1
            with_gradients: Callable[..., Tensor] = _WithGradients.apply
            with torch.enable_grad():
                scalar = with_gradients([d_out, d_lse][:count], *result[:count])
            gradients: Sequence[Tensor] = torch.autograd.grad(scalar, leaves, materialize_grads=True)
            return gradients

        return result, pullback

    def capture(self, function: Callable[[], Any]) -> Callable[[], Any]:
        if not self.on_gpu:
            return function
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = function()

        def replay() -> Any:
            graph.replay()
            return results

        return replay

    def peak_bytes(self) -> float:
        if not self.on_gpu:
            return 0.0
        peak = torch.cuda.max_memory_allocated() - self._held_bytes
        torch.cuda.reset_peak_memory_stats()
        self._held_bytes = torch.cuda.memory_allocated()
        return float(peak)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def addresses(self, tensor: Tensor) -> range:
        size = tensor.element_size()
        return span(tensor.data_ptr(), tensor.shape, [size * stride for stride in tensor.stride()], size)

    def with_copy(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return tensor.detach(), tensor.detach().clone()

    def same_bits(self, a: Tensor, b: Tensor) -> bool:
        bits = _INTEGERS[a.element_size()]
        return torch.equal(a.detach().view(bits), b.detach().view(bits))


def open_for(declaration: Declaration) -> Framework:
    wants_gpu = declaration.device == "cuda" or (declaration.device is None and torch.cuda.is_available())
    if wants_gpu and not torch.cuda.is_available():
        raise NoDevice(f"no GPU: the kernel needs one, and PyTorch {torch.__version__} finds none")
    if declaration.device is None and not wants_gpu:
        allow_cpu(f"PyTorch {torch.__version__}")
    return Torch(torch.device("cuda", 0) if wants_gpu else torch.device("cpu"), declaration.device)
