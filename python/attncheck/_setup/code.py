"""What a function's bytecode says that it reads and writes."""

import dis
import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType

_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_FILLING_METHODS = ("setdefault", "append", "add", "update")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _instructions(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in _with_nested(function.__code__) for step in dis.get_instructions(code)]


def digest(function: FunctionType) -> str | None:
    """None if pytest has rewritten its assertions, as it does not in a worker."""
    texts = []
    for code in _with_nested(function.__code__):
        if "@pytest_ar" in code.co_names:
            return None
        constants = [c for c in code.co_consts if not isinstance(c, CodeType)]
        plain = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in constants]
        texts.append(repr((code.co_code, code.co_names, plain)))
    return hashlib.sha256(repr(texts).encode()).hexdigest()


def names_used(function: FunctionType) -> set[str]:
    """Of globals and attributes, and the strings that it might give to getattr."""
    codes = list(_with_nested(function.__code__))
    strings = {c for code in codes for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
    return strings.union(*(code.co_names for code in codes))


def globals_used(function: FunctionType) -> set[str]:
    names = {step.argval for step in _instructions(function) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return {name for name in names if not name.startswith(("__", "@"))}


def modules_imported(function: FunctionType) -> Iterator[str]:
    steps = _instructions(function)
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            dots = "." * level if isinstance(level := steps[index - 2].argval, int) else ""
            package = function.__globals__.get("__package__")
            if package or not dots:
                yield importlib.util.resolve_name(dots + step.argval, package)


def _container_of(steps: Sequence[dis.Instruction], store: int) -> object:
    """The name before the key, in `name[key] = value`."""
    index, pushed = store, 0
    while pushed < 1 and index > 1:
        index -= 1
        pushed += dis.stack_effect(steps[index].opcode, steps[index].arg)
    return steps[index - 1].argval


def names_written(function: FunctionType) -> set[str]:
    """Those that it assigns, or whose container it fills."""
    steps = _instructions(function)
    names: list[object] = []
    for index, step in enumerate(steps):
        if step.opname in _STORES:
            names.append(step.argval)
        elif step.opname == "STORE_SUBSCR":
            names.append(_container_of(steps, index))
        elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _FILLING_METHODS:
            names.append(steps[index - 1].argval)
    return {name for name in names if isinstance(name, str)}
