"""Watches tensors that a kernel must leave alone: a caller may still hold them when it calls again."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from attncheck._frameworks import Framework, Tensor
from attncheck._problems import Problem, Reported

# Enough to see a kernel go round a ring of buffers. The latest results are kept whatever their size.
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 16 << 20


class _Kept(NamedTuple):
    name: str
    tensor: Tensor
    copy: Tensor
    addresses: range


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def memory_fault(text: str, cause: str) -> Reported:
    return Reported(Problem("memory", text, cause=cause))


class EarlierResults:
    """A result that we hold cannot be allocated anew, so only a kernel that keeps it can change it."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._older: list[_Kept] = []
        self._latest: list[_Kept] = []

    def add(self, results: Mapping[str, Tensor | None], given: Iterable[Tensor] = ()) -> None:
        """Follows each pass. A view of what the kernel was `given` is ours to overwrite."""
        framework = self._framework
        if framework.is_immutable:
            return
        framework.wait()
        ours = [framework.addresses(tensor) for tensor in given]
        new = [
            _Kept(name, *framework.with_copy(tensor), addresses)
            for name, tensor in results.items()
            if tensor is not None
            for addresses in [framework.addresses(tensor)]
            if not any(_overlap(addresses, other) for other in ours)
        ]
        reused = [old for old in self._older if any(_overlap(old.addresses, kept.addresses) for kept in new)]
        for old in (*self._latest, *reused):
            if not framework.same_bits(old.tensor, old.copy):
                self._older, self._latest = [], []
                raise memory_fault(
                    f"the kernel overwrote the {old.name} that it had returned earlier, which its caller may"
                    " still hold: return new memory from each call",
                    "overwritten",
                )
        self._older = (self._older + self._latest)[-_MOST_KEPT:]
        self._latest = new
        while sum(len(old.addresses) for old in self._older) > _MOST_KEPT_BYTES:
            del self._older[0]
