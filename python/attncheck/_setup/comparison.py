"""After a fresh load of the kernel: finds what differs from the caller's snapshot, and changes it."""

import pickle
import sys
from types import FunctionType
from typing import Any

from attncheck._setup import code, objects
from attncheck._setup.objects import MISSING, Slot
from attncheck._setup.snapshot import Snapshot


class CannotCarry(Exception):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} is not as a fresh import leaves it, and cannot reach the workers: {reason}")


def _name_of(owner: Any, slot: Slot) -> str:
    if slot.kind in ("import", "context"):
        return slot.name
    if slot.kind == "global":
        return f"{owner.__globals__.get('__name__')}.{slot.name}"
    title = getattr(owner, "__name__", None)
    return f"{title if isinstance(title, str) else type(owner).__name__}.{slot.name}"


def _is_unset(value: object) -> bool:
    return value is None or value is MISSING or (isinstance(value, dict | list | set) and not value)


class Comparison:
    def __init__(self, snapshot: Snapshot, kernel: object, *, changes: bool) -> None:
        """Without `changes`, it only lists the differences."""
        self.differences: dict[str, int | None] = {}  # by name, the caller's node
        self._snapshot, self._changes = snapshot, changes
        self._seen: dict[tuple[int, int], object] = {}
        self._loaded: dict[int, Any] = {}
        self._left_unset: dict[str, CannotCarry] = {}
        self._own_flags: set[str] = set()

        self._waiting: list[tuple[int, Any]] = [(0, kernel)]
        for name, index in snapshot.imported.items():
            self._compare_slot(None, Slot("import", name), index)
        self._complete()
        self._waiting = [
            (i, sys.modules[name]) for name, i in snapshot.if_loaded.items() if name in sys.modules
        ]
        self._complete()
        # The flag may say that what was left unset has been made.
        for place in self._left_unset.keys() & self._own_flags:
            raise self._left_unset[place]

    def _matches(self, index: int, value: Any, within: tuple[int, ...] = ()) -> bool:
        node = self._snapshot.nodes[index]
        if index in within:
            return True
        if value is MISSING or node.identity != objects.identity(value):
            return False
        if node.code and type(value) is FunctionType and code.digest(value) not in (node.code, None):
            return False
        parts = objects.parts(value)
        return len(parts) == len(node.parts) and all(
            self._matches(part, held, (*within, index)) for part, held in zip(node.parts, parts, strict=True)
        )

    def _complete(self) -> None:
        while self._waiting:
            index, value = self._waiting.pop()
            if (index, id(value)) in self._seen:
                continue
            self._seen[index, id(value)] = value
            node = self._snapshot.nodes[index]
            self._waiting += zip(node.parts, objects.parts(value), strict=False)
            slots = dict(node.slots)
            if node.all_attributes is not None:
                deleted = (objects.attributes(value).keys() - node.all_attributes) & self._snapshot.names_used
                slots |= {Slot("attribute", name): None for name in deleted}
            for slot, child in slots.items():
                self._compare_slot(value, slot, child)

    def _compare_slot(self, owner: Any, slot: Slot, index: int | None) -> None:
        held = objects.read(owner, slot)
        if held is MISSING if index is None else self._matches(index, held):
            self._waiting += [] if index is None else [(index, held)]
            return
        name = _name_of(owner, slot)
        self.differences[name] = index
        if not self._changes:
            return
        is_its_own, place = slot.name in self._snapshot.names_written, name.rpartition(".")[0]
        try:
            wanted = MISSING if index is None else self._load(index, name)
        except CannotCarry as refusal:
            # What the kernel makes on first use, such as a compiled program, it will make again.
            if not (is_its_own and _is_unset(held)):
                raise
            self._left_unset[place] = refusal
            return
        if is_its_own and isinstance(wanted, bool):
            self._own_flags.add(place)
        objects.write(owner, slot, wanted)
        self._waiting += [] if index is None else [(index, wanted)]

    def _load(self, index: int, name: str) -> Any:
        node = self._snapshot.nodes[index]
        if index not in self._loaded:
            if node.pickled is None:
                raise CannotCarry(name, node.unpicklable)
            try:
                value = pickle.loads(node.pickled)
            except Exception as error:
                raise CannotCarry(name, f"it cannot be unpickled ({error})") from None
            if not self._matches(index, value):
                raise CannotCarry(
                    name, "it arrives as something else. Has its file changed since it was imported?"
                )
            self._loaded[index] = value
        return self._loaded[index]
