"""`@merge`. docs/merging.md describes each argument."""

from collections.abc import Callable, Iterable
from typing import Any

from attncheck import _arguments as read
from attncheck import _parameters
from attncheck._arguments import Sizes, Strided, Where
from attncheck._decorators import FRAMEWORKS, Decorator, declared_device, forgiving, shared_items
from attncheck._kernel import Case, Declaration, Form, Function, Kernel
from attncheck._spelling import choice

_FORM = Form(inputs=("out_a", "lse_a", "out_b", "lse_b"), results=("out", "lse"), is_packed=True)


@forgiving
def merge(
    framework: str = "torch",
    *,
    device: object = None,
    dtypes: object = ("bf16",),
    head_dims: Sizes | None = None,
    lse_base: str | float = "e",
    empty_lse: str | float = "-inf",
    unused_keys: str = "finite",
    rounding: str = "single",
    strided: Strided = False,
    align: int | None = None,
    deterministic: bool = False,
    where: Where = (),
    supports: Callable[[Case], object] | None = None,
    compiles_on: Iterable[str] | None = None,
    configs: Iterable[Any] | None = None,
) -> Decorator:
    """Declares `f(out_a, lse_a, out_b, lse_b) -> (out, lse)` to merge two partial results of attention, with
    each out as [T, H, D] and each LSE as [H, T]."""
    framework = choice("framework", framework, FRAMEWORKS)
    launches, conditions = read.named_configs(configs), read.declared_conditions(where)
    marks = ("any", "-inf", "+inf")
    mark = choice("empty_lse", "+inf" if str(empty_lse) in ("inf", "any") else empty_lse, marks)

    def declare(function: Function) -> Kernel:
        named = _parameters.named_by(function, _FORM.inputs, ("config",))
        generated = {
            **shared_items(framework, named, ("out_a", "out_b"), strided, compiles_on, launches),
            "dtypes": read.dtype_set("dtypes", dtypes),
            "head_dims": read.ranges("head_dims", head_dims),
            "deterministic": bool(deterministic),
            "align": read.alignment(align),
            "where": conditions,
            "lse_base": int(read.is_base_2(lse_base)),
            "empty_lse": marks.index(mark),
            "nan_when_empty": choice("unused_keys", unused_keys, ("finite", "any")) == "any",
            "roundings": read.bit_set(
                "rounding", choice("rounding", rounding, ("single", "any")), read.ROUNDINGS
            ),
        }
        declaration = Declaration(
            "merge",
            framework,
            declared_device(framework, device),
            named,
            generated,
            supports,
            tuple(launches.values()),
            layout="bshd",
            form=_FORM,
        )
        return Kernel(function, declaration)

    return declare
