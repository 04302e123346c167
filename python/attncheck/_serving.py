"""Turns a server's call, on NumPy arrays, into the dense one that has the same results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

Array = Any

ARGUMENTS = (
    *("q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "max_q_len", "max_kv_len"),
    *("page_table", "kv_indptr", "kv_indices", "last_page_len", "key_indices"),
    *("k_new", "v_new", "q_scale", "k_scale", "v_scale"),
)


def _refuse(name: str, place: Array, value: object, reason: str) -> NoReturn:
    raise ValueError(f"{name}[{', '.join(map(str, np.atleast_1d(place)))}] is {value}, {reason}")


def _require_each(name: str, values: Array, holds: Array, reason: str) -> None:
    if not np.all(holds):
        place = np.argwhere(~holds)[0]
        _refuse(name, place, values[tuple(place)], reason)


def _require_axes(name: str, array: Array, axes: str) -> None:
    if array.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} has the shape {list(array.shape)}, but must be [{axes}]")


def _integers(name: str, given: object, axes: str, count: int | None = None) -> Array:
    array = np.asarray(given)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    _require_axes(name, array, axes)
    if count is not None and len(array) != count:
        raise ValueError(
            f"{name} has the shape {list(array.shape)}, but must be [{axes}], which starts with {count}"
        )
    return array.astype(np.int64)


def _offsets(name: str, given: object, available: int, what: str, batch: int | None = None) -> Array:
    offsets = _integers(name, given, "B + 1", None if batch is None else batch + 1)
    if len(offsets) < 2:
        raise ValueError(f"{name} needs an entry for each sequence, and one more")
    _require_each(name, offsets, offsets[:1] == 0, "but offsets start at 0")
    _require_each(name, offsets, np.diff(offsets, prepend=0) >= 0, "which is less than the entry before it")
    _require_each(name, offsets, offsets <= available, f"but there are only {available} {what}")
    return offsets


def _lengths(name: str, given: object, batch: int, most: Array, what: str) -> Array:
    lengths = _integers(name, given, "B", batch)
    _require_each(name, lengths, lengths >= 0, "but a length cannot be negative")
    for b in np.flatnonzero(lengths > most)[:1]:
        _refuse(name, b, lengths[b], f"but {what} only {np.broadcast_to(most, batch)[b]}")
    return lengths


def _padded(sequences: list[Array], rows: int = 1) -> Array:
    """[B, H, rows or more, C] from each sequence's [tokens, H, C]."""
    _, heads, channels = sequences[0].shape
    dense = np.zeros((len(sequences), heads, max(rows, *map(len, sequences)), channels), sequences[0].dtype)
    for b, tokens in enumerate(sequences):
        dense[b, :, : len(tokens)] = tokens.swapaxes(0, 1)
    return dense


@dataclass
class _Tokens:
    """Where each sequence's tokens lie in the tensors of one side."""

    places: list[tuple[Array, ...]]  # indices of the leading axes, once the heads come after them
    tokens_first: bool

    @property
    def lengths(self) -> Array:
        return np.array([len(place[-1]) for place in self.places], np.int32)

    def of(self, array: Array) -> list[Array]:
        by_token = array if self.tokens_first else array.swapaxes(1, 2)
        return [by_token[place] for place in self.places]


def _dense_tokens(lengths: Array, layout: str) -> _Tokens:
    return _Tokens(
        [(np.full(count, b), np.arange(count)) for b, count in enumerate(lengths)], layout == "bshd"
    )


def _packed_tokens(offsets: Array, lengths: Array) -> _Tokens:
    return _Tokens(
        [(np.arange(first, first + count),) for first, count in zip(offsets, lengths, strict=False)], True
    )


@dataclass
class DenseCall:
    """Tensors are [B, H, S, D], with their real values, and zeros past each sequence's length."""

    q: Array
    k: Array
    v: Array
    q_lens: Array
    kv_lens: Array
    mask: Array | None  # that key_indices stand for
    is_served: bool  # bottom-right then means per-sequence
    scales: dict[str, Array] = field(repr=False)  # by their names, as [B, H, S, 1]
    _queries: _Tokens = field(repr=False)
    _keys: _Tokens = field(repr=False)
    _is_packed: bool = field(repr=False)

    def like_q(self, array: Array) -> Array:
        """Of out, do or dq."""
        return _padded(self._queries.of(array), self.q.shape[2])

    def like_k(self, array: Array) -> Array:
        """Of dk or dv."""
        return _padded(self._keys.of(array), self.k.shape[2])

    def like_lse(self, array: Array) -> Array:
        """[B, H, Sq] from that, or from [H, T]."""
        by_token = (array.T if self._is_packed else array.swapaxes(1, 2))[..., None]
        return _padded(_Tokens(self._queries.places, True).of(by_token), self.q.shape[2])[..., 0]


class _Reader:
    def __init__(self, q: Array, k: Array, layout: str, given: Mapping[str, Any]) -> None:
        self._given = {name: given[name] for name in ARGUMENTS if given.get(name) is not None}
        self._layout, self._token_axis = layout, 1 if layout == "bshd" else 2
        self.is_packed = "cu_seqlens_q" in self._given
        self.mask: Array | None = None
        self.queries = self._side("q", q, "cu_seqlens_q", "q_lens", None)
        self._batch = len(self.queries.places)
        # The keys that come apart from the cache are counted in kv_lens.
        self._new = self.queries.lengths.astype(np.int64) * ("k_new" in self._given)
        self.is_paged = any(
            name in self._given for name in ("page_table", "kv_indptr", "kv_indices", "key_indices")
        )
        if self.is_paged and "cu_seqlens_k" in self._given:
            raise ValueError("K and V are either packed or paged: give cu_seqlens_k or a table")
        self.keys = (
            self._paged(q, k) if self.is_paged else self._side("k", k, "cu_seqlens_k", "kv_lens", self._batch)
        )
        for name, lengths in (
            ("max_q_len", self.queries.lengths),
            ("max_kv_len", self.keys.lengths + self._new),
        ):
            if self._given.get(name, np.inf) < lengths.max() and self.mask is None:
                raise ValueError(
                    f"{name} is {self._given[name]}, but sequence {lengths.argmax()} has {lengths.max()}"
                )

    def _side(
        self, name: str, array: Array, offsets_name: str, lengths_name: str, batch: int | None
    ) -> _Tokens:
        offsets = None
        if offsets_name in self._given:
            _require_axes(name, array, "T, H, D")
            offsets = _offsets(
                offsets_name, self._given[offsets_name], len(array), f"tokens in {name}", batch
            )
            room = np.diff(offsets)
        else:
            _require_axes(name, array, ", ".join(self._layout.upper()))
            if batch not in (None, len(array)):
                raise ValueError(f"{name} has {len(array)} batch rows, but there are {batch} sequences")
            room = np.full(len(array), array.shape[self._token_axis])
        lengths = room
        if lengths_name in self._given:
            spare = 0 if batch is None else self._new
            lengths = _lengths(
                lengths_name, self._given[lengths_name], len(room), room + spare, f"{name} has room for"
            )
        if batch is not None:
            lengths = self._cached(lengths)
        return _dense_tokens(lengths, self._layout) if offsets is None else _packed_tokens(offsets, lengths)

    def _cached(self, kv_lens: Array) -> Array:
        _require_each(
            "kv_lens", kv_lens, kv_lens >= self._new, "but it counts the new keys, one for each query"
        )
        return kv_lens - self._new

    def _paged(self, q: Array, pool: Array) -> _Tokens:
        _require_axes("k", pool, "P, S, Hkv, D" if self._layout == "bshd" else "P, Hkv, S, D")
        pages, size = len(pool), pool.shape[self._token_axis]
        if "key_indices" in self._given:
            slots = self._indexed(q, pages * size)
        else:
            rows, lengths = self._table(size) if "page_table" in self._given else self._lists(size)
            slots = []
            for (name, first, row), length in zip(rows, lengths, strict=True):
                used = row[: -(-length // size)]
                for n in np.flatnonzero((used < 0) | (used >= pages))[:1]:
                    _refuse(name, [*first[:-1], first[-1] + n], used[n], f"but the pool has {pages} pages")
                slots.append((used[:, None] * size + np.arange(size)).ravel()[:length])
        return _Tokens([(own // size, own % size) for own in slots], self._layout == "bshd")

    def _table(self, size: int) -> tuple[list[tuple[str, list[int], Array]], Array]:
        if "kv_lens" not in self._given:
            raise ValueError("page_table needs kv_lens")
        table = _integers("page_table", self._given["page_table"], "B, N", self._batch)
        room = table.shape[1] * size + self._new
        kv_lens = _lengths(
            "kv_lens", self._given["kv_lens"], self._batch, room, "a row of page_table has room for"
        )
        return [("page_table", [b, 0], row) for b, row in enumerate(table)], self._cached(kv_lens)

    def _lists(self, size: int) -> tuple[list[tuple[str, list[int], Array]], Array]:
        if "kv_indptr" not in self._given or "kv_indices" not in self._given:
            raise ValueError("kv_indptr and kv_indices go together")
        indices = _integers("kv_indices", self._given["kv_indices"], "pages")
        offsets = _offsets("kv_indptr", self._given["kv_indptr"], len(indices), "kv_indices", self._batch)
        counts = np.diff(offsets)
        if "kv_lens" in self._given:
            room = counts * size + self._new
            lengths = self._cached(
                _lengths("kv_lens", self._given["kv_lens"], self._batch, room, "its pages have room for")
            )
        elif "last_page_len" in self._given:
            last = _lengths(
                "last_page_len", self._given["last_page_len"], self._batch, size, "a page has room for"
            )
            _require_each(
                "last_page_len", last, (last > 0) | (counts == 0), "but a last page holds at least one key"
            )
            lengths = np.where(counts > 0, (counts - 1) * size + last, 0)
        elif size == 1:
            lengths = counts
        else:
            raise ValueError(f"pages of {size} keys need last_page_len or kv_lens")
        return [("kv_indices", [first], indices[first:]) for first in offsets[:-1]], lengths

    def _indexed(self, q: Array, slot_count: int) -> list[Array]:
        """Each sequence gets the slots that any of its queries lists."""
        rows = len(q) if self.is_packed else len(q) * q.shape[self._token_axis]
        given = np.asarray(self._given["key_indices"])
        lists = _integers(
            "key_indices", given.reshape(-1, given.shape[-1]) if given.ndim == 3 else given, "T, k", rows
        )
        by_query = lists if self.is_packed else lists.reshape(len(q), -1, lists.shape[1])
        is_judged = np.zeros(by_query.shape, bool)
        for place in self.queries.places:
            is_judged[place] = True
        is_valid = ~is_judged.reshape(lists.shape) | ((lists >= -1) & (lists < slot_count))
        _require_each("key_indices", lists, is_valid, f"but the pool has {slot_count} slots, and none is -1")
        ranked = np.sort(lists)
        repeats = (
            is_judged.reshape(lists.shape)[:, 1:] & (ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0)
        )
        for token, n in np.argwhere(repeats)[:1]:
            raise ValueError(f"key_indices[{token}] lists slot {ranked[token, n]} twice")
        own = [by_query[place] for place in self.queries.places]
        slots = [np.unique(listed[listed >= 0]) for listed in own]
        self.mask = np.zeros((self._batch, 1, max(1, *map(len, own)), max(1, *map(len, slots))), bool)
        for b, listed in enumerate(own):
            queries, places = np.nonzero(listed >= 0)
            self.mask[b, 0, queries, np.searchsorted(slots[b], listed[queries, places])] = True
        return slots

    def real_values(self, name: str, array: Array) -> tuple[list[Array], list[Array] | None]:
        """Each sequence's values, and their scales."""
        tokens = self.queries if name == "q" else self.keys
        values = [own.astype(np.float32) for own in tokens.of(array)]
        scale = self._given.get(f"{name}_scale")
        if scale is None:
            return values, None
        scale = np.asarray(scale, np.float32)
        heads = values[0].shape[1]
        if scale.shape == array.shape[:-1]:
            scales = tokens.of(scale[..., None])
        elif scale.size == 1 or scale.shape == (heads,):
            scales = [np.broadcast_to(scale.reshape(-1, 1), (len(own), heads, 1)) for own in values]
        else:
            raise ValueError(
                f"{name}_scale has the shape {list(scale.shape)}, but must be [], [{heads}]"
                f" or {list(array.shape[:-1])}"
            )
        return [own * by for own, by in zip(values, scales, strict=True)], scales

    def with_new_keys(self, name: str, cached: list[Array], fill: float | None = None) -> list[Array]:
        if ("k_new" in self._given) != ("v_new" in self._given):
            raise ValueError("k_new and v_new go together")
        if name == "q" or "k_new" not in self._given:
            return cached
        new = np.asarray(self._given[f"{name}_new"])
        _require_axes(f"{name}_new", new, "T, Hkv, D" if self.is_packed else ", ".join(self._layout.upper()))
        added = [
            own.astype(np.float32) if fill is None else np.full((*own.shape[:2], 1), fill, np.float32)
            for own in self.queries.of(new)
        ]
        if added[0].shape[1:] != cached[0].shape[1:]:
            raise ValueError(
                f"{name}_new has the shape {list(new.shape)}, but {name}'s heads and channels"
                f" are {list(cached[0].shape[1:])}"
            )
        return [np.concatenate(parts) for parts in zip(cached, added, strict=True)]


def is_serving_call(given: Mapping[str, Any]) -> bool:
    """Whether it has any of ARGUMENTS that a dense call lacks."""
    return any(given.get(name) is not None for name in ARGUMENTS if name != "kv_lens")


def gathered(q: Array, k: Array, v: Array, layout: str, given: Mapping[str, Any]) -> DenseCall:
    """`given` may hold any of ARGUMENTS. Raises ValueError, naming an entry that makes no sense."""
    reader = _Reader(q, k, layout, given)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v has the shape {list(v.shape)}, but k has {list(k.shape)}")
    tensors, scales, lengths = {}, {}, {}
    for name, array in (("q", q), ("k", k), ("v", v)):
        is_dense = (
            not reader.is_packed if name == "q" else not reader.is_paged and given.get("cu_seqlens_k") is None
        )
        # Masks and bottom-right alignment go by a dense tensor's padded length.
        rows = array.shape[1 if layout == "bshd" else 2] if is_dense else 1
        values, by_token = reader.real_values(name, array)
        values = reader.with_new_keys(name, values)
        tensors[name], lengths[name] = _padded(values, rows), np.array([len(own) for own in values], np.int32)
        if by_token is not None:
            dense = _padded(reader.with_new_keys(name, by_token, fill=1), rows)
            scales[f"{name}_scale"] = np.where(dense == 0, np.float32(1), dense)
    mask = reader.mask
    if mask is not None:
        mask = np.pad(mask, [(0, 0), (0, 0), (0, tensors["q"].shape[2] - mask.shape[2]), (0, 0)])
    is_served = reader.is_packed or reader.is_paged or given.get("cu_seqlens_k") is not None
    return DenseCall(
        tensors["q"],
        tensors["k"],
        tensors["v"],
        lengths["q"],
        lengths["k"],
        mask,
        is_served,
        scales,
        reader.queries,
        reader.keys,
        reader.is_packed,
    )
