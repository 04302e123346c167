"""Holds an export against the oracles. Each function returns one line for each disagreement."""

import math
from collections.abc import Mapping

import numpy as np

from oracles.arrays import Array, Flags, Reals
from oracles.attention import attend
from oracles.exports import Export, judged_problem
from oracles.rope import Fusion, rotate, rotate_exactly
from oracles.slack import attention_slack
from oracles.storage import Storage

ROPE_RESULTS: dict[str, Fusion] = {"out": "sine", "out_unfused": "none", "out_cos_fused": "cosine"}


def _misfit(name: str, exported: Array | None, ours: Array) -> list[str]:
    if exported is None:
        return [f"{name} is missing"]
    if (exported.shape, exported.dtype) != (ours.shape, ours.dtype):
        return [f"{name} is {exported.dtype} {exported.shape}, not {ours.dtype} {ours.shape}"]
    return []


def _first_wrong(name: str, exported: Array, ours: Array, right: Flags) -> list[str]:
    if right.all():
        return []
    at = tuple(np.argwhere(~right)[0].tolist())
    count = np.count_nonzero(~right)
    return [f"{name}{list(at)} is {float(exported[at])!r}, not {float(ours[at])!r} ({count} differ)"]


def beyond_slack(
    exported: Mapping[str, Array], ours: Mapping[str, Reals], slack: Mapping[str, Reals]
) -> list[str]:
    lines = []
    for name, values in ours.items():
        if misfit := _misfit(name, exported.get(name), values):
            lines += misfit
            continue
        # Equal infinities agree. NaN agrees with nothing.
        with np.errstate(invalid="ignore"):
            right = (exported[name] == values) | (np.abs(exported[name] - values) <= slack[name])
        lines += _first_wrong(name, exported[name], values, right)
    return lines


def other_bits(name: str, exported: Array | None, ours: Array) -> list[str]:
    misfit = _misfit(name, exported, ours)
    if exported is None or misfit:
        return misfit
    bits = f"u{ours.itemsize}"
    both_nan = np.isnan(exported) & np.isnan(ours)  # a NaN's payload is not specified
    return _first_wrong(name, exported, ours, (exported.view(bits) == ours.view(bits)) | both_nan)


def _option_disagreements(export: Export) -> list[str]:
    """Kernels get the scale and the softcap as float32."""
    case, lines = export.case, []
    wanted = {"scale": case.get("scale", 1 / math.sqrt(case["head_dim"])), "softcap": case.get("softcap")}
    for name, exported in (("scale", export.scale), ("softcap", export.softcap)):
        if exported != (None if wanted[name] is None else float(np.float32(wanted[name]))):
            lines.append(f"{name} is {exported}, not {wanted[name]} in float32")
    return lines


def _list_disagreements(export: Export) -> list[str]:
    stored = export.stored
    if "page_table" not in stored:
        return []
    lists = Storage(stored).page_lists(appends=export.case.get("appends", False))
    # kv_indices may be longer than the pages in use need.
    return [
        f"{name} does not follow from the page table"
        for name, ours in lists.items()
        if not np.array_equal(stored.get(name, ours[:0])[: len(ours)], ours)
    ]


def _attention_disagreements(export: Export) -> list[str]:
    problem, tensors = judged_problem(export), export.tensors
    lines = _option_disagreements(export) + _list_disagreements(export)
    for name in ("do", "dlse"):
        if "rows" in tensors and name in tensors and np.delete(tensors[name], tensors["rows"], axis=2).any():
            lines.append(f"{name} is not zero outside the sampled rows, so dk and dv depend on other rows")
    ours = attend(problem)
    ours["lse"] = np.where(problem.is_query, ours["lse"], 0)  # as the export has past a sequence's end
    return lines + beyond_slack(tensors, ours, attention_slack(problem))


def _rope_disagreements(export: Export) -> list[str]:
    tensors = export.tensors
    inputs = tensors["x"], tensors["cos"], tensors["sin"]
    rounding, pairing = export.case.get("rounding", "bf16-ordered"), export.case.get("pairing", "split")
    if rounding == "any":
        exact = rotate_exactly(*inputs, pairing=pairing)
        return beyond_slack(tensors, {"out": exact}, {"out": np.zeros_like(exact)})

    # A product that must be rounded to a narrower type cannot be fused.
    cosine_may_fuse = rounding == "single" or tensors["x"].dtype == np.float32
    lines = []
    for name, fusion in ROPE_RESULTS.items():
        if fusion != "cosine" or cosine_may_fuse:
            ours = rotate(*inputs, rounding=rounding, pairing=pairing, fusion=fusion)
            lines += other_bits(name, tensors.get(name), ours)
        elif name in tensors:
            lines.append(f"{name} is allowed, though the cosine product must be rounded")
    return lines


def disagreements(export: Export) -> list[str]:
    return _rope_disagreements(export) if export.case["op"] == "rope" else _attention_disagreements(export)
