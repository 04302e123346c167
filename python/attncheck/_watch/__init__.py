"""`watch`: judges the calls of a running model. docs/bad-layer.md describes it."""

import collections
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

from attncheck import _arguments as read
from attncheck._asserts import InconclusiveWarning
from attncheck._judged import JudgedCall
from attncheck._saving import PathLike, save_call
from attncheck._watch import hooks, report
from attncheck._watch.reading import Judgeable, Source

# A wrong kernel fails again at every token that is decoded.
_MOST_FAILURES_KEPT_FOR_A_LAYER = 16


class Watch(Sequence[JudgedCall]):
    """The calls that were seen, in their order. A model's own RoPE is among them only if it fails."""

    def __init__(
        self, save: PathLike | None, folder: PathLike | None, precision: int, sample: bool, quiet: bool
    ) -> None:
        self.precision, self.sample = precision, sample
        self.notes: list[str] = []
        self._save, self._folder, self._quiet = save, folder, quiet
        self._seen: list[tuple[JudgedCall, bool]] = []  # and whether it is the model's own RoPE
        self._failures: collections.Counter[tuple[str, str]] = collections.Counter()
        self._finished = True
        self._lock = threading.Lock()

    @property
    def _calls(self) -> list[JudgedCall]:
        return [call for call, is_own in self._seen if not is_own or call.passed is False]

    @property
    def own_rope(self) -> list[JudgedCall]:
        """The calls of transformers' apply_rotary_pos_emb, where nobody has replaced it."""
        return [call for call, is_own in self._seen if is_own]

    def __iter__(self) -> Iterator[JudgedCall]:
        return iter(self._calls)

    @overload
    def __getitem__(self, index: int) -> JudgedCall: ...
    @overload
    def __getitem__(self, index: slice) -> list[JudgedCall]: ...
    def __getitem__(self, index: int | slice) -> JudgedCall | list[JudgedCall]:
        return self._calls[index]

    def __len__(self) -> int:
        return len(self._calls)

    def __str__(self) -> str:
        return report.text(self._calls, self.notes, self._finished)

    @property
    def passed(self) -> bool:
        """Whether there was a call, and each was judged and passed."""
        return bool(self._calls) and all(call.passed for call in self._calls)

    @property
    def failed(self) -> list[JudgedCall]:
        return [call for call in self._calls if call.passed is False]

    @property
    def unjudged(self) -> list[JudgedCall]:
        return [call for call in self._calls if call.passed is None]

    def add(self, result: JudgedCall, source: Source) -> None:
        self._seen.append((result, source.is_the_models_own))

    def explains(self, name: str, op: str) -> bool:
        return self._failures[name, op] < _MOST_FAILURES_KEPT_FOR_A_LAYER

    def save(self, call: Judgeable, result: JudgedCall, kernel: str) -> None:
        """Of a call that failed."""
        with self._lock:
            is_wanted = self.explains(result.name, result.op)
            self._failures[result.name, result.op] += 1
        if not is_wanted:
            result.add_line("This layer has failed often, so only its earlier calls are explained and saved.")
        elif self._save is not None and (savable := call.to_save(result)) is not None:
            save_call(savable, result, self._save, kernel)

    def __enter__(self) -> "Watch":
        if self._folder is not None:
            report.prepare_folder(Path(self._folder))
        hooks.start(self)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.notes, self._finished = hooks.stop(self), error_type is None
        self.notes += report.of_own_rope(self.own_rope)
        if error_type is not None:
            self.notes.append(f"The model raised {error_type.__name__}, so it did not make all its calls.")
        if not self._quiet:
            print(self)
        if self._folder is not None:
            report.write(Path(self._folder), self._calls, self.notes, self._finished)
        if not self._calls and error_type is None:
            warnings.warn(report.NOTHING_SEEN, InconclusiveWarning, stacklevel=2)


def watch(
    *,
    save: PathLike | None = None,
    report: PathLike | None = None,
    precision: str | Iterable[str] = (),
    sample: bool = True,
    quiet: bool = False,
) -> Watch:
    """Within the `with` block, judges each call of a decorated kernel, of `scaled_dot_product_attention`,
    and of transformers' attention and RoPE functions. At its end, prints the layers by error over bound.

    Calls that fail are written to the folder `save`. `report` is a folder for a page, which holds no tensor.
    `precision` is allowed to every call, beside what its kernel declares.
    """
    if save is not None and Path(save).suffix.lower() == ".safetensors":
        raise ValueError("`save` takes a folder, since each call that fails gets a file of its own")
    return Watch(save, report, read.bit_set("precision", precision, read.PRECISIONS), sample, quiet)
