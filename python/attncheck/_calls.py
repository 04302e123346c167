"""A call of attention with its tensors: reads it from the arguments of `assert_attention`, and judges it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from attncheck import _arguments as read
from attncheck import _core
from attncheck._host import HostTensor, Tensor, host_tensor
from attncheck._judged import JudgedCall, judged_call
from attncheck._spelling import DTYPES, choice

if TYPE_CHECKING:
    from attncheck._served_call import ServedCall

OPERANDS = _core.operands["attention"]
_BY_POSITION = {parameter.operand for parameter in _core.parameters.values() if parameter.uses_positions}
_EMPTY_ROWS = ("zero", "mean", "never")
_NO_CAUSE = "These tensors alone do not tell the cause. Replaying the saved call asks the kernel more."
# In fewer elements no factor is fitted, so a wrong scale would look like a rounding.
_FEWEST_TO_TELL_A_ROUNDING = 16
_LARGEST_REACH = 2**31 - 1
_ONLY_IN_BACKWARD = ("dp", "delta", "partials", "do-scaled")
_ONLY_QUANTISED = ("p-fp8", "p-fp8-unscaled", "fp8-row-sum", "q-fp8", "fp8-sums", "v-scaled")


def declaring(passing: list[str]) -> list[str]:
    return [f"It passes with {' or '.join(passing)}; declare that if it is meant."] if passing else []


def _as_operand(name: str, tensor: Tensor, copy: bool) -> HostTensor:
    operand, held = OPERANDS[name], host_tensor(tensor, copy)
    if operand.dtype == "bool" and held.format != "bool":
        raise TypeError("mask must be boolean, with True for visible; pass an additive mask as `bias`")
    if operand.dtype == "int32":
        if held.values.dtype.kind not in "iub" and held.values.size:
            raise TypeError(f"{name} must hold integers, not {held.values.dtype}")
        return held.as_type("int32")
    is_widened = operand.dtype == "fp32" or (operand.dtype is None and held.format not in DTYPES)
    return held.as_type("float32") if is_widened and not operand.follows_layout else held


@dataclass(frozen=True)
class AttentionCall:
    options: Mapping[str, Any]  # by the names of a case's fields
    tensors: Mapping[str, HostTensor]
    precision: int = 0  # as bits
    empty_rows: str = "zero"
    lse_base: str = "e"

    def with_tensors(self, tensors: Mapping[str, Tensor], copy: bool = False) -> "AttentionCall":
        added = {name: _as_operand(name, tensor, copy) for name, tensor in tensors.items()}
        return replace(self, tensors={**self.tensors, **added})

    def with_option(self, name: str, value: object) -> "AttentionCall":
        return replace(self, options={**self.options, name: value})

    def allowing(self, precision: int) -> "AttentionCall":
        return replace(self, precision=self.precision | precision)

    def in_type_of_results(self) -> "AttentionCall":
        """As autocast hands the tensors to a kernel."""
        dtype = self.tensors["out"].values.dtype
        return replace(
            self,
            tensors={
                name: tensor.as_type(dtype) if OPERANDS[name].follows_layout else tensor
                for name, tensor in self.tensors.items()
            },
        )

    def notes(self) -> dict[str, Any]:
        """The conventions that it is judged by."""
        names = [name for n, name in enumerate(read.PRECISIONS) if self.precision >> n & 1]
        return {"precision": names, "empty_rows": self.empty_rows, "lse_base": self.lse_base}

    def to_save(self, result: JudgedCall) -> "AttentionCall":
        return self

    def _require_one_type(self) -> None:
        # Quantised tensors come as their real values, in float32.
        like = "out" if "q_dtype" in self.options else "q"
        real = {"q": "q_dtype" in self.options, **dict.fromkeys("kv", "kv_dtype" in self.options)}
        first = self.tensors[like].format
        if first not in DTYPES:
            raise TypeError(f"q must be a tensor of bfloat16, float16 or float32, not {first}")
        for name, tensor in self.tensors.items():
            is_like_q = OPERANDS[name].follows_layout and OPERANDS[name].dtype is None and not real.get(name)
            if is_like_q and tensor.format != first:
                raise TypeError(
                    f"{name} is {tensor.format}, but {like} is {first}: pass both as the kernel had them"
                )

    def _verdict(self, sample: bool, depth: _core.Depth = _core.Depth.VERDICT) -> _core.CallVerdict:
        conventions = {
            "precision": self.precision,
            "empty_rows": _EMPTY_ROWS.index(self.empty_rows),
            "lse_base_2": self.lse_base == "2",
        }
        tensors = {name: tensor.for_core() for name, tensor in self.tensors.items()}
        return _core.judge_call(dict(self.options), tensors, conventions, sample, depth)

    def passes(self, sample: bool) -> bool:
        """Most trials fail, and a sample of a large call's rows shows that as well."""
        return all(self._verdict(some).verdict.outcome == "pass" for some in dict.fromkeys([True, sample]))

    def judge(self, sample: bool = False, explain: bool = True) -> JudgedCall:
        """With `sample`, a large call is judged in part."""
        self._require_one_type()
        seen = self._verdict(sample, _core.Depth.CAUSE if explain else _core.Depth.LOCATION)
        verdict = seen.verdict
        result = judged_call(verdict, seen.judged, seen.description)
        result.unjudged |= {
            name: 1.0 for name in self.tensors if OPERANDS[name].is_output and name not in seen.judged
        }
        if result.passed is None:
            result.diagnosis = f"attncheck cannot judge this: {verdict.detail}.\n{self.why_unjudged()}"
        elif not result.passed:
            causes = self._causes(verdict, sample) if explain else []
            result.diagnosis = "\n".join([verdict.detail, verdict.explanation[0], *causes])
        return result

    def _other_conventions(self) -> Iterator[tuple[str, "AttentionCall"]]:
        options, tensors = self.options, self.tensors
        windowed = (options["window_left"], options["window_right"]) != (None, None)
        tokens = 1 if options["layout"] == "bshd" else 2
        differ = tensors["q"].values.shape[tokens] != tensors["k"].values.shape[tokens]
        is_ragged = bool(tensors.keys() & {"q_lens", "kv_lens"})
        is_dense = {options.get("q_storage"), options.get("kv_storage")} <= {None, "dense"}
        alignments = {"top-left": True, "bottom-right": differ and is_dense, "per-sequence": is_ragged}
        if options["causal"] or windowed or tensors.keys() & _BY_POSITION:
            for other, may_differ in alignments.items():
                if may_differ and other != options["causal_align"]:
                    yield f'causal_align="{other}"', self.with_option("causal_align", other)
        if self.empty_rows == "zero" and (windowed or differ or tensors.keys() - {"q", "k", "v", "out"}):
            yield 'empty_rows="mean"', replace(self, empty_rows="mean")
        if "lse" in tensors and self.lse_base == "e":
            yield "lse_base=2", replace(self, lse_base="2")
        for name, (operand, _) in _core.feature_conventions.items():
            if operand in tensors:
                yield f"{name}={not options[name]}", self.with_option(name, not options[name])

    def _causes(self, verdict: _core.Verdict, sample: bool) -> list[str]:
        """They follow the error's location. A coarser precision comes last, since it can fit a bug too."""
        conventions = [text for text, call in self._other_conventions() if call.passes(sample)]
        if conventions:
            return [*verdict.without_remedies[1:2], *declaring(conventions)]
        return verdict.explanation[1:] or self._looser_precisions(sample) or [_NO_CAUSE]

    def _looser_precisions(self, sample: bool) -> list[str]:
        if self.tensors["out"].values.size < _FEWEST_TO_TELL_A_ROUNDING:
            return []
        moot = {"tf32"} if self.tensors["out"].format != "fp32" else set()
        moot.update(() if "kv_dtype" in self.options else _ONLY_QUANTISED)
        moot.update(() if "do" in self.tensors else _ONLY_IN_BACKWARD)
        bits = {name: 1 << n for n, name in enumerate(read.PRECISIONS) if name not in moot}
        # One trial rules them all out for most bugs.
        loosest = self.allowing(sum(bits.values()))
        if loosest._verdict(sample).verdict.outcome == "fail":
            return []
        bits = {
            name: bit
            for name, bit in bits.items()
            if not self.precision & bit and self.allowing(bit).passes(sample)
        }
        if not bits:
            return []
        return [
            *declaring([f'precision={{"{name}"}}' for name in bits]),
            "Declare only a rounding that the kernel really makes: "
            + _core.untested_under(sum(bits.values())),
        ]

    def why_unjudged(self) -> str:
        reasons = ["Rounding may leave little of a result where scores are huge or sums cancel."]
        if "bias" in self.tensors:
            reasons.append(
                "A query whose keys all have a huge negative bias has no meaning in float32: "
                "hide them with -inf, or make its `do` zero."
            )
        return " ".join([*reasons, _core.untested_under(self.precision)]).strip()


def attention_call(arguments: Mapping[str, Any], copy: bool = False) -> "AttentionCall | ServedCall":
    """An argument that is left out has its default. With `copy`, the tensors may change afterwards."""
    # Not at the top: it needs NumPy, which a kernel's file may want to set up first.
    from attncheck._served_call import is_served, served_call

    return served_call(arguments, copy) if is_served(arguments) else dense_call(arguments, copy)


def dense_call(arguments: Mapping[str, Any], copy: bool = False) -> AttentionCall:
    get = arguments.get
    if get("prefix") and not get("causal"):
        raise ValueError("prefix needs causal=True")
    left, right = get("window") or (None, None)
    if min(left or 0, right or 0) < 0:
        raise ValueError("a window's sides start at 0; None is an open side")
    options = {
        "layout": choice("layout", get("layout", "bhsd"), ("bhsd", "bshd")),
        "scale": None if get("scale") is None else float(arguments["scale"]),
        "softcap": None if get("softcap") is None else float(arguments["softcap"]),
        "causal": bool(get("causal")),
        "causal_align": choice("causal_align", get("causal_align", "top-left"), read.ALIGNMENTS),
        "prefix": min(int(get("prefix") or 0), _LARGEST_REACH),
        "window_left": None if left is None else min(int(left), _LARGEST_REACH),
        "window_right": None if right is None else min(int(right), _LARGEST_REACH),
        **{name: bool(get(name, True)) for name in _core.feature_conventions},
        "mesh": max(1, int(get("mesh", 1))),
    }
    tensors = {
        name: get(name)
        for name in OPERANDS
        if get(name) is not None or (name in arguments and name in ("q", "k", "v"))
    }
    if get("segments") is not None:
        tensors = {"q_segments": get("segments"), "kv_segments": get("segments"), **tensors}
    call = AttentionCall(
        options,
        {},
        read.bit_set("precision", get("precision", ()), read.PRECISIONS),
        choice("empty_rows", get("empty_rows", "zero"), _EMPTY_ROWS),
        "2" if read.is_base_2(get("lse_base", "e")) else "e",
    )
    return call.with_tensors(tensors, copy)
