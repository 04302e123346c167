"""Replacements for `assert_close` on tensors that you already have."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from attncheck import _core
from attncheck._calls import OPERANDS, attention_call
from attncheck._host import Tensor
from attncheck._judged import JudgedCall, WrongResult, judged_call
from attncheck._saving import PathLike, save_call
from attncheck._spelling import DTYPES, dtype_name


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


def _require_results(arguments: Mapping[str, Any]) -> None:
    __tracebackhide__ = True
    given = {name: arguments[name] for name in OPERANDS if name in arguments}
    for name, tensor in given.items():
        if tensor is None and OPERANDS[name].is_output:
            raise AssertionError(
                f"{name} is None, so it was never computed. To leave it unjudged, leave out the argument"
            )
    given = {name: tensor for name, tensor in given.items() if tensor is not None}
    backward = [OPERANDS[name] for name in given if OPERANDS[name].in_backward]
    if backward and not ("do" in given and any(operand.is_output for operand in backward)):
        raise TypeError("to judge gradients, give `do` and at least one of `dq`, `dk` and `dv`")
    for operand in backward:
        if operand.is_output and operand.name[1:] not in given:
            raise TypeError(f"to judge {operand.name}, give `{operand.name[1:]}` too")


def _raise_unless_passed(result: JudgedCall, if_unjudged: str, stacklevel: int) -> JudgedCall:
    __tracebackhide__ = True
    if result.passed is None:
        raise AssertionError(result.diagnosis)
    if not result.passed:
        raise WrongResult(result)
    if gaps := result.notable_gaps():
        message = f"attncheck cannot judge {gaps}: zeros would pass there. {if_unjudged}"
        warnings.warn(message, InconclusiveWarning, stacklevel=stacklevel + 1)
    return result


def _conclude(
    verdict: _core.Verdict, advice: Iterable[str], if_unjudged: str, outputs: Iterable[str] = ("out",)
) -> JudgedCall:
    __tracebackhide__ = True
    touched = [name for name, share in verdict.unjudged.items() if share or verdict.relative_error[name]]
    result = judged_call(verdict, dict.fromkeys([*outputs, *touched]))
    if result.passed is None:
        result.diagnosis = f"attncheck cannot judge this: {verdict.detail}.\n{if_unjudged}"
    elif not result.passed:
        result.diagnosis = "\n".join([verdict.detail, *verdict.explanation, *advice])
    return _raise_unless_passed(result, if_unjudged, stacklevel=3)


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
    q_lens: Tensor = None,
    cu_seqlens_q: Tensor = None,
    cu_seqlens_k: Tensor = None,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    page_table: Tensor = None,
    kv_indptr: Tensor = None,
    kv_indices: Tensor = None,
    last_page_len: Tensor = None,
    key_indices: Tensor = None,
    k_new: Tensor = None,
    v_new: Tensor = None,
    q_scale: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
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
    v_in_k: bool = False,
    appends: bool = False,
    precision: str | Iterable[str] = (),
    mesh: int = 1,
    save: PathLike | None = None,
) -> JudgedCall:
    """Raises AssertionError unless each element of `out`, and of `lse`, `dq`, `dk` and `dv` if they are
    given, lies within its computed bound, and that bound is narrow enough to judge most of each. The
    tensors may be PyTorch's, JAX's or NumPy's, on any device. Returns the numbers, which the error has as
    its `result`. A call that fails is written to `save`, a .safetensors file or a folder."""
    __tracebackhide__ = True
    arguments = {name: value for name, value in locals().items() if value is not _NOT_GIVEN}
    _require_results(arguments)
    call = attention_call(arguments)
    result = call.judge()
    if result.passed is False and save is not None:
        save_call(call.to_save(result), result, save)
    return _raise_unless_passed(result, call.why_unjudged(), stacklevel=2)
