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
from attncheck._parameters import parameters_of
from attncheck._served_call import ServedCall
from attncheck._watch import observing
from attncheck._watch.hooks import Patcher
from attncheck._watch.reading import CannotJudge, Reading, Source
from attncheck._watch.rope_calls import rope_call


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
    bound = inspect.Signature(parameters_of(kernel.function)).bind(*arguments, **keywords)
    bound.apply_defaults()
    return list(bound.args), {name: bound.arguments[name] for name in kernel.declaration.parameters}


def _conventions(declared: Declaration) -> dict[str, Any]:
    generated = declared.generated
    return {
        "layout": declared.layout,
        "causal_align": read.ALIGNMENTS[generated["causal_aligns"].bit_length() - 1],
        "empty_rows": ("zero", "mean", "never")[generated["empty_rows"]],
        "lse_base": 2 if generated["lse_base"] else "e",
        **{name: not generated["features"] & bit for name, (_, bit) in _core.feature_conventions.items()},
        **{name: bool(generated["features"] & _core.feature_bits[name]) for name in ("appends", "v_in_k")},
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
        "If it passes on dense copies, which a replay or a gate gives it, those views are the cause."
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
    if isinstance(call, ServedCall) and not call.has_gradients:
        leaves = {}
    return Reading(call, results, leaves, remarks=_undeclared_views(declared, inputs))


def _read_rope(kernel: Kernel, /, *arguments: Any, **keywords: Any) -> Reading:
    declared, form = kernel.declaration, kernel.declaration.form
    leading, named = _bound(kernel, arguments, keywords)
    options = {
        "rounding": read.ROUNDINGS[declared.generated["roundings"].bit_length() - 1],
        "pairing": read.PAIRINGS[declared.generated["pairings"].bit_length() - 1],
    }
    if form is None:
        call = rope_call(dict(zip(("x", "cos", "sin"), leading, strict=False)), options)
        return Reading(call, lambda out: {"out": named["out"] if out is None else out}, {})
    inputs = dict(zip(form.inputs, leading, strict=False))
    options |= {"layout": declared.layout, **{name: named.get(name) for name in ("theta", "rotary_dim")}}
    call = rope_call(inputs | {name: named.get(name) for name in ("cos", "sin", "positions")}, options)

    def results(returned: Any) -> dict[str, Tensor]:
        if form.results_are_inputs or returned is None:
            returned = tuple(inputs.values())
        return dict(
            zip(form.results, returned if isinstance(returned, tuple | list) else [returned], strict=True)
        )

    leaves = {f"d{name}": tensor for name, tensor in inputs.items()}
    return Reading(call, results, leaves, remarks=_undeclared_views(declared, inputs))


def _read_merge(kernel: Kernel, /, *_: Any, **__: Any) -> Reading:
    raise CannotJudge("a merge is judged only by a gate")


def _source(kernel: Kernel) -> Source:
    declared = kernel.declaration
    op, precision = declared.op.removesuffix("-qk"), declared.generated.get("precision", 0)
    return Source(
        op,
        kernel.name,
        functools.partial(
            {"attention": _read_attention, "rope": _read_rope, "merge": _read_merge}[op], kernel
        ),
        _address(kernel),
        lambda *_, **__: precision,
        overwrites=declared.form is not None and declared.form.overwrites,
    )


def install(patcher: Patcher) -> None:
    plain, is_compiling, source_of = Kernel.__call__, patcher.is_compiling, functools.cache(_source)

    def call(self: Kernel, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return plain(self, *arguments, **keywords)
        return observing.observe(source_of(self), functools.partial(plain, self), arguments, keywords)

    patcher.replace(Kernel, "__call__", call)
