"""What came of judging one call."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from attncheck import _core

# A few elements of any large tensor happen to be too ill-conditioned to judge.
NOTABLE_SHARE = 0.01


@dataclass
class JudgedCall:
    """The numbers of one call. docs/bad-layer.md describes each."""

    passed: bool | None  # None if it could not be judged
    diagnosis: str = ""
    cause: str = ""
    error_over_bound: float = math.nan
    errors: dict[str, float] = field(default_factory=dict)
    relative_errors: dict[str, float] = field(default_factory=dict)
    unjudged: dict[str, float] = field(default_factory=dict)
    judged_share: float = 0.0
    description: str = ""
    op: str = "attention"
    name: str = ""
    function: str = ""
    file: Path | None = None
    sequences: list[int] = field(default_factory=list)  # of a serving call that failed: those that are saved
    verdict: _core.Verdict | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "verdict": None}

    def add_line(self, line: str) -> None:
        self.diagnosis = f"{self.diagnosis}\n{line}".strip()

    def notable_gaps(self) -> str:
        """Such as "3% of out, 2% of dq"."""
        return ", ".join(
            f"{share:.0%} of {name}" for name, share in self.unjudged.items() if share >= NOTABLE_SHARE
        )


class WrongResult(AssertionError):
    """An element lies outside its bound. `result` has the numbers."""

    def __init__(self, result: JudgedCall) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return self.result.diagnosis


def judged_call(verdict: _core.Verdict, outputs: Iterable[str], description: str = "") -> JudgedCall:
    """With no diagnosis yet."""
    ratios, relative, unjudged = verdict.error_over_bound, verdict.relative_error, verdict.unjudged
    # NaN and a bound of 0 leave no ratio.
    errors = {
        name: math.inf if relative[name] > 2 or (relative[name] > 0 and ratios[name] <= 1) else ratios[name]
        for name in outputs
    }
    return JudgedCall(
        passed={"pass": True, "fail": False}.get(verdict.outcome),
        cause=verdict.cause,
        error_over_bound=max(errors.values()),
        errors=errors,
        relative_errors={name: relative[name] for name in errors},
        unjudged={name: unjudged[name] for name in errors},
        judged_share=verdict.judged_share,
        description=description,
        verdict=verdict,
    )


def together(parts: Sequence[JudgedCall], weights: Sequence[int]) -> JudgedCall:
    """Of a call none of whose parts failed."""

    def mean(values: Iterable[float]) -> float:
        return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)

    names = {name: None for part in parts for name in part.errors}
    is_judged = mean(part.passed is None for part in parts) < 0.5
    return replace(
        next(part for part in parts if bool(part.passed) == is_judged),
        error_over_bound=max(part.error_over_bound for part in parts),
        errors={name: max(part.errors.get(name, 0) for part in parts) for name in names},
        relative_errors={name: max(part.relative_errors.get(name, 0) for part in parts) for name in names},
        unjudged={name: mean(part.unjudged.get(name, 1) for part in parts) for name in names},
        judged_share=mean(part.judged_share for part in parts),
    )
