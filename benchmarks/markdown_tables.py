"""Prints Markdown tables, a row at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(cells: Sequence[str]) -> None:
    print()
    print_row(cells)
    print_row("---" for _ in cells)
