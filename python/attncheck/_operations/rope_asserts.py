"""`assert_rope`, on tensors that you already have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attncheck import _arguments as read
from attncheck import _core
from attncheck._asserts import _conclude, _on_host, _type_of, _with_axes
from attncheck._calls import declaring
from attncheck._operations.rope import X_ROUNDINGS
from attncheck._spelling import DTYPES, choice, dtype_name

Tensor = Any
Options = dict[str, Any]


def _on_x(out: Tensor, x: Tensor, cos: Tensor, sin: Tensor) -> Options:
    options: Options = {
        "dtype": DTYPES.index(_type_of({"x": x, "out": out})),
        "table_dtype": DTYPES.index(_type_of({"cos": cos, "sin": sin})),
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
    return options


def _named(argument: str, tensors: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
    __tracebackhide__ = True
    listed = tensors if isinstance(tensors, tuple | list) else [tensors]
    if len(listed) != len(names):
        raise ValueError(f"{argument} holds {len(listed)} tensors, but must be ({', '.join(names)})")
    for name, tensor in zip(names, listed, strict=True):
        if tensor is None:
            raise AssertionError(f"{name} is None, so it was never computed")
    return dict(zip(names, listed, strict=True))


def _table(name: str, tensor: Tensor, by_position: bool) -> Any:
    values = _on_host(tensor, "float32")
    if values.ndim not in ((2,) if by_position else (2, 3)) or not values.size:
        wanted = "[max_position, R / 2]" if by_position else "[B or 1, T, R / 2]"
        raise ValueError(f"{name} has the shape {list(values.shape)}, but must be {wanted}")
    return values.reshape(-1, 1, *values.shape[-2:])


def _positions(positions: Tensor, batch: int, tokens: int) -> Any:
    import numpy as np

    if "int" not in dtype_name(getattr(positions, "dtype", np.asarray(0).dtype)):
        raise TypeError(f"positions must be integers, not {positions.dtype}")
    values = _on_host(positions, "int64")
    if values.shape not in ((batch, tokens), (1, tokens), (tokens,)):
        raise ValueError(f"positions has the shape {list(values.shape)}, but must have {[batch, tokens]}")
    return np.broadcast_to(values, (batch, tokens))[:, None, None].copy()


def _on_q(
    out: Tensor,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor = None,
    theta: float | None = None,
    rotary_dim: int | None = None,
    layout: str | None = None,
    do: Tensor = None,
    gradients: Tensor = None,
) -> Options:
    __tracebackhide__ = True
    if (cos is None) != (sin is None) or (cos is None) == (theta is None):
        raise TypeError("give either `cos` and `sin`, or `theta`")
    if (do is None) != (gradients is None):
        raise TypeError("to judge gradients, give both `do` and `gradients`")
    inputs = "qk"[: len(x) if isinstance(x, tuple | list) and x else 1]
    tensors = _named("x", x, inputs) | _named("out", out, [f"{name}_out" for name in inputs])
    if do is not None:
        tensors |= _named("do", do, [f"d{name}_out" for name in inputs])
        tensors |= _named("gradients", gradients, [f"d{name}" for name in inputs])
    dtype = DTYPES.index(_type_of(tensors))
    options: Options = {name: _with_axes(name, tensor, 4) for name, tensor in tensors.items()}
    if choice("layout", layout or "bhsd", ("bhsd", "bshd")) == "bshd":
        options = {name: values.swapaxes(1, 2).copy() for name, values in options.items()}
    batch, _, tokens, channels = options["q"].shape
    options |= {"dtype": dtype, "table_dtype": dtype, "theta": None if theta is None else float(theta)}
    if positions is not None:
        options["positions"] = _positions(positions, batch, tokens)
    if cos is not None:
        options["table_dtype"] = DTYPES.index(_type_of({"cos": cos, "sin": sin}))
        options |= {
            name: _table(name, table, positions is not None) for name, table in (("cos", cos), ("sin", sin))
        }
        if 2 * (pairs := options["cos"].shape[3]) > channels:
            raise ValueError(
                f"the tables have {pairs} columns, but a head has only {channels // 2} pairs: of a table that"
                " holds each angle twice, pass one half"
            )
        channels = 2 * pairs
    return options | {"rotary_dim": channels if rotary_dim is None else int(rotary_dim)}


def _conventions(rounding: str, pairing: str, roundings: Sequence[str] = read.ROUNDINGS) -> Options:
    return {
        "rounding": read.index_of("rounding", rounding, roundings),
        "pairing": read.index_of("pairing", pairing, read.PAIRINGS),
    }


def _advice(
    judge: Callable[[Options], _core.Verdict], options: Options, roundings: Sequence[str]
) -> Iterator[str]:
    choices: Mapping[str, Sequence[str]] = {"rounding": roundings, "pairing": read.PAIRINGS}
    yield from declaring(
        [
            f'{what}="{name}"'
            for what, names in choices.items()
            for index, name in enumerate(names)
            if judge(options | {what: index}).outcome == "pass"
        ]
    )


def rope_verdict(
    out: Tensor,
    x: Tensor,
    cos: Tensor = None,
    sin: Tensor = None,
    *,
    rounding: str | None = None,
    pairing: str = "split",
    **arguments: Any,
) -> _core.Verdict:
    """What `assert_rope` finds of (q, k) or (q)."""
    return _core.judge_rope_qk(
        _on_q(out, x, cos, sin, **arguments) | _conventions(rounding or "any", pairing)
    )


def assert_rope(
    out: Tensor,
    x: Tensor,
    cos: Tensor = None,
    sin: Tensor = None,
    *,
    rounding: str | None = None,
    pairing: str = "split",
    positions: Tensor = None,
    theta: float | None = None,
    rotary_dim: int | None = None,
    layout: str | None = None,
    do: Tensor = None,
    gradients: Tensor = None,
) -> None:
    """Raises AssertionError unless `out` is `x` rotated. `x` is (q, k), or q alone, with four axes each, and
    `out`, `do` and `gradients` hold as many tensors. Or else x is [B, T, H * D], and the
    tables are [B, H, T, D / 2]."""
    __tracebackhide__ = True
    of_q = (positions, theta, rotary_dim, layout, do, gradients)
    judge: Callable[[Options], _core.Verdict]
    if isinstance(x, tuple | list) or getattr(x, "ndim", 0) == 4 or any(given is not None for given in of_q):
        judge, roundings = _core.judge_rope_qk, read.ROUNDINGS
        options = _on_q(out, x, cos, sin, *of_q) | _conventions(rounding or "any", pairing)
    else:
        judge, roundings = _core.judge_rope, X_ROUNDINGS
        options = _on_x(out, x, cos, sin) | _conventions(rounding or "bf16-ordered", pairing, roundings)
    why = (
        "Its products may overflow or cancel."
        if theta is None
        else "Float32 leaves little of angles so large."
    )
    _conclude(judge(options), _advice(judge, options, roundings), why)
