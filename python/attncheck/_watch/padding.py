"""A model never reads what attention gives its padding, so any convention will do there."""

from dataclasses import dataclass, replace

from attncheck._calls import AttentionCall
from attncheck._judged import JudgedCall

# Such a bias leaves float32 nothing of a score.
_HIDING = -1e30


@dataclass(frozen=True)
class PaddedCall(AttentionCall):
    @classmethod
    def of(cls, call: AttentionCall) -> "PaddedCall":
        return cls(**vars(call))

    def _share_of_padding(self) -> float:
        """Of the queries: those whose keys all have the lowest number as their bias."""
        if "bias" not in self.tensors:
            return 0
        bias = self.tensors["bias"].values
        lowest = -65504 if bias.dtype.name == "float16" else _HIDING
        return float((bias.max(-1).astype("float32") <= lowest).mean())

    def judge(self, sample: bool = False, explain: bool = True) -> JudgedCall:
        result = super().judge(sample, explain=False)
        if result.passed is False:
            other = replace(self, empty_rows="mean")
            if self.empty_rows == "zero" and self.tensors.keys() & {"mask", "bias"} and other.passes(sample):
                return other.judge(sample)
            return super().judge(sample) if explain else result
        padding = self._share_of_padding() if result.passed is None else 0
        if padding > 0 and all(share < (1 + padding) / 2 for share in result.unjudged.values()):
            result.passed, result.diagnosis = True, ""
        return result
