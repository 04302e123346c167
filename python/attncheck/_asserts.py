"""Replacements for `assert_close` on tensors that you already have."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from attncheck import _arguments as read
from attncheck import _core
from attncheck._spelling import DTYPES, choice, dtype_name

Tensor = Any

_OPERANDS = _core.operands["attention"]
# A few elements of any large tensor happen to be too ill-conditioned to judge.
_NOTABLE_SHARE = 0.01


class InconclusiveWarning(UserWarning):
    """On part of a result, the bound is so wide that zeros would have passed too."""


class _NotGiven:
    """A default that is not None, since None is what a gradient that was never computed looks like."""

    def __repr__(self) -> str:
        return "<not given>"


_NOT_GIVEN: Tensor = _NotGiven()


def _on_host(tensor: Tensor, dtype: str) -> Any:
    import numpy as np

    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
    return np.require(np.asarray(tensor).astype(dtype, copy=False), requirements="C")


def _with_axes(name: str, tensor: Tensor, count: int, dtype: str = "float32") -> Any:
    values = _on_host(tensor, dtype)
    if values.ndim != count:
        raise ValueError(f"{name} has the shape {list(values.shape)}, but must have {count} axes")
    return values


def _type_of(tensors: Mapping[str, Tensor]) -> str:
    """The one type that they all have."""
    types = {name: dtype_name(getattr(tensor, "dtype", type(tensor))) for name, tensor in tensors.items()}
    first, dtype = next(iter(types.items()))
    if dtype not in DTYPES:
        raise TypeError(f"{first} must be a tensor of bfloat16, float16 or float32, not {dtype}")
    for name, other in types.items():
        if other != dtype:
            raise TypeError(f"{name} is {other}, but {first} is {dtype}: pass both as the kernel had them")
    return dtype


def _as_operand(operand: _core.Operand, tensor: Tensor, layout: str, pairs: tuple[int, ...]) -> Any:
    """With four axes, as the core holds it. `pairs` is Sq and Sk, which a mask or a bias may broadcast to."""
    import numpy as np

    dtype = {"int32": "int32", "bool": "uint8"}.get(operand.dtype or "", "float32")
    if not operand.is_shared:
        hidden = [axis for axis, dim in enumerate(operand.dims) if not dim]
        values = np.expand_dims(_with_axes(operand.name, tensor, 4 - len(hidden), dtype), hidden)
        return values.swapaxes(1, 2).copy() if operand.follows_layout and layout == "bshd" else values
    values = _on_host(tensor, dtype)
    values = values.reshape((1,) * (4 - values.ndim) + values.shape)
    try:
        return (
            values
            if operand.is_output
            else np.ascontiguousarray(np.broadcast_to(values, (*values.shape[:2], *pairs)))
        )
    except ValueError:
        raise ValueError(
            f"{operand.name}'s shape {list(tensor.shape)} does not broadcast to [B, H, Sq, Sk]"
        ) from None


def _given_operands(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    __tracebackhide__ = True
    given = {name: arguments[name] for name in _OPERANDS if arguments.get(name, _NOT_GIVEN) is not _NOT_GIVEN}
    for name, tensor in given.items():
        if tensor is None and _OPERANDS[name].is_output:
            raise AssertionError(
                f"{name} is None, so it was never computed. To leave it unjudged, leave out the argument"
            )
    given = {name: tensor for name, tensor in given.items() if tensor is not None or name in ("q", "k", "v")}
    backward = [_OPERANDS[name] for name in given if _OPERANDS[name].in_backward]
    if backward and not ("do" in given and any(operand.is_output for operand in backward)):
        raise TypeError("to judge gradients, give `do` and at least one of `dq`, `dk` and `dv`")
    for operand in backward:
        if operand.is_output and operand.name[1:] not in given:
            raise TypeError(f"to judge {operand.name}, give `{operand.name[1:]}` too")
    return given


def _conclude(verdict: _core.Verdict, advice: Iterable[str], if_unjudged: str) -> None:
    __tracebackhide__ = True
    if verdict.outcome == "fail":
        raise AssertionError("\n".join([verdict.detail, *verdict.explanation, *advice]))
    shares = [f"{share:.0%} of {name}" for name, share in verdict.unjudged.items() if share >= _NOTABLE_SHARE]
    if verdict.outcome == "inconclusive":
        raise AssertionError(f"attncheck cannot judge this: {verdict.detail}.\n{if_unjudged}")
    if shares:
        message = f"attncheck cannot judge {', '.join(shares)}: zeros would pass there. {if_unjudged}"
        warnings.warn(message, InconclusiveWarning, stacklevel=3)


def _declaring(passing: list[str]) -> list[str]:
    return [f"It passes with {' or '.join(passing)}; declare that if it is meant."] if passing else []


def _other_conventions(options: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    windowed = (options["window_left"], options["window_right"]) != (None, None)
    by_position = options["causal"] or windowed or "alibi_slopes" in options
    if by_position and options["q"].shape[2] != options["k"].shape[2]:
        other = 1 - options["causal_align"]
        yield f'causal_align="{read.ALIGNMENTS[other]}"', {"causal_align": other}
    if options["empty_rows"] == 0:
        yield 'empty_rows="mean"', {"empty_rows": 1}
    if "lse" in options and not options["lse_base_2"]:
        yield "lse_base=2", {"lse_base_2": True}
    if "lse" in options and "sinks" in options:
        yield f"sink_in_lse={not options['sink_in_lse']}", {"sink_in_lse": not options["sink_in_lse"]}


def _attention_advice(options: dict[str, Any]) -> Iterator[str]:
    """A convention that fits comes first, since a coarser precision can fit a bug too."""

    def passes(change: dict[str, Any]) -> bool:
        return _core.judge_attention(options | change).outcome == "pass"

    if conventions := [text for text, change in _other_conventions(options) if passes(change)]:
        yield from _declaring(conventions)
        return
    declared = options["precision"]
    # The others change nothing here.
    moot = {"tf32"} if DTYPES[options["dtype"]] != "fp32" else set()
    moot |= set() if "do" in options else {"dp", "delta", "partials", "do-scaled"}
    bits = {name: 1 << n for n, name in enumerate(read.PRECISIONS) if name not in moot}
    bits = {
        name: bit
        for name, bit in bits.items()
        if not declared & bit and passes({"precision": declared | bit})
    }
    yield from _declaring([f'precision={{"{name}"}}' for name in bits])
    if bits:
        untested = _core.untested_under(sum(bits.values()))
        yield f"Declare only a rounding that the kernel really makes: {untested}"


def _why_unjudged(options: Mapping[str, Any]) -> str:
    reasons = ["Rounding may leave little of a result where scores are huge or sums cancel."]
    if "bias" in options:
        reasons.append(
            "A query whose keys all have a huge negative bias has no meaning in float32: "
            "hide them with -inf, or make its `do` zero."
        )
    return " ".join([*reasons, _core.untested_under(options["precision"])]).strip()


def assert_attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    prefix: int | None = None,
    segments: Tensor = None,
    q_segments: Tensor = None,
    kv_segments: Tensor = None,
    kv_lens: Tensor = None,
    mask: Tensor = None,
    bias: Tensor = None,
    alibi_slopes: Tensor = None,
    softcap: float | None = None,
    sinks: Tensor = None,
    lse: Tensor = _NOT_GIVEN,
    do: Tensor = None,
    dlse: Tensor = None,
    dq: Tensor = _NOT_GIVEN,
    dk: Tensor = _NOT_GIVEN,
    dv: Tensor = _NOT_GIVEN,
    dbias: Tensor = _NOT_GIVEN,
    dsinks: Tensor = _NOT_GIVEN,
    layout: str = "bhsd",
    causal_align: str = "top-left",
    empty_rows: str = "zero",
    lse_base: str | float = "e",
    sink_in_lse: bool = True,
    precision: str | Iterable[str] = (),
    mesh: int = 1,
) -> None:
    """Raises AssertionError unless each element of `out`, and of `lse`, `dq`, `dk` and `dv` if they are
    given, lies within its computed bound, and that bound is narrow enough to judge most of each. The
    tensors may be PyTorch's, JAX's or NumPy's, on any device."""
    __tracebackhide__ = True
    if segments is not None:
        q_segments, kv_segments = (segments if ids is None else ids for ids in (q_segments, kv_segments))
    given = _given_operands(locals())
    if mask is not None and dtype_name(mask.dtype) != "bool":
        raise TypeError("mask must be boolean, with True for visible; pass an additive mask as `bias`")
    if prefix and not causal:
        raise ValueError("prefix needs causal=True")
    left, right = window or (None, None)
    if min(left or 0, right or 0) < 0:
        raise ValueError("a window's sides start at 0; None is an open side")

    layout = choice("layout", layout, ("bhsd", "bshd"))
    main_type = _type_of({name: tensor for name, tensor in given.items() if _OPERANDS[name].follows_layout})
    tokens = slice(1, 2) if layout == "bshd" else slice(2, 3)
    pairs = (*q.shape[tokens], *k.shape[tokens])
    options = {name: _as_operand(_OPERANDS[name], tensor, layout, pairs) for name, tensor in given.items()}
    options |= {
        "dtype": DTYPES.index(main_type),
        "bias_dtype": DTYPES.index(_type_of({"dbias": given["dbias"]}) if "dbias" in given else main_type),
        "scale": 1 / math.sqrt(max(1, q.shape[-1])) if scale is None else float(scale),
        "softcap": None if softcap is None else float(softcap),
        "causal": bool(causal),
        "prefix": int(prefix or 0),
        "window_left": None if left is None else int(left),
        "window_right": None if right is None else int(right),
        "mesh": mesh,
        "sink_in_lse": bool(sink_in_lse),
        "causal_align": read.index_of("causal_align", causal_align, read.ALIGNMENTS),
        "empty_rows": read.index_of("empty_rows", empty_rows, ("zero", "mean")),
        "lse_base_2": read.is_base_2(lse_base),
        "precision": read.bit_set("precision", precision, read.PRECISIONS),
    }
    _conclude(_core.judge_attention(options), _attention_advice(options), _why_unjudged(options))


def _rope_advice(options: dict[str, Any]) -> Iterator[str]:
    yield from _declaring(
        [
            f'{what}="{name}"'
            for what, names in (("rounding", read.ROUNDINGS), ("pairing", read.PAIRINGS))
            for index, name in enumerate(names)
            if _core.judge_rope(options | {what: index}).outcome == "pass"
        ]
    )


def assert_rope(
    out: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    rounding: str = "bf16-ordered",
    pairing: str = "split",
) -> None:
    """Raises AssertionError unless `out` is x [B, T, H * D] rotated by the tables [B, H, T, D / 2]: bit for
    bit, or with `rounding="any"` within a bound."""
    __tracebackhide__ = True
    options: dict[str, Any] = {
        "dtype": DTYPES.index(_type_of({"x": x, "out": out})),
        "table_dtype": DTYPES.index(_type_of({"cos": cos, "sin": sin})),
        "rounding": read.index_of("rounding", rounding, read.ROUNDINGS),
        "pairing": read.index_of("pairing", pairing, read.PAIRINGS),
        "cos": _with_axes("cos", cos, 4),
        "sin": _with_axes("sin", sin, 4),
    }
    batch, heads, tokens, half = options["cos"].shape
    for name, tensor in (("x", x), ("out", out)):
        if tuple(tensor.shape) != (wanted := (batch, tokens, heads * 2 * half)):
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)}, but these tables need {list(wanted)}"
            )
        options[name] = _on_host(tensor, "float32").reshape(batch, tokens, heads, -1).swapaxes(1, 2).copy()
    _conclude(_core.judge_rope(options), _rope_advice(options), "Its products may overflow or cancel.")
