"""Keeps a script and its tensors on disk up to date, since any call may be the process's last."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from attncheck._buffer import Buffer
from attncheck._kernel import Declaration
from attncheck._script.source import Source
from attncheck._script.text import Call, script_text

Array = Any
Shards = Sequence[Mapping[str, Array]]  # one for each rank

_ALIGNMENT, _GUARD_ELEMENTS = 256, 1024
# Finite, so that NaN still fails on a row that has no exact value.
_ANY_FINITE = 1e300


def _same(a: Shards, b: Shards) -> bool:
    def contents(shards: Shards) -> list[object]:
        return [(name, array.shape, array.tobytes()) for shard in shards for name, array in shard.items()]

    return contents(a) == contents(b)


def on_every_row(exact: Array, bound: Array, rows: Sequence[int], length: int) -> tuple[Array, Array]:
    """From the results on a sample of the rows."""
    shape = (*exact.shape[:2], length, exact.shape[3])
    whole = np.zeros(shape), np.full(shape, _ANY_FINITE if np.isfinite(bound).all() else np.inf)
    whole[0][:, :, rows], whole[1][:, :, rows] = exact, bound
    return whole


class Recorder:
    def __init__(self, path: str, declared: Declaration, source: Source, on_gpu: bool) -> None:
        self._path = Path(path)
        self._declared = declared
        self._source = source
        self._on_gpu = on_gpu
        self._calls: list[Call] = []
        self._places: list[Mapping[str, str]] = []
        self._inputs: list[Shards] = []
        self._expected: Shards = ()

    def add_call(
        self,
        shards: Shards,
        buffers: Mapping[str, Buffer],
        options: Mapping[str, Any],
        ranks: int,
        differentiated: Sequence[str],
    ) -> None:
        places = {name: self._place(array, buffers.get(name)) for name, array in shards[0].items()}
        if (
            self._calls
            and (self._places[-1], self._calls[-1].options, self._calls[-1].differentiated)
            == (places, options, differentiated)
            and _same(self._inputs[-1], shards)
        ):
            self._calls[-1].repeats += 1
        else:
            self._calls.append(Call({}, options, ranks, differentiated))
            self._places.append(places)
            self._inputs.append(shards)
        self._write()

    def add_expected(self, shards: Shards) -> None:
        self._expected = shards
        self._write()

    def _place(self, array: Array, buffer: Buffer | None) -> str:
        if self._declared.framework == "jax":
            return ""
        if buffer is None:
            return f", {tuple(stride // array.itemsize for stride in array.strides)}, {_GUARD_ELEMENTS}"
        return f", {buffer.strides}, {_GUARD_ELEMENTS + buffer.address % _ALIGNMENT // buffer.item_bytes}"

    def _named(self, shards: Shards, ending: str = "") -> dict[str, Array]:
        return {
            name + ending + (f"@{rank}" if self._declared.sharding else ""): np.asarray(array, order="C")
            for rank, shard in enumerate(shards)
            for name, array in shard.items()
        }

    def _write(self) -> None:
        tensors, calls = self._named(self._expected), []
        for number, (call, places, shards) in enumerate(
            zip(self._calls, self._places, self._inputs, strict=True)
        ):
            # The script starts one group of ranks.
            if self._declared.sharding and call.ranks != self._calls[-1].ranks:
                continue
            ending = "" if call is self._calls[-1] else f"_of_call_{number + 1}"
            call.tensors = {name: f'"{name}{ending}"{place}' for name, place in places.items()}
            tensors |= self._named(shards, ending)
            calls.append(call)
        text = script_text(self._declared, self._source, calls, self._on_gpu, bool(self._expected))
        script = self._path
        script.parent.mkdir(exist_ok=True)
        save_file(tensors, script.with_suffix(".part"))
        os.replace(script.with_suffix(".part"), script.with_suffix(".safetensors"))
        script.write_text(text, encoding="utf-8")
