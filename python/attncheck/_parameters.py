"""Like pytest's fixtures, a function's parameters say what it gets."""

import inspect
import sys
from collections.abc import Collection, Sequence

from attncheck._kernel import Function
from attncheck._spelling import nearest, unknown

# Each with the features of the plug-in header that it declares.
ATTENTION = {
    "scale": ("scale",),
    "causal": ("causal",),
    "window": ("window",),
    "prefix": ("prefix",),
    "segments": ("segments",),
    "q_segments": ("segments", "cross_segments"),
    "kv_segments": ("segments", "cross_segments"),
    "kv_lens": ("kv_lens",),
    "mask": ("mask",),
    "bias": ("bias",),
    "alibi_slopes": ("alibi",),
    "softcap": ("softcap",),
    "return_lse": ("lse",),
    "mesh": (),
    "out": (),
    "config": (),
    "group": (),
    "rank": (),
    "q_positions": (),
    "kv_positions": (),
}
ROPE = ("out", "config")
OF_ONE_RANK = ("group", "rank", "q_positions", "kv_positions")

_NEEDS = {
    "prefix": "causal",
    "q_segments": "kv_segments",
    "kv_segments": "q_segments",
    "q_positions": "kv_positions",
    "kv_positions": "q_positions",
}
# What other libraries call them.
_SYNONYMS = {
    "is_causal": "causal",
    "sm_scale": "scale",
    "softmax_scale": "scale",
    "attn_mask": "mask",
    "attn_bias": "bias",
    "window_size": "window",
    "sliding_window": "window",
    "segment_ids": "segments",
    "alibi": "alibi_slopes",
}
_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _parameters_of(function: Function) -> list[inspect.Parameter]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(function, torch.nn.Module):
        # Its __call__ takes anything. A compiled module holds the original.
        function = getattr(function, "_orig_mod", function).forward
    return list(inspect.signature(function).parameters.values())


def takes_any_keyword(function: Function) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _parameters_of(function))


def named_by(function: Function, tensors: Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """The known names among the parameters that follow the tensors."""
    name = getattr(function, "__name__", "the function")
    parameters = _parameters_of(function)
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
