"""Watches the kernels that have attncheck's decorators."""

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

from attncheck import _arguments as read
from attncheck import _core
from attncheck._calls import attention_call
from attncheck._host import Tensor
from attncheck._kernel import Declaration, Kernel
from attncheck._parameters import _parameters_of
from attncheck._watch import observing
from attncheck._watch.hooks import Patcher
from attncheck._watch.reading import CannotJudge, Reading, Source


def _address(kernel: Kernel) -> str:
    """Only a kernel at the top level of a file can be named to the command."""
    function = inspect.unwrap(kernel.function)
    names = getattr(function, "__globals__", {})
    name = next((name for name, value in names.items() if value is kernel), None)
    return f"{os.path.relpath(names['__file__'])}:{name}" if name and "__file__" in names else "KERNEL"


def _bound(
    kernel: Kernel, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, Any]]:
    """The leading tensors, and the parameters that declare features."""
    bound = inspect.Signature(_parameters_of(kernel.function)).bind(*arguments, **keywords)
    bound.apply_defaults()
    return list(bound.args), {name: bound.arguments[name] for name in kernel.declaration.parameters}


def _conventions(declared: Declaration) -> dict[str, Any]:
    generated = declared.generated
    return {
        "layout": declared.layout,
        "causal_align": read.ALIGNMENTS[generated["causal_aligns"].bit_length() - 1],
        "empty_rows": ("zero", "mean", "never")[generated["empty_rows"]],
        "lse_base": 2 if generated["lse_base"] else "e",
        "sink_in_lse": not generated["features"] & _core.feature_bits["sink_outside_lse"],
    }


def _undeclared_views(declared: Declaration, tensors: Mapping[str, Tensor]) -> list[str]:
    names = [
        name
        for name, tensor in tensors.items()
        if not declared.generated["strided"].get(name)
        and not getattr(tensor, "is_contiguous", lambda: True)()
    ]
    if not names:
        return []
    return [
        f"Its {', '.join(names)} came as views, and the kernel does not declare `strided`. "
        "If it passes on replay, which gives it dense copies, those views are the cause."
    ]


def _read_attention(kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Reading:
    declared = kernel.declaration
    if declared.sharding is not None:
        raise CannotJudge("it gets only one rank's shard of the tensors")
    leading, features = _bound(kernel, arguments, keywords)
    inputs = dict(zip("qkv", leading, strict=False))
    written = features.pop("out", None)

    def results(returned: Any) -> dict[str, Tensor]:
        out, lse = returned if features.get("return_lse") else (returned, None)
        return {"out": written if out is None else out, **({} if lse is None else {"lse": lse})}

    leaves = {f"d{name}": tensor for name, tensor in inputs.items()}
    leaves |= {f"d{name}": features[name] for name in declared.differentiated}
    call = attention_call({**inputs, **features, **_conventions(declared)}, copy=True)
    call = call.allowing(declared.generated["precision"])
    return Reading(call, results, leaves, remarks=_undeclared_views(declared, inputs))


def _source(kernel: Kernel) -> Source:
    declared = kernel.declaration
    precision: int = declared.generated.get("precision", 0)
    reader = {"attention": _read_attention}.get(declared.op, _read_other)
    return Source(
        declared.op,
        kernel.name,
        functools.partial(reader, kernel),
        _address(kernel),
        lambda *_, **__: precision,
    )


def _read_other(kernel: Kernel, /, *_: Any, **__: Any) -> Reading:
    raise CannotJudge(f"calls of {kernel.declaration.op} are not judged in a model")


def install(patcher: Patcher) -> None:
    plain, is_compiling, source_of = Kernel.__call__, patcher.is_compiling, functools.cache(_source)

    def call(self: Kernel, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return plain(self, *arguments, **keywords)
        return observing.observe(source_of(self), functools.partial(plain, self), arguments, keywords)

    patcher.replace(Kernel, "__call__", call)
