"""Reads names as people write them, and says what was meant when it cannot."""

import difflib
from collections.abc import Collection

from attncheck import _core

DTYPES = _core.case_fields["dtype"]
_DTYPE_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


def nearest(name: object, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(str(name), known, n=1, cutoff=cutoff)), None)


def unknown(what: str, name: object, known: Collection[str]) -> str:
    guess = nearest(name, known)
    advice = f"did you mean {guess!r}?" if guess else "it may be " + ", ".join(known)
    return f"unknown {what} {name!r}; {advice}"


def choice(what: str, name: object, known: Collection[str]) -> str:
    spelt = str(name).lower()
    for candidate in (spelt, spelt.replace("_", "-")):
        if candidate in known:
            return candidate
    raise ValueError(unknown(what, name, known))


def dtype_name(dtype: object) -> str:
    """ "bf16" for that, for "bfloat16" and for a framework's own type. Other types keep their names."""
    name = str(getattr(dtype, "__name__", dtype)).lower().rpartition(".")[2]
    return _DTYPE_ALIASES.get(name, name)
