"""Writes a call as a safetensors file, for fuzz/case/call_file.cpp to read. See docs/bad-layer.md."""

import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from attncheck import _core
from attncheck._host import HostTensor
from attncheck._judged import JudgedCall

PathLike = str | os.PathLike[str]

_SUFFIX = ".safetensors"
_LONGEST_STEM = 120


class Savable(Protocol):
    @property
    def options(self) -> Mapping[str, Any]: ...
    @property
    def tensors(self) -> Mapping[str, HostTensor]: ...
    def notes(self) -> dict[str, Any]: ...


def _metadata(call: Savable, result: JudgedCall) -> dict[str, str]:
    entries = {
        "attncheck": "call",
        "version": _core.call_format_version,
        "name": result.name or None,
        "function": result.function or None,
        **call.options,
        **call.notes(),
        **{f"{name}_strides": tensor.strides for name, tensor in call.tensors.items()},
    }
    return {
        key: value if isinstance(value, str) and value.isprintable() else json.dumps(value)
        for key, value in entries.items()
        if value is not None
    }


def _stored(name: str, values: Any) -> Any:
    import numpy as np

    # A padding mask that is expanded over the queries would take as much room as all the scores.
    if name in ("mask", "bias") and values.ndim > 1 and values.strides[-2] == 0:
        values = values[..., :1, :]
    return np.require(values, requirements="C")


def _require_replaceable(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    if not path.exists() or path.stat().st_size == 0:
        return
    try:
        with safe_open(path, "numpy") as file:
            if "attncheck" in (file.metadata() or {}):
                return
    except SafetensorError:
        pass
    raise FileExistsError(f"{path} is not a saved call, so it is not replaced")


def _new_file(folder: Path, name: str) -> Path:
    """Calls that were saved earlier may be someone's regression cases, so none is replaced."""
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip(".-")[-_LONGEST_STEM:] or "call"
    number = 1
    while True:
        path = folder / f"{stem}-{number}{_SUFFIX}"
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            number += 1


def _write(call: Savable, result: JudgedCall, place: Path) -> Path:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    is_file = place.suffix.lower() == _SUFFIX
    (place.parent if is_file else place).mkdir(parents=True, exist_ok=True)
    path = place if is_file else _new_file(place, result.name)
    _require_replaceable(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        tensors = {name: _stored(name, tensor.values) for name, tensor in call.tensors.items()}
        save_file(tensors, draft, _metadata(call, result))
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        for unfinished in [draft, *([] if is_file else [path])]:
            unfinished.unlink(missing_ok=True)
        raise OSError(str(error)) from None
    return path


def save_call(call: Savable, result: JudgedCall, place: PathLike, kernel: str = "KERNEL") -> None:
    """`place` is a .safetensors file or a folder. The diagnosis says what came of it."""
    try:
        result.file = _write(call, result, Path(place))
    except OSError as error:
        result.add_line(f"The call could not be saved: {error}")
    else:
        result.add_line(
            f"To shrink and explain it: attncheck replay {shlex.join([kernel, str(result.file)])}"
        )
