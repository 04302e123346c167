"""Watches apply_rotary_pos_emb, of which each model of transformers has its own."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attncheck._watch.hooks import Patcher
from attncheck._watch.reading import CannotJudge, Reading, Source
from attncheck._watch.rope_calls import rope_call

_NAME = "apply_rotary_pos_emb"
_PACKAGES = ("transformers.models.", "transformers_modules.")
# What rotate_half makes of [1, 2, 3, 4].
_PAIRINGS = {(-3, -4, 1, 2): "split", (-2, 1, -4, 3): "interleaved"}
_UNKNOWN_FORM = "its arguments are not those of Llama's function"


def _tables(module: ModuleType, cos: Tensor, sin: Tensor) -> tuple[str, Tensor, Tensor]:
    """The pairing, and each angle once. The function may have been replaced, so it is not asked."""
    if not hasattr(module, "rotate_half"):
        return "split", cos, sin
    pairing = _PAIRINGS.get(tuple(module.rotate_half(torch.arange(1, 5, device="cpu")).tolist()))
    if pairing is None:
        raise CannotJudge("its rotate_half is not one that attncheck knows")
    half = cos.shape[-1] // 2
    if all(torch.equal(table[..., :half], table[..., half:]) for table in (cos, sin)):
        return pairing, cos[..., :half], sin[..., :half]
    if all(torch.equal(table[..., ::2], table[..., 1::2]) for table in (cos, sin)):
        return "interleaved", cos[..., ::2], sin[..., ::2]
    raise CannotJudge("its tables do not hold each angle twice")


def _read(module: ModuleType, /, *arguments: Any, unsqueeze_dim: int = 1, **keywords: Any) -> Reading:
    given = [*arguments, *(keywords.pop(name) for name in ("x", "q", "k", "cos", "sin") if name in keywords)]
    if isinstance(given[-1], int):
        unsqueeze_dim = given.pop()
    *rotated, cos, sin = (tensor for tensor in given if tensor is not None)
    is_usual = len(rotated) in (1, 2) and all(x.ndim == 4 for x in rotated) and cos.ndim == 3
    if not is_usual or unsqueeze_dim not in (1, 2) or any(value is not None for value in keywords.values()):
        raise CannotJudge(_UNKNOWN_FORM)
    # Those that take one tensor differ on which channels turn, and on the order of the tables.
    if len(rotated) == 1 and cos.shape[-1] != rotated[0].shape[-1]:
        raise CannotJudge(_UNKNOWN_FORM)
    pairing, cos, sin = _tables(module, cos, sin)
    inputs = dict(zip("qk", rotated, strict=False))
    options = {"layout": "bhsd" if unsqueeze_dim == 1 else "bshd", "pairing": pairing, "rounding": "any"}

    def results(returned: Any) -> dict[str, Tensor]:
        tensors = [returned] if isinstance(returned, Tensor) else returned
        return {f"{name}_out": tensor for name, tensor in zip(inputs, tensors, strict=True)}

    leaves = {f"d{name}": tensor for name, tensor in inputs.items()}
    return Reading(rope_call({**inputs, "cos": cos, "sin": sin}, options), results, leaves)


def install(patcher: Patcher) -> None:
    for name, module in list(sys.modules.items()):
        if not name.startswith(_PACKAGES) or not callable(function := vars(module).get(_NAME)):
            continue
        is_own = getattr(inspect.unwrap(function), "__module__", None) == name
        label = getattr(function, "__name__", _NAME)
        source = Source("rope", label, functools.partial(_read, module), is_the_models_own=is_own)
        patcher.replace(module, _NAME, patcher.watched(source, function))
