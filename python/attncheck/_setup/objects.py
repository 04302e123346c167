"""What tells one Python object from another across processes, and what it leads to.

An object's *parts* are compared with it, and it is replaced whole. Its *slots* are assigned one by one.
"""

import contextvars
import copyreg
import enum
import functools
import hashlib
import importlib
import inspect
import sys
from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from attncheck._kernel import Declaration, Kernel

MISSING: Any = object()

_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "functorch", "triton", "jax", "jaxlib", "numpy", "ml_dtypes"),
    *("attncheck", "cloudpickle", "pytest", "_pytest"),
}
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range)
# Where wrappers keep their function: functools' and the compilers', Triton's, and a custom operator's.
_WRAPPED = ("__wrapped__", "__func__", "fget", "fn", "_init_fn", "fwd", "bwd")
_PLAIN_CLASSES = ("SimpleNamespace", "Namespace", "_local", "Config")


class Slot(NamedTuple):
    kind: str  # "attribute", "global", "cell", "context" or "import"
    name: str


def is_library(module: object) -> bool:
    """Of these, we look only for functions that have been replaced."""
    name = str(module)
    return name.partition(".")[0] in _LIBRARIES and not name.startswith("attncheck.adapters")


def is_from_library(value: object) -> bool:
    if isinstance(value, FunctionType):  # its __module__ may be that of a function which it wraps
        return is_library(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return is_library(value.__name__)
    return is_library((value if isinstance(value, type) else type(value)).__module__)


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS or isinstance(value, enum.Enum)


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def _array_digest(value: Any) -> str | None:
    if _is_a(value, "torch", "Tensor"):
        flat = value.detach().cpu().contiguous().reshape(-1)
        data = flat.view(sys.modules["torch"].uint8).numpy()
    elif _is_a(value, "numpy", "ndarray") or _is_a(value, "jax", "Array"):
        data = sys.modules["numpy"].asarray(value)
    else:
        return None
    contents = repr(data.tolist()).encode() if data.dtype.hasobject else data.tobytes()
    return f"{value.dtype} {tuple(value.shape)} {value.device} {hashlib.sha256(contents).hexdigest()}"


def _own_attributes(value: object) -> dict[str, Any]:
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for name in copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
        found[name] = getattr(value, name, MISSING)
    return found


def _text_of_library_object(value: Any) -> str:
    """Its value if it prints one, as a dtype or a path does. A lock or a logger has only its type."""
    if digest := _array_digest(value):
        return digest
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    if isinstance(value, Mapping) or has_state(value) or parts(value):
        return ""
    text = repr(value)
    is_a_value = (
        not text.startswith("<") or inspect.getattr_static(type(value), "__eq__") is not object.__eq__
    )
    return text if is_a_value and " at 0x" not in text else ""


def identity(value: Any) -> str:
    """Equal for what is taken to be the same object in another process, if their parts are too."""
    kind = type(value)
    if is_scalar(value):
        text = value.name if isinstance(value, enum.Enum) else repr(value)
    elif issubclass(kind, ModuleType):
        text = value.__name__
    elif issubclass(kind, type):
        text = value.__qualname__
    elif kind is FunctionType:
        text = value.__qualname__ if is_from_library(value) else value.__code__.co_name
    elif issubclass(kind, set | frozenset):
        text = repr(sorted(map(identity, value)))
    elif issubclass(kind, dict):
        text = repr([(identity(key), *map(identity, parts(key))) for key in value])
    elif issubclass(kind, list | tuple | deque):
        text = repr(list(map(identity, value))) if all(map(is_scalar, value)) else ""
    elif is_from_library(value) or _is_a(value, "torch", "Tensor"):
        try:
            text = _text_of_library_object(value)
        except Exception:  # as of a tensor without data
            text = ""
    else:
        text = ""
    return f"{kind.__qualname__} {text}"


def parts(value: Any) -> list[Any]:
    kind = type(value)
    if is_scalar(value) or issubclass(kind, ModuleType):
        return []
    if issubclass(kind, dict):
        return list(value.values())
    if issubclass(kind, list | tuple | deque):
        return [] if all(map(is_scalar, value)) else list(value)
    if issubclass(kind, type):
        return [base for base in value.__bases__ if not is_from_library(base)]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, functools.partial):
        return [value.func, value.args, value.keywords]
    if not is_from_library(value) or has_state(value):
        return [] if kind is FunctionType else [kind]
    own = {name: _own_attributes(value).get(name) for name in _WRAPPED} if callable(value) else {}
    own |= {name: getattr(value, name) for name in ("__func__", "fget") if name in vars(kind)}
    if _is_a(value, "triton.runtime", "KernelInterface"):
        own["fn"] = value.fn
    return [part for part in own.values() if part is not None]


def has_state(value: object) -> bool:
    """Whether it is an instance whose attributes say what it is."""
    if is_scalar(value) or isinstance(value, type | ModuleType | FunctionType):
        return False
    return (
        not is_from_library(value)
        or isinstance(value, Kernel | Declaration)
        or type(value).__name__ in _PLAIN_CLASSES
        or _is_a(value, "torch.nn", "Module")
    )


def attributes(value: Any) -> dict[str, Any]:
    """Those that may be assigned, without Python's and pytest's own."""
    if isinstance(value, type | ModuleType) or (type(value) is FunctionType and not is_from_library(value)):
        found = dict(vars(value))
    elif has_state(value):
        found = _own_attributes(value)
    elif _is_a(value, "triton.runtime", "Autotuner"):
        found = {"configs": value.configs}
    else:
        found = {}
    return {
        name: held
        for name, held in found.items()
        if held is not MISSING and (name == "__call__" or not str(name).startswith(("__", "@")))
    }


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def read(owner: Any, slot: Slot) -> Any:
    if slot.kind == "global":
        return owner.__globals__.get(slot.name, MISSING)
    if slot.kind == "context":
        try:
            return owner.get()
        except LookupError:
            return MISSING
    if slot.kind == "cell":
        try:
            return _cell(owner, slot.name).cell_contents
        except ValueError:
            return MISSING
    if slot.kind == "import":
        try:
            return importlib.import_module(slot.name)
        except ImportError:
            return None
    if isinstance(owner, ModuleType | FunctionType):
        return getattr(owner, slot.name, MISSING)
    return attributes(owner).get(slot.name, MISSING)


def write(owner: Any, slot: Slot, value: Any) -> None:
    """MISSING deletes an attribute or a global."""
    if slot.kind == "global" and value is MISSING:
        del owner.__globals__[slot.name]
    elif slot.kind == "global":
        owner.__globals__[slot.name] = value
    elif slot.kind == "context":
        assert isinstance(owner, contextvars.ContextVar)
        owner.set(value)
    elif slot.kind == "cell":
        _cell(owner, slot.name).cell_contents = value
    elif slot.kind == "import":
        sys.modules[slot.name] = value
    elif value is MISSING:
        delattr(owner, slot.name)
    elif isinstance(owner, type) or type(owner).__name__ == "_local":
        setattr(owner, slot.name, value)
    else:
        object.__setattr__(owner, slot.name, value)  # a dataclass may be frozen
