"""A call of RoPE with its tensors, judged some tokens at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attncheck import _core
from attncheck._host import HostTensor, Tensor, host_tensor, picked_from
from attncheck._judged import JudgedCall, judged_call, together
from attncheck._operations import rope_asserts
from attncheck._operations.rope import X_ROUNDINGS
from attncheck._watch.reading import CannotJudge

_ELEMENTS_IN_PART = 1 << 21
_OUTPUTS = ("out", "q_out", "k_out", "dq", "dk")
_ANGLES = ("cos", "sin", "positions")


@dataclass(frozen=True)
class RopeCall:
    tensors: Mapping[str, HostTensor]  # x or q, and so on; each table has a row for each token
    options: Mapping[str, Any]  # as assert_rope takes them

    def with_tensors(self, tensors: Mapping[str, Tensor], copy: bool = False) -> "RopeCall":
        added = {name: host_tensor(tensor, copy) for name, tensor in tensors.items()}
        return replace(self, tensors={**self.tensors, **added})

    def allowing(self, precision: int) -> "RopeCall":
        return self

    def in_type_of_results(self) -> "RopeCall":
        """Under autocast, float32 tables widen the results, and autograd narrows the gradients again."""
        dtype = self.tensors["out" if "x" in self.tensors else "q_out"].values.dtype
        tensors = {
            name: tensor.as_type(dtype) if name in ("x", "q", "k") else tensor
            for name, tensor in self.tensors.items()
            if not name.startswith("d") or tensor.values.dtype == dtype
        }
        return replace(self, tensors=tensors)

    def to_save(self, result: JudgedCall) -> None:
        """RoPE fails on any values, so a gate finds the same, and needs no user's data."""

    def _token_axis(self, name: str) -> int:
        if name in _ANGLES:
            return -1 if name == "positions" else -2
        return 1 if "x" in self.tensors or self.options["layout"] == "bshd" else 2

    def _tokens(self, first: int, count: int) -> dict[str, Any]:
        def cut(name: str, values: Any) -> Any:
            before = (slice(None),) * (self._token_axis(name) % values.ndim)
            return values[(*before, slice(first, first + count))]

        part = {name: cut(name, tensor.values) for name, tensor in self.tensors.items()}
        if not all({f"d{name}", f"d{name}_out"} <= part.keys() for name in "qk" if name in part):
            return {name: values for name, values in part.items() if not name.startswith("d")}
        return part

    def _verdict(self, part: Mapping[str, Any], **changed: str) -> _core.Verdict:
        options = {**self.options, **changed}
        if "x" in part:
            return _core.judge_rope(
                rope_asserts._on_x(part["out"], part["x"], part["cos"], part["sin"])
                | rope_asserts._conventions(options["rounding"], options["pairing"], X_ROUNDINGS)
            )

        def each(form: str) -> list[Any] | None:
            return [part[form.format(name)] for name in "qk" if form.format(name) in part] or None

        angles: dict[str, Any] = {name: part.get(name) for name in _ANGLES}
        return rope_asserts.rope_verdict(
            each("{}_out"), each("{}"), do=each("d{}_out"), gradients=each("d{}"), **angles, **options
        )

    def _causes(self, part: Mapping[str, Any]) -> Iterator[str]:
        def fits(tensors: Mapping[str, Any], **changed: str) -> bool:
            return self._verdict(tensors, rounding="any", **changed).outcome == "pass"

        other = "interleaved" if self.options["pairing"] == "split" else "split"
        if fits(part):
            yield f'The results are right but for their rounding, which is not "{self.options["rounding"]}".'
        if fits(part, pairing=other):
            yield f'The channels are paired as under pairing="{other}".'
        if "sin" in part and fits({**part, "sin": -part["sin"]}):
            yield "The pairs turn the wrong way."

    def _description(self) -> str:
        name = "x" if "x" in self.tensors else "q"
        shape = ", ".join(map(str, self.tensors[name].values.shape))
        return f"rope {self.tensors[name].format} {name}=[{shape}] pairing={self.options['pairing']}"

    def judge(self, sample: bool = False, explain: bool = True) -> JudgedCall:
        name = "x" if "x" in self.tensors else "q"
        values = self.tensors[name].values
        tokens = values.shape[self._token_axis(name)]
        if not values.size:
            return JudgedCall(True, error_over_bound=0, judged_share=1, description=self._description())
        count = max(1, _ELEMENTS_IN_PART * tokens // values.size)
        firsts = list(range(0, tokens, count))
        if sample and len(firsts) > 2:
            firsts = [0, tokens - count]
        results = []
        for first in firsts:
            part = self._tokens(first, count)
            verdict = self._verdict(part)
            result = judged_call(verdict, [name for name in _OUTPUTS if name in part], self._description())
            if result.passed is False:
                result.cause = next(self._causes(part), "") if explain else ""
                result.diagnosis = "\n".join([verdict.detail, *verdict.explanation])
                result.add_line(f"These indices count the tokens from token {first}." if first else "")
                result.add_line(result.cause or "A gate on the kernel looks for the cause.")
                return result
            result.diagnosis = "" if result.passed else f"attncheck cannot judge this: {verdict.detail}."
            results.append(result)
        weights = [min(count, tokens - first) for first in firsts]
        return replace(together(results, weights), judged_share=sum(weights) / tokens)


def rope_call(tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> RopeCall:
    """With copies of the tensors, which may be None. Of tables by position, it takes the rows in use."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if "cos" in tensors and "positions" in tensors:
        positions = np.atleast_2d(host_tensor(tensors.pop("positions")).values).astype(np.int64)
        rows = len(tensors["cos"])
        for outside in positions[(positions < 0) | (positions >= rows)][:1]:
            raise CannotJudge(f"it has the position {outside}, but its tables have {rows} rows")
        tensors |= {name: picked_from(tensors[name], (positions,)) for name in ("cos", "sin")}
    elif "cos" not in tensors and "positions" not in tensors:
        tensors["positions"] = np.arange(tensors["q"].shape[1 if options["layout"] == "bshd" else 2])
    return RopeCall({}, options).with_tensors(tensors, copy=True)
