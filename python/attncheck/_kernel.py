"""What the decorators make of a function."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

Function = Callable[..., Any]


class Unsupported(Exception):
    """Raise it in a kernel to skip the case. Skipped cases do not count as judged."""


class Case(SimpleNamespace):
    """A case as `supports` sees it: each field of a case file, as `case.head_dim` or `case["head_dim"]`."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class Form:
    """Of a function that takes these operands by position, and returns those."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]
    is_packed: bool = False  # no tensor has a batch axis
    overwrites: bool = False  # it may write to its inputs, and to the results' gradients
    results_are_inputs: bool = False  # it must leave its results in them

    @property
    def incoming(self) -> tuple[str, ...]:
        return tuple(f"d{name}" for name in self.results)

    @property
    def gradients(self) -> tuple[str, ...]:
        return tuple(f"d{name}" for name in self.inputs)


@dataclass(frozen=True)
class Declaration:
    op: str
    framework: str
    device: str | None
    parameters: tuple[str, ...]  # the features that the function names
    generated: Mapping[str, Any]  # what the generators need, in the terms of the plug-in header
    supports: Callable[[Case], object] | None = None
    configs: tuple[Any, ...] = ()
    layout: str = "bhsd"
    backward: bool | Function = False
    backward_parameters: tuple[str, ...] = ()
    meshes: tuple[int, ...] = (1,)
    sharding: str | None = None
    differentiated: tuple[str, ...] = ()  # the parameters beside q, k and v that backward gives gradients of
    out_dtype: str = "bf16"  # when Q is quantised
    form: Form | None = None  # of RoPE on Q and K, and of a merge


class Kernel:
    """A function with its declaration. Calling it calls the function."""

    def __init__(self, function: Function, declaration: Declaration) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.declaration = declaration
        self.name: str = getattr(function, "__name__", "kernel")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __repr__(self) -> str:
        return f"<attncheck {self.declaration.op} kernel {self.name}>"
