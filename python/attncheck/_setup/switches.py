"""The frameworks' own settings that change what a kernel computes, such as `sdpa_kernel` and TF32."""

import enum
import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple


class Switch(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object] | None  # None if it cannot be carried


# Of torch.backends. The older names for TF32 come first, since PyTorch rejects a mix of old and new.
_BACKEND_ATTRIBUTES = (
    *("cuda.matmul.allow_tf32", "cudnn.allow_tf32", "fp32_precision", "cudnn.fp32_precision"),
    *("cuda.matmul.fp32_precision", "mkldnn.matmul.fp32_precision", "cuda.matmul.allow_fp16_accumulation"),
    *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled", "mkldnn.deterministic"),
)
# A worker chooses its own devices and threads.
_OF_THE_WORKER = ("platform", "visible_devices", "num_cpu_devices", "default_device", "compile_threads")


def _compiler_settings(module: str) -> dict[str, Any]:
    changed = pickle.loads(sys.modules[module].save_config()) if module in sys.modules else {}
    return {name: value for name, value in changed.items() if name not in _OF_THE_WORKER}


def _set_compiler(module: str, settings: dict[str, Any]) -> None:
    importlib.import_module(module).load_config(settings)


def _of_torch(torch: Any) -> Iterator[Switch]:
    cuda, attention = torch.backends.cuda, importlib.import_module("torch.nn.attention")
    for backend in ("flash", "mem_efficient", "math", "cudnn"):
        getter, setter = f"{backend}_sdp_enabled", f"enable_{backend}_sdp"
        yield Switch(f"torch.backends.cuda.{getter}", getattr(cuda, getter), getattr(cuda, setter))
    yield Switch(
        "the priorities of sdpa_kernel", torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order
    )
    yield Switch(
        "allow_fp16_bf16_reduction_math_sdp",
        cuda.fp16_bf16_reduction_math_sdp_allowed,
        cuda.allow_fp16_bf16_reduction_math_sdp,
    )
    yield Switch(
        "activate_flash_attention_impl",
        lambda: attention.current_flash_attention_impl(),
        lambda name: attention.activate_flash_attention_impl(name),
    )
    yield Switch(
        "float32_matmul_precision", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    )
    for path in _BACKEND_ATTRIBUTES:
        *owners, name = path.split(".")
        owner = torch.backends
        for step in owners:
            owner = getattr(owner, step)
        yield Switch(f"torch.backends.{path}", partial(getattr, owner, name), partial(setattr, owner, name))
    yield Switch(
        "use_deterministic_algorithms", torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    )
    yield Switch("torch's default dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield Switch("torch's default device", torch.get_default_device, torch.set_default_device)
    yield Switch("set_flush_denormal", lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)
    for device in ("cpu", "cuda"):
        for what in ("enabled", "dtype"):
            getter = getattr(torch, "is_autocast_enabled" if what == "enabled" else "get_autocast_dtype")
            setter = getattr(torch, f"set_autocast_{what}")
            yield Switch(f"autocast on {device} ({what})", partial(getter, device), partial(setter, device))
    for module in ("torch._dynamo.config", "torch._inductor.config"):
        yield Switch(module, partial(_compiler_settings, module), partial(_set_compiler, module))

    def modes() -> list[str]:
        stack = torch.overrides._get_current_function_mode_stack()
        stack += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        return [name for mode in stack if (name := type(mode).__name__) != "DeviceContext"]

    yield Switch("the stack of PyTorch's function and dispatch modes", modes, None)


def _of_jax(jax: Any) -> Iterator[Switch]:
    for name, value in jax.config.values.items():
        is_plain = isinstance(value, bool | int | float | str | enum.Enum | None)
        if is_plain and not any(word in name for word in _OF_THE_WORKER):
            yield Switch(name, partial(lambda held: held, value), partial(jax.config.update, name))


def _of_numpy(numpy: Any) -> Iterator[Switch]:
    yield Switch("numpy.seterr", numpy.geterr, lambda settings: numpy.seterr(**settings))


_SWITCHES = {"torch": _of_torch, "jax": _of_jax, "numpy": _of_numpy}


def of(framework: str) -> Iterator[tuple[Switch, Any]]:
    """Each with its value, which is read only once those before it may have been set."""
    for switch in _SWITCHES[framework](importlib.import_module(framework)):
        try:
            value = switch.get()
        except (AttributeError, RuntimeError):  # another version, or an old name for what a new one has set
            continue
        yield switch, value


def current() -> dict[str, bytes]:
    """Pickled for each framework, so that a worker imports only those that it reads."""
    loaded = [framework for framework in _SWITCHES if sys.modules.get(framework)]
    return {name: pickle.dumps({switch.name: value for switch, value in of(name)}) for name in loaded}
