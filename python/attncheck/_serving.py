"""Finds each sequence's tokens in a server's call, and refuses a table or offsets that make no sense."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from attncheck._host import Tensor, host_tensor, picked_from

Array = Any
_Row = tuple[str, list[int], Array]  # a sequence's pages: their tensor, the first one's index in it, and they

ARGUMENTS = (
    *("q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k", "max_q_len", "max_kv_len"),
    *("page_table", "kv_indptr", "kv_indices", "last_page_len", "key_indices"),
    *("k_new", "v_new", "q_scale", "k_scale", "v_scale"),
)
_OF_POOLS = ("page_table", "kv_indptr", "kv_indices", "last_page_len", "key_indices")


def _refuse(name: str, place: Array, value: object, reason: str) -> NoReturn:
    raise ValueError(f"{name}[{', '.join(map(str, np.atleast_1d(place)))}] is {value}, {reason}")


def _require_each(name: str, values: Array, holds: Array, reason: str) -> None:
    if not np.all(holds):
        place = np.argwhere(~holds)[0]
        _refuse(name, place, values[tuple(place)], reason)


def _require_axes(name: str, tensor: Tensor, axes: str) -> None:
    if tensor.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} has the shape {list(tensor.shape)}, but must be [{axes}]")


def _integers(name: str, given: Tensor, axes: str, count: int | None = None) -> Array:
    array = host_tensor(given).values
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    _require_axes(name, array, axes)
    if count is not None and len(array) != count:
        raise ValueError(
            f"{name} has the shape {list(array.shape)}, but must be [{axes}], which starts with {count}"
        )
    return array.astype(np.int64)


def _offsets(name: str, given: Tensor, available: int, what: str, batch: int | None) -> Array:
    offsets = _integers(name, given, "B + 1", None if batch is None else batch + 1)
    if not len(offsets):
        raise ValueError(f"{name} needs an entry for each sequence, and one more")
    _require_each(name, offsets, offsets[:1] == 0, "but offsets start at 0")
    _require_each(name, offsets, np.diff(offsets, prepend=0) >= 0, "which is less than the entry before it")
    _require_each(name, offsets, offsets <= available, f"but there are only {available} {what}")
    return offsets


def _lengths(name: str, given: Tensor, batch: int, most: Array, what: str) -> Array:
    lengths = _integers(name, given, "B", batch)
    _require_each(name, lengths, lengths >= 0, "but a length cannot be negative")
    for b in np.flatnonzero(lengths > most)[:1]:
        _refuse(name, b, lengths[b], f"but {what} only {np.broadcast_to(most, batch)[b]}")
    return lengths


def _runs(firsts: Array, lengths: Array) -> tuple[Array, Array]:
    """For each token of each sequence, that sequence and the token's place, counted from the first."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) + (firsts - np.cumsum(lengths) + lengths)[owners]


@dataclass(frozen=True)
class Tokens:
    """Where some tokens of each sequence lie in a tensor, one sequence after another."""

    lengths: Array
    places: tuple[Array, ...]  # a packed token; or a batch row or a page, and a place in it
    layout: str

    def of(self, tensor: Tensor, layout: str | None = None) -> Array:
        """A copy, as [tokens, H, ...]. Only these leave the tensor's device, since a pool may fill it."""
        heads_between = len(self.places) == 2 and (layout or self.layout) == "bhsd"
        return picked_from(
            tensor, (self.places[0], slice(None), self.places[1]) if heads_between else self.places
        )

    def index_of(self, sequence: int, token: int, head: int) -> list[int]:
        *outer, inner = (int(place[self.lengths[:sequence].sum() + token]) for place in self.places)
        return [*outer, head, inner] if outer and self.layout == "bhsd" else [*outer, inner, head]


class Sequences:
    """`given` may hold any of ARGUMENTS. Raises ValueError, naming an entry that makes no sense."""

    def __init__(self, q: Tensor, k: Tensor, layout: str, given: Mapping[str, Any]) -> None:
        given = {name: given[name] for name in (*ARGUMENTS, "appends") if given.get(name) is not None}
        if ("k_new" in given) != ("v_new" in given):
            raise ValueError("k_new and v_new go together")
        is_paged = any(name in given for name in _OF_POOLS)
        if is_paged and "cu_seqlens_k" in given:
            raise ValueError("K and V are either packed or paged: give cu_seqlens_k or a table")
        self.q_storage = "packed" if "cu_seqlens_q" in given else "dense"
        self.kv_storage = "paged" if is_paged else "packed" if "cu_seqlens_k" in given else "dense"
        self.layout, self._token_axis = layout, 1 if layout == "bshd" else 2
        self.page_size = 0
        self.lists: list[Array] | None = None  # from key_indices: the keys that each query sees, or -1
        self.appended: Tokens | None = None  # where the new keys must end up
        self.tails: Tokens | None = None  # of the last pages

        self.q_lens, room, offsets = self._side("q", q, given, "cu_seqlens_q", "q_lens", None, 0)
        self.batch = len(room)
        self.queries = self._in_rows(offsets, 0, self.q_lens)
        self._new = self.q_lens * ("k_new" in given)
        self._appends = bool(given.get("appends")) and "k_new" in given
        # kv_lens counts the new keys, for which the cache needs no room unless it gets them.
        self._apart = self._new * (not self._appends)
        if is_paged:
            self._read_pool(q, k, given)
        else:
            self._read_rows(k, given)
        for name, lengths in (("max_q_len", self.q_lens), ("max_kv_len", self.kv_lens)):
            if name in given and self.lists is None and int(given[name]) < lengths.max(initial=0):
                raise ValueError(
                    f"{name} is {int(given[name])}, but sequence {lengths.argmax()} has {lengths.max()}"
                )
        # Masks and bottom-right alignment go by a dense tensor's padded length.
        self.padded_q_len = q.shape[self._token_axis] if self.q_storage == "dense" else 0
        self.padded_kv_len = k.shape[self._token_axis] if self.kv_storage == "dense" else 0

    def _side(
        self,
        name: str,
        tensor: Tensor,
        given: Mapping[str, Any],
        offsets_name: str,
        lengths_name: str,
        batch: int | None,
        apart: Array,
    ) -> tuple[Array, Array, Array | None]:
        """Each sequence's length and its room, and where packed ones start."""
        offsets = None
        if offsets_name in given:
            _require_axes(name, tensor, "T, H, D")
            offsets = _offsets(offsets_name, given[offsets_name], len(tensor), f"tokens in {name}", batch)
            room = np.diff(offsets)
        else:
            _require_axes(name, tensor, ", ".join(self.layout.upper()))
            if batch not in (None, len(tensor)):
                raise ValueError(f"{name} has {len(tensor)} batch rows, but there are {batch} sequences")
            room = np.full(len(tensor), tensor.shape[self._token_axis])
        if lengths_name not in given:
            return room, room, offsets
        what = f"{name} has room for"
        return _lengths(lengths_name, given[lengths_name], len(room), room + apart, what), room, offsets

    def _in_rows(self, offsets: Array | None, firsts: Array, lengths: Array) -> Tokens:
        owners, places = _runs(firsts, lengths)
        return Tokens(
            lengths, (owners, places) if offsets is None else (offsets[owners] + places,), self.layout
        )

    def _take_lengths(self, kv_lens: Array) -> Array:
        """Returns how many keys the cache holds."""
        _require_each(
            "kv_lens", kv_lens, kv_lens >= self._new, "but it counts the new keys, one for each query"
        )
        self.kv_lens: Array = kv_lens
        return kv_lens - self._new

    def _read_rows(self, k: Tensor, given: Mapping[str, Any]) -> None:
        kv_lens, room, offsets = self._side("k", k, given, "cu_seqlens_k", "kv_lens", self.batch, self._apart)
        cached = self._take_lengths(kv_lens)
        # Past its length, a dense row still has gradients, and a part in the mean of V.
        self.keys = self._in_rows(offsets, 0, room if offsets is None and "k_new" not in given else cached)
        if self._appends:
            self.appended = self._in_rows(offsets, cached, self._new)

    def _read_pool(self, q: Tensor, pool: Tensor, given: Mapping[str, Any]) -> None:
        _require_axes("k", pool, "P, S, Hkv, D" if self.layout == "bshd" else "P, Hkv, S, D")
        pages, size = len(pool), pool.shape[self._token_axis]
        if size == 0:
            raise ValueError(f"k has the shape {list(pool.shape)}, but a page needs at least one slot")
        self.page_size = size
        if "key_indices" in given:
            slots = self._read_indices(q, given["key_indices"], pages * size)
            self.keys = Tokens(self.kv_lens, np.divmod(slots, size), self.layout)
            return
        rows, kv_lens = self._table(given) if "page_table" in given else self._page_lists(given)
        cached, held = self._take_lengths(kv_lens), kv_lens - self._apart
        counts = -(-held // size)
        for (name, first, row), count in zip(rows, counts, strict=True):
            for n in np.flatnonzero((row[:count] < 0) | (row[:count] >= pages))[:1]:
                _refuse(name, [*first[:-1], first[-1] + n], row[n], f"but the pool has {pages} pages")
        used = np.concatenate([counts[:0], *(row[:n] for (*_, row), n in zip(rows, counts, strict=True))])

        def in_pages(firsts: Array, lengths: Array) -> Tokens:
            owners, places = _runs(firsts, lengths)
            entries = (np.cumsum(counts) - counts)[owners] + places // size
            return Tokens(lengths, (used[entries], places % size), self.layout)

        self.keys, self.tails = in_pages(0, cached), in_pages(held, counts * size - held)
        if self._appends:
            self.appended = in_pages(cached, self._new)

    def _table(self, given: Mapping[str, Any]) -> tuple[list[_Row], Array]:
        table = _integers("page_table", given["page_table"], "B, N", self.batch)
        rows = [("page_table", [b, 0], row) for b, row in enumerate(table)]
        if "kv_lens" not in given:
            if "kv_indptr" not in given:
                raise ValueError("page_table needs kv_lens")
            return self._page_lists(given)
        room = table.shape[1] * self.page_size + self._apart
        return rows, _lengths(
            "kv_lens", given["kv_lens"], self.batch, room, "a row of page_table has room for"
        )

    def _page_lists(self, given: Mapping[str, Any]) -> tuple[list[_Row], Array]:
        if "kv_indptr" not in given or "kv_indices" not in given:
            raise ValueError("lists of pages need both kv_indptr and kv_indices")
        indices = _integers("kv_indices", given["kv_indices"], "pages")
        offsets = _offsets("kv_indptr", given["kv_indptr"], len(indices), "kv_indices", self.batch)
        rows = [("kv_indices", [first], indices[first:]) for first in offsets[:-1]]
        counts, size = np.diff(offsets), self.page_size
        if "kv_lens" in given:
            room = counts * size + self._apart
            return rows, _lengths("kv_lens", given["kv_lens"], self.batch, room, "its pages have room for")
        if "last_page_len" not in given:
            if size > 1:
                raise ValueError(f"pages of {size} keys need last_page_len or kv_lens")
            return rows, counts + self._apart
        last = _lengths("last_page_len", given["last_page_len"], self.batch, size, "a page has room for")
        _require_each(
            "last_page_len", last, (last > 0) | (counts == 0), "but a last page holds at least one key"
        )
        return rows, np.where(counts > 0, (counts - 1) * size + last, 0) + self._apart

    def _read_indices(self, q: Tensor, given: Tensor, slot_count: int) -> Array:
        """A sequence's keys are the slots that any of its queries lists."""
        *outer, tokens = self.queries.places
        count = len(q)
        if outer:
            count, tokens = count * q.shape[self._token_axis], outer[0] * q.shape[self._token_axis] + tokens
        all_lists = _integers("key_indices", given, "T, k", count)
        lists = all_lists[tokens]
        for row, n in np.argwhere((lists < -1) | (lists >= slot_count))[:1]:
            reason = f"but the pool has {slot_count} slots, and none is -1"
            _refuse("key_indices", [tokens[row], n], lists[row, n], reason)
        ranked = np.sort(lists)
        for row, n in np.argwhere((ranked[:, 1:] == ranked[:, :-1]) & (ranked[:, 1:] >= 0))[:1]:
            raise ValueError(f"key_indices[{tokens[row]}] lists slot {ranked[row, n]} twice")
        by_sequence = np.split(lists, np.cumsum(self.q_lens))[:-1]
        slots = [np.unique(own[own >= 0]) for own in by_sequence]
        self.lists = [
            np.where(own < 0, -1, np.searchsorted(keys, own))
            for own, keys in zip(by_sequence, slots, strict=True)
        ]
        self.kv_lens = np.array([len(keys) for keys in slots], np.int64)
        return np.concatenate([self.kv_lens[:0], *slots])
