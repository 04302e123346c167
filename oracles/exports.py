"""Reads the files that `attncheck export` writes."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open

from oracles.arrays import Array, Integers
from oracles.attention import Problem, visible
from oracles.storage import Storage

DTYPES: dict[str, Any] = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
# safetensors' own NumPy loader lacks FP8.
_FILE_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@dataclass(frozen=True)
class Export:
    case: dict[str, Any]
    tensors: dict[str, Array]
    scale: float | None
    softcap: float | None

    @property
    def stored(self) -> dict[str, Array]:
        """The tensors as a serving kernel gets them. A file leaves out those that have no elements."""
        prefix = "stored_"
        found = {
            name.removeprefix(prefix): self.tensors[name] for name in self.tensors if name.startswith(prefix)
        }
        for name in "qkv" if found else "":
            found.setdefault(name, self.tensors[name][:1, :, :0])
        return found


def load(path: Path) -> Export:
    with safe_open(path, framework="numpy") as file:
        notes = file.metadata()
    tensors = {
        name: np.frombuffer(entry["data"], _FILE_TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    }
    scale, softcap = (float(notes[key]) if key in notes else None for key in ("scale", "softcap"))
    return Export(json.loads(notes["case"]), tensors, scale, softcap)


def _q_offset(export: Export) -> int | Integers:
    case, tensors = export.case, export.tensors
    queries, keys = tensors["q"].shape[2], tensors["k"].shape[2]
    align = case.get("causal_align", "top-left")
    if align == "top-left":
        return 0
    storages = {case.get("q_storage", "dense"), case.get("kv_storage", "dense")}
    if align == "bottom-right" and storages == {"dense"}:
        return int(keys - queries)
    return np.asarray(tensors.get("kv_lens", keys), np.int64) - np.asarray(
        tensors.get("q_lens", queries), np.int64
    )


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
        q_offset=_q_offset(export),
        d_out=optional("do", np.float64),
        softcap=export.softcap,
        causal=case.get("causal", False),
        prefix=case.get("prefix", 0),
        window_left=case.get("window_left"),
        window_right=case.get("window_right"),
        q_segments=optional("q_segments", np.int64),
        kv_segments=optional("kv_segments", np.int64),
        q_lens=optional("q_lens", np.int64),
        kv_lens=optional("kv_lens", np.int64),
        mask=optional("mask", np.bool_),
        bias=optional("bias", np.float64),
        alibi_slopes=optional("alibi_slopes", np.float64),
        sinks=optional("sinks", np.float64),
        wants_dsinks=case.get("dsinks", False),
        wants_dbias=case.get("dbias", False),
        d_lse=optional("dlse", np.float64),
    )


def stored_problem(export: Export) -> Problem:
    """The problem with the lengths, tokens, masks and biases that a serving kernel finds in its tensors."""
    problem, stored = whole_problem(export), export.stored
    storage = Storage(stored)
    sequences = [storage.sequence(b) for b in range(len(storage))]
    q, k, v = np.zeros_like(problem.q), np.zeros_like(problem.k), np.zeros_like(problem.v)
    q_lens = np.array([sequence.q.shape[1] for sequence in sequences])
    kv_lens = np.array([sequence.k.shape[1] for sequence in sequences])
    mask = stored["mask"].astype(np.bool_) if "mask" in stored else None
    if "key_indices" in stored:
        mask = np.zeros((len(q), 1, q.shape[2], k.shape[2]), dtype=np.bool_)
    for b, sequence in enumerate(sequences):
        q[b, :, : q_lens[b]] = sequence.q
        k[b, :, : kv_lens[b]], v[b, :, : kv_lens[b]] = sequence.k, sequence.v
        if mask is not None and sequence.mask is not None:
            mask[b, 0, : q_lens[b], : kv_lens[b]] = sequence.mask
    bias = stored["bias"].astype(np.float64) if "bias" in stored else None
    found = replace(problem, q=q, k=k, v=v, q_lens=q_lens, kv_lens=kv_lens, mask=mask, bias=bias)
    # A freed page may hold NaN, which a weight of 0 would not stop.
    is_seen = np.expand_dims(visible(found).any(axis=(1, 2)), (1, 3))
    return replace(found, k=np.where(is_seen, k, 0), v=np.where(is_seen, v, 0))


def judged_problem(export: Export) -> Problem:
    """The problem on the query rows whose results the export holds."""
    problem = stored_problem(export) if export.stored else whole_problem(export)
    return problem.select(export.tensors["rows"], problem.kv_tokens) if "rows" in export.tensors else problem
