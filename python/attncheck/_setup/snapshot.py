"""In the caller: describes all that a kernel can reach, for another process to compare with its own."""

import contextvars
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from attncheck._kernel import Kernel
from attncheck._loading import is_installed
from attncheck._setup import code, objects, pickling
from attncheck._setup.objects import MISSING, Slot

# The frameworks call these, so that the kernel's own code need not name them.
_CALLED_FOR_IT = ("__call__", "forward", "backward", "setup_context")


@dataclass
class Node:
    identity: str
    code: str | None = None
    parts: list[int] = field(default_factory=list)
    slots: dict[Slot, int | None] = field(default_factory=dict)  # None for what is not set
    all_attributes: frozenset[str] | None = None
    pickled: bytes | None = None
    unpicklable: str = "it changes from one import to the next"


@dataclass
class Snapshot:
    nodes: list[Node] = field(default_factory=list)  # the kernel is the first
    imported: dict[str, int] = field(default_factory=dict)  # modules that no global leads to
    if_loaded: dict[str, int] = field(default_factory=dict)  # the project's modules
    names_used: set[str] = field(default_factory=lambda: set(_CALLED_FOR_IT))
    names_written: set[str] = field(default_factory=set)


def _looks_replaced(name: str, value: object) -> bool:
    if not callable(value):
        return False
    return not objects.is_from_library(value) or getattr(value, "__name__", None) != name


def _is_script(module: object) -> bool:
    """A worker has another in its place. It goes by several names: multiprocessing adds `__mp_main__`."""
    return module is sys.modules.get("__main__")


class Walk:
    """Follows what the kernel's code names. Other flags and functions are compared, but not followed."""

    def __init__(self, kernel: Kernel) -> None:
        self.snapshot = Snapshot()
        self._values: list[Any] = []
        self._indices: dict[int, int] = {}
        self._followed: set[int] = set()
        self._waiting: list[int] = []
        self._namespaces: list[int] = []

        self._follow(kernel)
        if kernel.declaration.framework == "torch" and "torch" in sys.modules:
            self._import("torch")
            self._tensor_methods()
        self._complete()
        for name, module in list(sys.modules.items()):
            path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if path and not _is_script(module) and not objects.is_library(name) and not is_installed(path):
                self.snapshot.if_loaded[name] = index = self._add(module)
                self._list_attributes(index)
        self._complete()
        # Nothing in these was replaced, so a worker need not import them.
        for name, index in list(self.snapshot.imported.items()):
            if objects.is_library(name) and not self.snapshot.nodes[index].slots:
                del self.snapshot.imported[name]

    def pickle(self, indices: Iterable[int]) -> None:
        """With all that they lead to, since a function that is pickled by its name is imported anew too."""
        waiting, seen = list(indices), set()
        while waiting:
            if (index := waiting.pop()) in seen:
                continue
            seen.add(index)
            node = self.snapshot.nodes[index]
            waiting += [*node.parts, *(child for child in node.slots.values() if child is not None)]
            try:
                node.pickled = pickling.dumps(self._values[index])
            except Exception as error:
                node.unpicklable = f"it cannot be pickled ({error})"

    def _tensor_methods(self) -> None:
        torch = sys.modules["torch"]
        self.snapshot.nodes[self._add(torch)].slots[Slot("attribute", "Tensor")] = self._follow(torch.Tensor)

    def _add(self, value: Any) -> int:
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._values)
            self._values.append(value)
            node = Node(objects.identity(value))
            self.snapshot.nodes.append(node)
            if type(value) is FunctionType and not objects.is_from_library(value):
                node.code = code.digest(value)
            node.parts = [self._add(part) for part in objects.parts(value)]
        return self._indices[id(value)]

    def _follow(self, value: Any) -> int:
        index = self._add(value)
        if index not in self._followed:
            self._followed.add(index)
            self._waiting.append(index)
        return index

    def _import(self, name: str) -> None:
        if name in sys.modules:
            self.snapshot.imported[name] = self._follow(sys.modules[name])

    def _complete(self) -> None:
        """Each function that is followed may name more attributes of the modules and classes seen so far."""
        while self._waiting:
            while self._waiting:
                self._open(self._waiting.pop())
            for index in self._namespaces:
                self._follow_named_attributes(index)

    def _open(self, index: int) -> None:
        value, node = self._values[index], self.snapshot.nodes[index]
        for part in node.parts:
            self._follow(self._values[part])
        if isinstance(value, type | ModuleType):
            self._namespaces.append(index)
            if not objects.is_from_library(value) and not _is_script(value):
                self._list_attributes(index)
            return
        slots = [Slot("attribute", name) for name in objects.attributes(value)]
        if objects.has_state(value):
            node.all_attributes = frozenset(slot.name for slot in slots)
        if isinstance(value, contextvars.ContextVar):
            slots.append(Slot("context", value.name))
        if type(value) is FunctionType and not objects.is_from_library(value):
            slots += self._slots_of_function(value)
        for slot in slots:
            held = objects.read(value, slot)
            node.slots[slot] = None if held is MISSING else self._follow(held)

    def _slots_of_function(self, function: FunctionType) -> list[Slot]:
        self.snapshot.names_used |= code.names_used(function)
        if function.__name__ != "__init__":
            self.snapshot.names_written |= code.names_written(function)
        for name in code.modules_imported(function):
            self._import(name)
        return [
            *(Slot("global", name) for name in sorted(code.globals_used(function))),
            *(Slot("cell", name) for name in function.__code__.co_freevars),
            *(Slot("attribute", name) for name in ("__defaults__", "__kwdefaults__")),
        ]

    def _list_attributes(self, index: int) -> None:
        node, attributes = self.snapshot.nodes[index], objects.attributes(self._values[index])
        node.all_attributes = frozenset(attributes)
        for name, held in attributes.items():
            if objects.is_scalar(held) or callable(held):
                node.slots.setdefault(Slot("attribute", name), self._add(held))

    def _follow_named_attributes(self, index: int) -> None:
        owner, node = self._values[index], self.snapshot.nodes[index]
        attributes, in_library = objects.attributes(owner), objects.is_from_library(owner)
        for name in sorted(attributes.keys() & self.snapshot.names_used):
            held = attributes[name]
            if in_library and isinstance(held, ModuleType):
                self._import(held.__name__)
            elif not in_library or _looks_replaced(name, held):
                node.slots[Slot("attribute", name)] = self._follow(held)
