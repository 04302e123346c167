"""The table that a watch prints, and its report."""

import collections
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from attncheck import _core
from attncheck._judged import JudgedCall

NOTHING_SEEN = (
    "attncheck.watch() saw no call of a decorated kernel, of scaled_dot_product_attention or of "
    "transformers' attention functions. Put @attncheck.attention on the function that the model calls."
)
_FORMAT_VERSION = 1
_MOST_FAILURES_SHOWN, _MOST_NAMES = 4, 3
_OWN_PAGE = '<header><p class="product">attncheck</p>'


@dataclass
class _Layer:
    name: str
    function: str
    calls: list[JudgedCall] = field(default_factory=list)

    def count(self, passed: bool | None) -> int:
        return sum(call.passed is passed for call in self.calls)

    @property
    def worst(self) -> float | None:
        return max((call.error_over_bound for call in self.calls if call.passed is not None), default=None)

    @property
    def state(self) -> str:
        if failed := self.count(False):
            return "FAIL" if failed == len(self.calls) else f"FAIL in {failed}"
        if unjudged := self.count(None):
            return "not judged" if unjudged == len(self.calls) else f"{unjudged} not judged"
        return (
            "pass, with gradients"
            if any(len(call.errors.keys() & {"dq", "dk", "dv"}) for call in self.calls)
            else "pass"
        )


def _layers(calls: Sequence[JudgedCall]) -> list[_Layer]:
    layers: dict[tuple[str, str], _Layer] = {}
    for call in calls:
        layers.setdefault((call.name, call.function), _Layer(call.name, call.function)).calls.append(call)
    return list(layers.values())


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _verdict(calls: Sequence[JudgedCall], finished: bool) -> str:
    if any(call.passed is False for call in calls):
        return "FAIL"
    if not finished:
        return "NOT FINISHED"
    return "PASS" if calls and all(call.passed for call in calls) else "TOO LITTLE WAS JUDGED"


def _summary(calls: Sequence[JudgedCall]) -> str:
    counts = collections.Counter(call.passed for call in calls)
    parts = f"{counts[True]:,} passed, {counts[False]:,} failed, {counts[None]:,} not judged"
    return f"{_counted(len(calls), 'call')}: {parts}"


def _first_failures(layers: Sequence[_Layer]) -> list[tuple[str, JudgedCall]]:
    failing = (next((call for call in layer.calls if call.passed is False), None) for layer in layers)
    return [
        (f"{call.name}, {call.function}: {call.description}", call) for call in failing if call is not None
    ]


def _gaps(calls: Sequence[JudgedCall]) -> list[str]:
    """What was not judged."""
    by_reason: dict[str, list[str]] = {}
    for call in calls:
        if call.passed is None:
            by_reason.setdefault(" ".join(call.diagnosis.split()), []).append(call.name)
    lines = []
    for reason, names in by_reason.items():
        layers = list(dict.fromkeys(names))
        more = f" and {len(layers) - _MOST_NAMES} more" if len(layers) > _MOST_NAMES else ""
        lines.append(
            f"Not judged: {_counted(len(names), 'call')} in {', '.join(layers[:_MOST_NAMES])}{more}: {reason}"
        )
    passed = [call for call in calls if call.passed]
    if shares := [call.judged_share for call in passed if call.judged_share < 1]:
        share = sum(shares) / len(shares)
        lines.append(f"In {_counted(len(shares), 'large call')}, {share:.1%} of the rows were judged.")
    if partial := [call for call in passed if call.notable_gaps()]:
        worst = max(partial, key=lambda call: max(call.unjudged.values()))
        lines.append(
            f"In {_counted(len(partial), 'call')} that passed, a part was not judged: "
            f"at most {worst.notable_gaps()}, in {worst.name}."
        )
    return lines if calls else [NOTHING_SEEN]


def of_own_rope(calls: Sequence[JudgedCall]) -> list[str]:
    lines = []
    if passed := sum(call.passed is True for call in calls):
        count = _counted(passed, "call")
        lines.append(f"The model's own RoPE passed in {count}.")
    if reasons := [call.diagnosis for call in calls if call.passed is None]:
        lines.append(f"The model's own RoPE was not judged in {_counted(len(reasons), 'call')}: {reasons[0]}")
    return lines


def _table(layers: Sequence[_Layer]) -> list[str]:
    ranked = sorted(layers, key=lambda layer: -math.inf if layer.worst is None else layer.worst, reverse=True)
    rows = [("layer", "function", "calls", "error/bound", "")] + [
        (
            _printable(layer.name),
            _printable(layer.function),
            f"{len(layer.calls):,}",
            "-" if layer.worst is None else f"{layer.worst:.3g}",
            layer.state,
        )
        for layer in ranked
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(5)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>><", widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def text(calls: Sequence[JudgedCall], notes: Sequence[str], finished: bool) -> str:
    layers = _layers(calls)
    lines = [*_table(layers), ""] if layers else []
    failures = _first_failures(layers)
    for title, call in failures[:_MOST_FAILURES_SHOWN]:
        lines += [f"FAIL  {title}", *(f"  {line}" for line in call.diagnosis.splitlines()), ""]
    lines.append(f"{_verdict(calls, finished)}  {_summary(calls)}")
    if len(failures) > _MOST_FAILURES_SHOWN:
        lines.append(
            f"  {len(failures)} layers failed; the first {_MOST_FAILURES_SHOWN} are explained above."
        )
    lines += [f"  {line}" for line in (*_gaps(calls), *notes)]
    return "\n".join(map(_printable, lines))


def prepare_folder(folder: Path) -> None:
    """Before the model runs, so that an earlier pass cannot stand for this run."""
    page = folder / "index.html"
    is_foreign = page.exists() and _OWN_PAGE not in page.read_text(errors="replace")
    if is_foreign or (folder / "report.json").exists():
        raise FileExistsError(
            f"a report in {folder} would replace {page}, which no watch wrote: name another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for own in (page, folder / "watch.json"):
        own.unlink(missing_ok=True)


def _plain(value: object) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def write(folder: Path, calls: Sequence[JudgedCall], notes: Sequence[str], finished: bool) -> None:
    layers, verdict, lines = _layers(calls), _verdict(calls, finished), [*_gaps(calls), *notes]
    names = [entry.name for entry in fields(JudgedCall) if entry.name != "verdict"]
    data = {
        "version": _FORMAT_VERSION,
        "attncheck": _core.__version__,
        "verdict": verdict,
        "notes": lines,
        "calls": [{name: _plain(getattr(call, name)) for name in names} for call in calls],
    }
    (folder / "watch.json").write_text(json.dumps(data, indent=2) + "\n")
    page = _core.watch_page(
        verdict,
        _summary(calls),
        [
            (
                _printable(f"{layer.name}, {layer.function}"),
                layer.calls[0].op,
                len(layer.calls),
                layer.count(False),
                layer.count(None),
                layer.worst,
            )
            for layer in layers
        ],
        [
            (_printable(title), [_printable(line) for line in call.diagnosis.splitlines()], call.verdict)
            for title, call in _first_failures(layers)
        ],
        [_printable(line) for line in lines],
    )
    (folder / "index.html").write_text(page, encoding="utf-8")
