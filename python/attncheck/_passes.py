"""Calls a kernel's forward and backward functions, and checks the form of what they return."""

from collections.abc import Mapping, Sequence
from typing import Any

from attncheck._frameworks import Framework, Pullback, Tensor
from attncheck._kernel import Function, Kernel
from attncheck._spelling import DTYPES, dtype_name


class BadResult(Exception):
    """The kernel returned something that cannot be judged. The text says how to mend it."""


def kind_of(value: object) -> str:
    kind = type(value)
    return "None" if value is None else f"a {kind.__module__}.{kind.__name__}".replace("builtins.", "")


class Passes:
    def __init__(self, kernel: Kernel, framework: Framework) -> None:
        self._kernel = kernel
        self._declared = kernel.declaration
        self._framework = framework
        self._inputs: Sequence[Tensor] = ()
        self._leaves: dict[str, Tensor] = {}  # what backward is to give gradients of
        self._pullback: Pullback | None = None

    def forward(
        self, inputs: Sequence[Tensor], features: Mapping[str, Any], gradients: Sequence[str]
    ) -> tuple[Tensor, Tensor | None]:
        """`features` holds a value for each of the function's parameters, and `gradients` names those
        that backward is to take or give. Returns out and LSE."""
        backward = self._declared.backward if gradients else False
        if callable(backward) and "return_lse" in features:
            features = {**features, "return_lse": True}

        extras = [name for name in self._declared.differentiated if f"d{name}" in gradients]
        self._leaves = dict(zip("qkv", inputs, strict=True)) | {name: features[name] for name in extras}

        def run(*tensors: Tensor) -> tuple[Tensor, Tensor | None]:
            given = {**features, **dict(zip(extras, tensors[3:], strict=True))}
            return self._split(self._kernel.function(*tensors[:3], **given), tensors, given)

        self._inputs, self._pullback = inputs, None
        if backward is True:
            (out, lse), self._pullback = self._framework.differentiate(
                run, list(self._leaves.values()), through_lse="dlse" in gradients
            )
        else:
            out, lse = self._framework.call(lambda: run(*self._leaves.values()))
        self._require_device("out", out)
        self._require_device("lse", lse)
        if callable(backward):
            self._pullback = self._own_pullback(backward, features, out, lse)
        return out, lse

    def backward(self, incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
        assert self._pullback is not None
        pullback, self._pullback = self._pullback, None
        gradients = pullback(incoming["do"], incoming.get("dlse"))
        is_own = callable(self._declared.backward)
        names = [*"qkv", *self._declared.differentiated] if is_own else list(self._leaves)
        if not isinstance(gradients, tuple | list) or len(gradients) != len(names):
            advice = (
                ", or leave out the last ones with `gradients=()`" if self._declared.differentiated else ""
            )
            wanted = ", ".join(f"d{name}" for name in names)
            raise BadResult(f"the backward function returned {kind_of(gradients)}: return ({wanted}){advice}")
        if self._declared.backward is True and all(gradient is None for gradient in gradients):
            raise BadResult(
                "autograd cannot get from the result to q, k and v: give `backward` a function, or omit it"
            )
        named = {
            f"d{name}": gradient
            for name, gradient in zip(names, gradients, strict=True)
            if name in self._leaves
        }
        for (name, gradient), like in zip(named.items(), self._leaves.values(), strict=True):
            self._require(name, gradient, like.shape, like.dtype)
            self._require_device(name, gradient)
        return named

    def _own_pullback(
        self, backward: Function, features: Mapping[str, Any], out: Tensor, lse: Tensor | None
    ) -> Pullback:
        def pullback(d_out: Tensor, d_lse: Tensor | None) -> Any:
            offered = {**features, "features": features, "dlse": d_lse}
            keywords = {name: offered[name] for name in self._declared.backward_parameters}
            return self._framework.call(lambda: backward(d_out, *self._inputs, out, lse, **keywords))

        return pullback

    def _split(
        self, result: Any, inputs: Sequence[Tensor], features: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = result, None
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if features.get("return_lse"):
            if not is_pair:
                raise BadResult(
                    f"return_lse is true, but the kernel returned {kind_of(result)}: return (out, lse)"
                )
            out, lse = result
            sizes = inputs[0].shape
            tokens_first = self._declared.layout == "bshd" or "cu_seqlens_q" in features
            heads, rows = (sizes[-2], sizes[-3]) if tokens_first else sizes[1:3]
            self._require("lse", lse, (*sizes[:-3], heads, rows), "fp32")
        elif isinstance(result, tuple | list):
            raise BadResult(
                f"the kernel returned {kind_of(result)}: return out alone, and (out, lse) only when the"
                " parameter return_lse is true"
            )
        if out is None:
            out = features.get("out")
        is_quantised = dtype_name(inputs[0].dtype) not in DTYPES
        channels = inputs[0 if self._declared.op == "rope" else 2].shape[-1]
        self._require(
            "out",
            out,
            (*inputs[0].shape[:-1], channels),
            self._declared.out_dtype if is_quantised else inputs[0].dtype,
        )
        return out, lse

    def _require(self, name: str, result: Any, shape: Sequence[int], dtype: object) -> None:
        if not isinstance(result, self._framework.tensor_type):
            raise BadResult(
                f"the kernel returned {kind_of(result)} for {name}: return a tensor of the declared"
                f" framework, {self._declared.framework!r}"
            )
        tensor: Tensor = result
        if tuple(tensor.shape) != tuple(shape):
            order = "[B, T, H * D]" if self._declared.op == "rope" else f"layout={self._declared.layout!r}"
            if name == "lse":
                order = "[B, H, Sq]" if len(shape) == 3 else "[H, T]"
            elif len(shape) == 3 and self._declared.op == "attention":
                order = "[T, H, D]"
            raise BadResult(f"{name} has the shape {list(tensor.shape)}: return {list(shape)} ({order})")
        if dtype_name(tensor.dtype) != dtype_name(dtype):
            raise BadResult(
                f"{name} has the dtype {tensor.dtype}: convert it to {dtype_name(dtype)} ({dtype})"
            )

    def _require_device(self, name: str, result: Tensor | None) -> None:
        if result is not None and (device := self._framework.misplaced(result)):
            raise BadResult(f"{name} is on the device {device}: leave it on the device of the inputs")
