"""`@rope`. docs/rope.md describes each argument."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from attncheck import _arguments as read
from attncheck import _core, _parameters
from attncheck._arguments import Sizes, Strided, Where
from attncheck._decorators import FRAMEWORKS, Decorator, declared_device, forgiving, shared_items
from attncheck._kernel import Case, Declaration, Form, Function, Kernel
from attncheck._spelling import choice

# The (x, cos, sin) form has no eager order.
X_ROUNDINGS = read.ROUNDINGS[: read.ROUNDINGS.index("eager")]

_OF_ANGLES = ("cos", "sin", "positions", "theta", "rotary_dim")
_PARAMETERS = (*_OF_ANGLES, "interleaved", "config")
_LAYOUTS = _core.case_fields["layout"]
_SHAPE_FIELDS = ("rotary_dim", "max_position", "shared_tables")


def _rotated_by(function: Function) -> tuple[str, ...]:
    """("q", "k"), ("q",), or nothing for the (x, cos, sin) form, whose tensors may have any names."""
    parameters = _parameters.parameters_of(function)
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [p.name for p in by_position]
    takes_three = len(names) >= 3 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    needs_angles = any(p.name in _OF_ANGLES[2:] and p.default is p.empty for p in parameters)
    if takes_three and names[:1] != ["q"] and names[2:3] != ["cos"] and not needs_angles:
        return ()
    has_k = len(names) > 1 and names[1] not in _PARAMETERS
    return (
        ("q", "k")
        if has_k and (names[1] == "k" or by_position[1].default is inspect.Parameter.empty)
        else ("q",)
    )


def _form(rotated: tuple[str, ...], in_place: object) -> Form:
    if in_place not in (False, True, "maybe"):
        raise ValueError(f'in_place must be False, True or "maybe", not {in_place!r}')
    return Form(
        inputs=rotated,
        results=tuple(f"{name}_out" for name in rotated),
        overwrites=bool(in_place),
        results_are_inputs=bool(in_place) and in_place != "maybe",
    )


def _forms(form: Form, named: tuple[str, ...]) -> int:
    """As bits of the plug-in header."""
    if ("cos" in named) != ("sin" in named):
        raise TypeError("the parameters 'cos' and 'sin' go together")
    if "cos" not in named and "theta" not in named:
        raise TypeError(
            "a RoPE function is f(x, cos, sin), or else f(q, k) or f(q) with the parameters 'cos' and 'sin',"
            " or 'theta'"
        )
    flags = {*named, *["q"] * (len(form.inputs) == 1), *["in_place"] * form.overwrites}
    return sum(bit for name, bit in _core.rope_forms.items() if name in flags)


def _pairings(pairing: str | None, named: tuple[str, ...]) -> int:
    if pairing is None and "interleaved" in named:
        return read.bit_set("pairing", read.PAIRINGS, read.PAIRINGS)
    return 1 << read.index_of("pairing", pairing or "split", read.PAIRINGS)


def _backward_parameters(backward: Function, form: Form, forward: tuple[str, ...]) -> tuple[str, ...]:
    named = _parameters.named_by(backward, form.incoming, _PARAMETERS)
    for name in named:
        if name not in forward:
            raise TypeError(f"the backward function takes {name!r}, which the forward function does not")
    return forward if _parameters.takes_any_keyword(backward) else named


@forgiving
def rope(
    framework: str = "torch",
    dtypes: object = ("bf16",),
    head_dims: Sizes | None = None,
    table_dtypes: object = None,
    strided: Strided = False,
    rounding: str | None = None,
    pairing: str | None = None,
    *,
    layout: str | None = None,
    in_place: bool | str = False,
    backward: bool | Function = False,
    device: object = None,
    align: int | None = None,
    deterministic: bool = False,
    where: Where = (),
    supports: Callable[[Case], object] | None = None,
    compiles_on: Iterable[str] | None = None,
    configs: Iterable[Any] | None = None,
) -> Decorator:
    """Declares `f(q, k, *, ...)` or `f(q, *, ...)` to be RoPE as language models call it, or
    `f(x, cos, sin)` to be RoPE with x as [B, T, H * D] and the tables as [B, H, T, D / 2]."""
    framework = choice("framework", framework, FRAMEWORKS)
    order = choice("layout", layout or "bhsd", _LAYOUTS)
    launches, conditions = read.named_configs(configs), read.declared_conditions(where)
    if backward is True and framework == "numpy":
        raise ValueError("NumPy has no autograd: give `backward` a function of the results' gradients")
    if in_place and framework == "jax":
        raise ValueError("JAX's arrays cannot be written to: leave out in_place")

    def on_x(function: Function) -> tuple[tuple[str, ...], dict[str, Any]]:
        if layout or in_place or backward:
            raise TypeError("layout, in_place and backward are for f(q, k) and f(q), not for f(x, cos, sin)")
        named = _parameters.named_by(function, ("x", "cos", "sin"), _parameters.ROPE)
        return named, {
            **shared_items(framework, named, ("x", "cos", "sin"), strided, compiles_on, launches),
            "roundings": 1 << read.index_of("rounding", rounding or "bf16-ordered", X_ROUNDINGS),
        }

    def on_q(function: Function, form: Form) -> tuple[tuple[str, ...], dict[str, Any]]:
        named = _parameters.named_by(function, form.inputs, _PARAMETERS)
        items = shared_items(
            framework, named, (*form.inputs, "cos", "sin", "do"), strided, compiles_on, launches
        )
        if {"q_len", "head_dim"} <= set(items["compiles_on"]):  # the whole shape, so the tables' too
            items["compiles_on"] += _SHAPE_FIELDS
        if compiles_on is None and framework == "jax":
            items["compiles_on"] += ["theta"] * ("theta" in named) + ["pairing"] * ("interleaved" in named)
        return named, {
            **items,
            "forms": _forms(form, named),
            "backward": bool(backward),
            "layouts": read.bit_set("layout", order, _LAYOUTS),
            "roundings": 1 << read.index_of("rounding", rounding or "any", read.ROUNDINGS),
        }

    def declare(function: Function) -> Kernel:
        form = _form(rotated, in_place) if (rotated := _rotated_by(function)) else None
        named, generated = on_x(function) if form is None else on_q(function, form)
        generated |= {
            "dtypes": read.dtype_set("dtypes", dtypes),
            "side_dtypes": read.dtype_set("table_dtypes", table_dtypes),
            "head_dims": read.ranges("head_dims", head_dims),
            "deterministic": bool(deterministic),
            "align": read.alignment(align),
            "where": conditions,
            "pairings": _pairings(pairing, named),
        }
        declaration = Declaration(
            "rope" if form is None else "rope-qk",
            framework,
            declared_device(framework, device),
            named,
            generated,
            supports,
            tuple(launches.values()),
            order,
            backward,
            _backward_parameters(backward, form, named) if form and callable(backward) else (),
            form=form,
        )
        return Kernel(function, declaration)

    return declare
