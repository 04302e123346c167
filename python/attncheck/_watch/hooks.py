"""Puts the watchers in place while any watch is open, and takes them away after the last."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from attncheck._watch import naming, observing
from attncheck._watch.reading import Source

if TYPE_CHECKING:
    from attncheck._watch import Watch

_COMPILED = (
    "torch.compile has compiled code in this process, and calls within such code are not seen. "
    'To see them, run the model under torch.compiler.set_stance("force_eager").'
)

_lock = threading.Lock()
_undoing = ExitStack()


class Patcher:
    def __init__(self, undoing: ExitStack) -> None:
        self.on_exit = undoing.callback
        torch = sys.modules.get("torch")
        # What is being traced must stay as it is, or the compiled program would change.
        self.is_compiling: Callable[[], bool] = bool if torch is None else torch.compiler.is_dynamo_compiling

    def replace(self, owner: Any, name: str, value: object) -> None:
        """If the user sets it in the meantime, that stays."""
        missing = object()
        before = vars(owner).get(name, missing)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return
            if before is missing:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_exit(restore)

    def watched(self, source: Source, function: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling = self.is_compiling

        @functools.wraps(function, updated=())
        def call(*arguments: Any, **keywords: Any) -> Any:
            if is_compiling():
                return function(*arguments, **keywords)
            return observing.observe(source, function, arguments, keywords)

        return call


def _install(patcher: Patcher) -> None:
    from attncheck._watch import in_kernels

    in_kernels.install(patcher)
    if sys.modules.get("torch") is not None:
        from attncheck._watch import in_torch

        in_torch.install(patcher)
    if sys.modules.get("transformers") is not None and sys.modules.get("torch") is not None:
        from attncheck._watch import in_rotations, in_transformers

        in_transformers.install(patcher)
        in_rotations.install(patcher)


def start(watch: "Watch") -> None:
    with _lock:
        if any(watch is other for other in observing.watches):
            raise RuntimeError("this watch is open already")
        if not observing.watches:
            with ExitStack() as undoing:
                _install(Patcher(undoing))
                _undoing.push(undoing.pop_all())
        observing.watches.append(watch)


def stop(watch: "Watch") -> list[str]:
    """Returns what the user should know of calls that were not seen."""
    with _lock:
        observing.watches.remove(watch)
        if not observing.watches:
            _undoing.close()
            naming.forget_names()
    dynamo = sys.modules.get("torch._dynamo.utils")
    return [_COMPILED] if dynamo is not None and dynamo.counters.get("stats", {}).get("unique_graphs") else []
