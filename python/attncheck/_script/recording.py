"""Takes a session's tensors to the recorder, in the form in which the kernel has them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from attncheck import _core
from attncheck._buffer import Buffer
from attncheck._frameworks import Framework, Tensor
from attncheck._kernel import Kernel
from attncheck._script.importing import import_of
from attncheck._script.recorder import Array, Recorder, on_every_row
from attncheck._script.source import source_of
from attncheck._storage import is_packed

if TYPE_CHECKING:
    from attncheck._ranks import Ranks


_LENGTHS = ("q_lens", "cu_seqlens_q", "cu_seqlens_k")


class Recording:
    def __init__(
        self, path: str, kernel: Kernel, imported: Path | None, framework: Framework, ranks: "Ranks | None"
    ) -> None:
        """The script imports the kernel from that file, or else holds a copy of it."""
        self.path = path
        self._declared = kernel.declaration
        self._operands = _core.operands[self._declared.op]
        self._framework, self._ranks = framework, ranks
        source = source_of(kernel) if imported is None else import_of(kernel, imported)
        self._recorder = Recorder(
            path, kernel.declaration, source, framework.on_gpu if ranks is None else ranks.backend == "nccl"
        )
        self._queries = 0
        self._lengths: dict[str, Array] = {}
        self._packed: dict[str, int] = {}  # the tokens of each packed output

    def add_call(
        self,
        tensors: Mapping[str, Tensor],
        buffers: Mapping[str, Buffer],
        options: Mapping[str, Any],
        call: Mapping[str, Any],
    ) -> None:
        mesh = call.get("mesh", 1)
        shards = [tensors] if self._ranks is None else self._ranks.dealt(tensors, mesh)
        on_host = [
            {name: self._framework.to_numpy(tensor) for name, tensor in shard.items()} for shard in shards
        ]
        self._queries = Buffer(*call["out"]).shape[2] if "out" in call else 0
        self._lengths = {name: on_host[0][name] for name in _LENGTHS if name in on_host[0]}
        self._packed = {
            name: Buffer(*call[name]).shape[2]
            for name, row in self._operands.items()
            if row.is_output and name in call and is_packed(row, call)
        }
        differentiated = [name for name in self._declared.differentiated if f"d{name}" in call]
        self._recorder.add_call(
            on_host, buffers if self._ranks is None else {}, options, mesh, differentiated
        )

    def add_expected(self, outputs: Mapping[str, tuple[Array, Array]], rows: Sequence[int]) -> None:
        """Each is [B, H, S, D]."""
        shards: dict[int, dict[str, Array]] = {}
        for name, pair in outputs.items():
            if rows and self._operands[name].dims[2] == "queries":
                pair = on_every_row(*pair, rows, max(self._queries, rows[-1] + 1))
            for kind, array, padding in (("exact", pair[0], 0), ("bound", pair[1], np.inf)):
                array = self._as_returned(name, self._as_stored(name, array, padding))
                if self._declared.form and self._declared.form.is_packed:
                    array = array[0]
                parts = [array] if self._ranks is None else self._ranks.dealt_result(name, array, padding)
                for rank, part in enumerate(parts):
                    shards.setdefault(rank, {})[f"{kind}_{name}"] = part
        self._recorder.add_expected(list(shards.values()))

    def _as_stored(self, name: str, array: Array, padding: float) -> Array:
        """With `padding` in the rows that are not judged."""
        by_query = self._operands[name].dims[2] == "queries"
        if name in self._packed:
            offsets = self._lengths["cu_seqlens_q" if by_query else "cu_seqlens_k"]
            packed = np.full((1, array.shape[1], self._packed[name], array.shape[3]), padding, array.dtype)
            for b, (first, end) in enumerate(pairwise(offsets)):
                packed[0, :, first:end] = array[b, :, : end - first]
            return packed
        if by_query and "q_lens" in self._lengths and len(array) == len(self._lengths["q_lens"]):
            is_judged = np.arange(array.shape[2])[:, None] < self._lengths["q_lens"][:, None, None, None]
            return np.where(is_judged, array, padding)
        return array

    def _as_returned(self, name: str, array: Array) -> Array:
        operand = self._operands[name]
        if name in self._packed:
            return array[0].swapaxes(0, 1) if operand.follows_layout else array[0, :, :, 0]
        if not operand.follows_layout:
            return array.squeeze(tuple(axis for axis, dim in enumerate(operand.dims) if not dim))
        if self._declared.op == "rope":
            return array.swapaxes(1, 2).reshape(array.shape[0], array.shape[2], -1)
        return array.swapaxes(1, 2) if self._declared.layout == "bshd" else array
