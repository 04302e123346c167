"""Makes a watched call, and judges it. A call within another of its operation is part of that one."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from attncheck._host import Tensor
from attncheck._judged import JudgedCall
from attncheck._watch import gradients, naming
from attncheck._watch.reading import CannotJudge, Judgeable, Reading, Source

if TYPE_CHECKING:
    from attncheck._watch import Watch

watches: list["Watch"] = []


@dataclass
class _Made:
    """A call that has returned, with its results."""

    source: Source
    call: Judgeable
    doubt: str
    remarks: Sequence[str]


@dataclass
class _Outer:
    roundings: int = 0  # of the calls within it
    kernels: list[_Made] = field(default_factory=list)  # the decorated ones among them
    depth: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.outer: dict[str, _Outer] = {}  # by operation
        self.calls = 0


_thread = _Thread()


def _reason(error: Exception) -> str:
    is_worded = isinstance(error, CannotJudge | TypeError | ValueError)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def _require_values(arguments: Sequence[object]) -> None:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    for value in arguments:
        if jax is not None and isinstance(value, jax.core.Tracer):
            raise CannotJudge("JAX is tracing it, so it has no values; run the model under jax.disable_jit()")
        if torch is None or not isinstance(value, torch.Tensor):
            continue
        if (
            value.is_meta
            or value.is_nested
            or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        ):
            kind = (
                "meta tensor"
                if value.is_meta
                else "nested tensor"
                if value.is_nested
                else type(value).__name__
            )
            raise CannotJudge(f"it takes a {kind}, whose values cannot be read")
        if value.is_cuda and torch.cuda.is_current_stream_capturing():
            raise CannotJudge("it is being captured in a CUDA graph")


def _read(source: Source, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Reading | str:
    """Nothing that goes wrong here may reach the model."""
    try:
        _require_values([*arguments, *keywords.values()])
        return source.read(*arguments, **keywords)
    except Exception as error:
        return _reason(error)


def _with_results(reading: Reading, returned: Any, copy: bool) -> Judgeable:
    results = {name: reading.arranged(tensor) for name, tensor in reading.results(returned).items()}
    call = reading.call.with_tensors(results, copy)
    torch = sys.modules.get("torch")
    if torch is not None and (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return call.in_type_of_results()
    return call


def _judge(made: _Made, watch: "Watch", name: str) -> JudgedCall:
    try:
        result = made.call.allowing(watch.precision).judge(watch.sample, watch.explains(name, made.source.op))
    except Exception as error:
        result = JudgedCall(None, _reason(error))
    if result.passed is False and made.doubt:
        result = JudgedCall(None, made.doubt)
    if result.passed is False:
        for remark in made.remarks:
            result.add_line(remark)
    result.op, result.name, result.function = made.source.op, name, made.source.label
    return result


def _judge_and_save(made: _Made, inner: Sequence[_Made], watch: "Watch", name: str) -> JudgedCall:
    """A decorated kernel within a call that fails is either to blame, or shows that its caller is."""
    result = _judge(made, watch, name)
    if result.passed:
        return result
    inner_results = [_judge(kernel, watch, name) for kernel in inner]
    for kernel, own in zip(inner, inner_results, strict=True):
        if own.passed is False:
            watch.save(kernel.call, own, kernel.source.kernel)
            return own
    if result.passed is False:
        if inner and all(own.passed for own in inner_results):
            result.add_line(
                f"{inner[0].source.label} is right on what it was given, so look at the code around it."
            )
        watch.save(made.call, result, made.source.kernel or "KERNEL")
    return result


def _judge_gradients(
    made: _Made, kernel: str, watch: "Watch", result: JudgedCall, given: Mapping[str, Tensor]
) -> None:
    if watch not in watches or not result.passed:
        return
    try:
        call = made.call.with_tensors(given).in_type_of_results()
    except Exception as error:
        both = JudgedCall(None, _reason(error), op=result.op, name=result.name, function=result.function)
    else:
        both = _judge(replace(made, call=call), watch, result.name)
        if both.passed is False:
            watch.save(call, both, kernel)
    if both.passed is None:
        both.diagnosis = f"Its forward pass is right, but its gradients were not judged: {both.diagnosis}"
    vars(result).update(vars(both))


@contextmanager
def _within(op: str) -> Iterator[_Outer]:
    outer = _thread.outer[op] = _Outer()
    try:
        yield outer
    finally:
        del _thread.outer[op]


def _nested(
    outer: _Outer,
    source: Source,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    if outer.depth > 0:
        return function(*arguments, **keywords)
    reading = _read(source, arguments, keywords) if source.kernel else None
    # A decorated kernel's declaration speaks for all that it calls.
    outer.depth += bool(source.kernel)
    try:
        returned = function(*arguments, **keywords)
    finally:
        outer.depth -= bool(source.kernel)
    outer.roundings |= source.roundings(*arguments, **keywords)
    if isinstance(reading, Reading):
        # The outer call is judged all the same.
        with suppress(Exception):
            outer.kernels.append(
                _Made(source, _with_results(reading, returned, copy=True), reading.doubt, reading.remarks)
            )
    return returned


def _unjudged(source: Source, reason: str) -> None:
    name = naming.name_of_caller()
    for watch in watches:
        watch.add(JudgedCall(None, reason, op=source.op, name=name, function=source.label), source)


def _outermost(
    source: Source, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    aliases = gradients.Aliases(arguments, keywords, not source.overwrites)
    reading = _read(source, aliases.arguments, aliases.keywords)
    if isinstance(reading, str):
        seen = _thread.calls
        returned = function(*arguments, **keywords)
        # The calls within it may be easier to read.
        if _thread.calls == seen:
            _unjudged(source, reading)
        return returned

    with _within(source.op) as outer:
        returned = function(*aliases.arguments, **aliases.keywords)
    leaves = aliases.among(reading.leaves)
    if leaves and source.op == "attention":
        returned = gradients.with_aliased_extras(returned)
    try:
        call = _with_results(reading, returned, copy=bool(leaves))
    except Exception as error:
        _unjudged(source, _reason(error))
        return returned
    roundings = source.roundings(*arguments, **keywords) | (0 if source.kernel else outer.roundings)
    made = _Made(source, call.allowing(roundings), reading.doubt, reading.remarks)
    name = naming.name_of_caller()
    results = [(watch, _judge_and_save(made, outer.kernels, watch, name)) for watch in list(watches)]
    for watch, result in results:
        watch.add(result, source)

    kernel = source.kernel or next((inner.source.kernel for inner in outer.kernels), "KERNEL")

    def on_backward(given: Mapping[str, Tensor]) -> None:
        for watch, result in results:
            _judge_gradients(made, kernel, watch, result, given)

    if leaves:
        gradients.await_gradients(reading, returned, leaves, on_backward)
    return returned


def observe(
    source: Source, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    if not watches:
        return function(*arguments, **keywords)
    if (outer := _thread.outer.get(source.op)) is not None:
        return _nested(outer, source, function, arguments, keywords)
    _thread.calls += 1
    return _outermost(source, function, arguments, keywords)
