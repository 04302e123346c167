"""Checks the decorators' arguments, and puts them in the terms of the plug-in header."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attncheck import _core
from attncheck._spelling import DTYPES, choice, dtype_name, unknown

Sizes = int | Iterable[int | range]
Strided = bool | str | Mapping[str, bool | str]
Where = str | Iterable[str] | Mapping[str, Any]
Range = tuple[int, int, int]  # first, last, step

PRECISIONS = _core.precisions
ROUNDINGS, PAIRINGS, ALIGNMENTS = (
    _core.case_fields[name] for name in ("rounding", "pairing", "causal_align")
)
_STRIDE_LEVELS = ("none", "outer", "broadcast", "any")

_VIEWS = tuple(name for name in _core.case_fields if name.endswith("_view"))
# What `compiles_on` takes beside the fields of a case.
_FIELD_GROUPS = {
    "shape": ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_head_dim"),
    "strides": (*_VIEWS, "align"),
    **{name: tuple(parameter.fields) for name, parameter in _core.parameters.items()},
}


def as_list(values: object) -> list[Any]:
    """A lone value stands for a list of one."""
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def index_of(what: str, name: object, known: Sequence[str]) -> int:
    return known.index(choice(what, name, known))


def bit_set(what: str, names: object, known: Sequence[str]) -> int:
    return sum({1 << index_of(what, name, known) for name in as_list(names)})


def type_bit(name: str) -> int:
    return 1 << list(_core.item_bytes).index(name)


def dtype_set(what: str, dtypes: object, also: Sequence[str] = ()) -> int:
    if dtypes is None:
        return 0
    names = {choice(f"type in {what}", dtype_name(dtype), (*DTYPES, *also)) for dtype in as_list(dtypes)}
    if not names:
        raise ValueError(f"{what} is empty")
    return sum(map(type_bit, names))


def ranges(what: str, sizes: Sizes | None) -> list[Range]:
    if sizes is None:
        return []
    found: list[Range] = []
    for item in [sizes] if isinstance(sizes, range) else as_list(sizes):
        if isinstance(item, numbers.Integral):
            item = range(int(item), int(item) + 1)
        if not isinstance(item, range):
            raise TypeError(f"{what} takes whole numbers and ranges, not {item!r}")
        rising = item if item.step > 0 else item[::-1]
        if rising and rising[0] < 1:
            raise ValueError(f"{what} holds {rising[0]}, but sizes start at 1")
        if rising:
            found.append((rising[0], min(rising[-1], 2**62), rising.step))
    if not found:
        raise ValueError(f"{what} is empty")
    return found


def stride_levels(strided: Strided, tensors: Sequence[str]) -> dict[str, int]:
    def level(value: bool | str | None) -> int:
        named = "any" if value is True else value or "none"
        return index_of("level in strided", named, _STRIDE_LEVELS)

    if not isinstance(strided, Mapping):
        return dict.fromkeys(tensors, level(strided))
    for name in strided:
        if name not in tensors:
            raise ValueError(unknown("tensor in strided", name, tensors))
    return {name: level(strided.get(name)) for name in tensors}


def alignment(align: int | None) -> int:
    if align is not None and align not in [1 << n for n in range(9)]:
        raise ValueError(f"align must be a power of two from 1 to 256 (bytes), not {align!r}")
    return align or 0


def is_base_2(lse_base: object) -> bool:
    if lse_base not in ("e", math.e, 2, "2"):
        raise ValueError(f'lse_base must be "e" or 2, not {lse_base!r}')
    return lse_base in (2, "2")


def compile_fields(names: object) -> list[str]:
    fields: list[str] = []
    for name in as_list(names):
        if name not in _FIELD_GROUPS and name not in _core.case_fields:
            raise ValueError(unknown("field in compiles_on", name, [*_core.case_fields, *_FIELD_GROUPS]))
        fields += _FIELD_GROUPS.get(name, (name,))
    return list(dict.fromkeys(fields))


def conditions(where: object) -> list[str]:
    """As `--where` takes them, from texts or from a dict of fields and their values."""
    if isinstance(where, Mapping):
        return [f"{field}={_values_text(values)}" for field, values in where.items()]
    texts = [] if where is None else as_list(where)
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f'where takes conditions such as "q_len<=kv_len", not {text!r}')
    return texts


def _values_text(values: object) -> str:
    if isinstance(values, range) and values.step == 1:
        return f"{values.start}..{values.stop - 1}"
    return ",".join(map(str, as_list(values)))


def declared_conditions(where: object) -> list[str]:
    texts = conditions(where)
    _core.check_conditions(texts)
    return texts


def named_configs(configs: Iterable[Any] | None) -> dict[str, Any]:
    """A mapping names its configurations, and the members of a list are named by their text."""
    if isinstance(configs, Mapping):
        return {str(name): config for name, config in configs.items()}
    listed = list(configs or ())
    named = {str(config): config for config in listed}
    if len(named) < len(listed):
        raise ValueError("configs holds the same configuration twice")
    return named
