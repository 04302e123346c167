"""Reads the files that `attncheck export` writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from oracles.arrays import Array
from oracles.attention import Problem

# Importing ml_dtypes also teaches NumPy, and so safetensors, the BF16 type.
DTYPES: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}


@dataclass(frozen=True)
class Export:
    case: dict[str, Any]
    tensors: dict[str, Array]
    scale: float | None
    softcap: float | None


def load(path: Path) -> Export:
    with safe_open(path, framework="numpy") as file:
        notes, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    scale, softcap = (float(notes[key]) if key in notes else None for key in ("scale", "softcap"))
    return Export(json.loads(notes["case"]), tensors, scale, softcap)


def whole_problem(export: Export) -> Problem:
    case, tensors = export.case, export.tensors
    if export.scale is None:
        raise ValueError("the export is not of an attention case")

    def optional(name: str, dtype: type) -> Array | None:
        return tensors[name].astype(dtype) if name in tensors else None

    q, k, v = (tensors[name].astype(np.float64) for name in "qkv")
    queries, keys = q.shape[2], k.shape[2]
    return Problem(
        q=q,
        k=k,
        v=v,
        scale=export.scale,
        q_tokens=np.arange(queries),
        kv_tokens=np.arange(keys),
        q_offset=keys - queries if case.get("causal_align") == "bottom-right" else 0,
        d_out=optional("do", np.float64),
        softcap=export.softcap,
        causal=case.get("causal", False),
        prefix=case.get("prefix", 0),
        window_left=case.get("window_left"),
        window_right=case.get("window_right"),
        q_segments=optional("q_segments", np.int64),
        kv_segments=optional("kv_segments", np.int64),
        kv_lens=optional("kv_lens", np.int64),
        mask=optional("mask", np.bool_),
        bias=optional("bias", np.float64),
        alibi_slopes=optional("alibi_slopes", np.float64),
        sinks=optional("sinks", np.float64),
        wants_dsinks=case.get("dsinks", False),
        wants_dbias=case.get("dbias", False),
        d_lse=optional("dlse", np.float64),
    )


def judged_problem(export: Export) -> Problem:
    """The problem on the query rows whose results the export holds."""
    problem = whole_problem(export)
    return problem.select(export.tensors["rows"], problem.kv_tokens) if "rows" in export.tensors else problem
