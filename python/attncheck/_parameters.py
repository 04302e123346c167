"""Like pytest's fixtures, a function's parameters say what it gets."""

import functools
import inspect
import operator
import sys
from collections.abc import Collection, Sequence

from attncheck import _core
from attncheck._kernel import Function
from attncheck._spelling import nearest, unknown

OF_ONE_RANK = ("group", "rank", "q_positions", "kv_positions")
ROPE = ("out", "config")
ATTENTION = (*_core.parameters, "mesh", *ROPE, *OF_ONE_RANK)

_NEEDS = {name: parameter.needs for name, parameter in _core.parameters.items() if parameter.needs} | {
    "q_positions": "kv_positions",
    "kv_positions": "q_positions",
}
_SYNONYMS = {other: name for name, parameter in _core.parameters.items() for other in parameter.synonyms}
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameters_of(function: Function) -> list[inspect.Parameter]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(function, torch.nn.Module):
        # Its __call__ takes anything. A compiled module holds the original.
        function = getattr(function, "_orig_mod", function).forward
    return list(inspect.signature(function).parameters.values())


def takes_any_keyword(function: Function) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters_of(function))


def named_by(function: Function, tensors: Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """The known names among the parameters that follow the tensors."""
    name = getattr(function, "__name__", "the function")
    parameters = parameters_of(function)
    leading = [p for p in parameters[: len(tensors)] if p.kind in _BY_POSITION]
    if len(leading) < len(tensors) and not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        raise TypeError(f"{name} must start with the positional parameters {', '.join(tensors)}")

    named = []
    for parameter in parameters[len(leading) :]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.name in known:
            named.append(parameter.name)
            continue
        # A misspelt feature with a default would go untested, and the run would be green.
        meant = _SYNONYMS.get(parameter.name) or nearest(parameter.name, known, cutoff=0.75)
        if meant is not None and meant in known and all(p.name != meant for p in parameters):
            raise TypeError(f"{name} has the unknown parameter {parameter.name!r}; did you mean {meant!r}?")
        if parameter.default is parameter.empty:
            raise TypeError(f"{name}: {unknown('parameter', parameter.name, known)} (or give it a default)")
    return tuple(named)


def require_companions(named: Collection[str]) -> None:
    for name, companion in _NEEDS.items():
        if name in named and companion not in named:
            raise TypeError(f"the parameter {name!r} needs the parameter {companion!r} too")
    if "segments" in named and "q_segments" in named:
        raise TypeError("take either 'segments', or 'q_segments' and 'kv_segments'")


def features_declared_by(named: Collection[str]) -> int:
    """As bits of the plug-in header."""
    return functools.reduce(
        operator.or_, (p.declares for name, p in _core.parameters.items() if name in named), 0
    )


def operand_behind(name: str) -> str:
    return _core.parameters[name].operand if name in _core.parameters else name
