"""Reads sequences out of the tensors that a serving kernel gets: packed, paged, listed or quantised."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from oracles.arrays import Array, Flags, Integers, Reals


@dataclass(frozen=True)
class Sequence:
    q: Reals  # [H, queries, D]
    k: Reals  # [Hkv, keys, D]
    v: Reals  # [Hkv, keys, Dv]
    mask: Flags | None = None  # [queries, keys], from index lists


class Storage:
    """Tensors by their names in the plug-in header, with its axes.

    Of a pool too large to hold, `pages` lists the ids of the pages that k, v and their scales have.
    """

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        starts = self._tensors.get("cu_seqlens_q")
        return len(self._tensors["q"]) if starts is None else len(starts) - 1

    def sequence(self, b: int) -> Sequence:
        queries = self._own_tokens(b, "q", "q_lens", "cu_seqlens_q")
        q = self._real("q", *queries)
        if "key_indices" in self._tensors:
            lists = self._tensors["key_indices"][queries[0] * self._tensors["q"].shape[2] + queries[1]]
            slots = np.unique(lists[lists >= 0])
            mask = (lists[:, :, None] == slots).any(axis=1)
            return Sequence(q, *self._cached(*np.divmod(slots, self.page_size)), mask)

        rows, keys = self._own_tokens(b, "k", "kv_lens", "cu_seqlens_k")
        if "k_new" not in self._tensors:
            return Sequence(q, *self._cached(*self._places(rows, keys)))
        cached = len(keys) - q.shape[1]
        k, v = self._cached(*self._places(rows[:cached], keys[:cached]))
        k_new, v_new = self._real("k_new", *queries), self._real("v_new", *queries)
        return Sequence(q, np.concatenate([k, k_new], axis=1), np.concatenate([v, v_new], axis=1))

    @property
    def page_size(self) -> int:
        return int(self._tensors["k"].shape[2])

    def page_lists(self, *, appends: bool) -> dict[str, Integers]:
        """kv_indptr, kv_indices and last_page_len, as they follow from the table."""
        lengths = self._tensors["kv_lens"].astype(np.int64)
        if "k_new" in self._tensors and not appends:
            lengths -= [len(self._own_tokens(b, "q", "q_lens", "cu_seqlens_q")[1]) for b in range(len(self))]
        counts = -(-lengths // self.page_size)
        table = self._tensors["page_table"]
        return {
            "kv_indptr": np.concatenate([[0], counts.cumsum()]),
            "kv_indices": table[np.arange(table.shape[1]) < counts[:, None]],
            "last_page_len": lengths - np.maximum(counts - 1, 0) * self.page_size,
        }

    def _own_tokens(self, b: int, name: str, lengths: str, starts: str) -> tuple[Integers, Integers]:
        """The indices of a sequence's tokens on the first and third axes."""
        if starts in self._tensors:
            tokens = np.arange(*self._tensors[starts][b : b + 2], dtype=np.int64)
            return np.zeros_like(tokens), tokens
        count = self._tensors[lengths][b] if lengths in self._tensors else self._tensors[name].shape[2]
        return np.full(count, b), np.arange(count, dtype=np.int64)

    def _places(self, rows: Integers, keys: Integers) -> tuple[Integers, Integers]:
        if "page_table" not in self._tensors:
            return rows, keys
        return self._tensors["page_table"][rows, keys // self.page_size], keys % self.page_size

    def _cached(self, pages: Integers, slots: Integers) -> tuple[Reals, Reals]:
        if "pages" in self._tensors:
            held = {page: n for n, page in enumerate(self._tensors["pages"].tolist())}
            pages = np.array([held[page] for page in pages.tolist()], dtype=np.int64)
        return self._real("k", pages, slots), self._real("v", pages, slots)

    def _real(self, name: str, pages: Integers, slots: Integers) -> Reals:
        """[heads, tokens, channels]"""
        stored = self._tensors[name]
        scales = np.broadcast_to(self._tensors.get(f"{name}_scale", 1), stored.shape[:3])
        return np.asarray(
            stored[pages, :, slots].astype(np.float64) * scales[pages, :, slots, None]
        ).swapaxes(0, 1)
