"""One kernel in one worker. The harness calls these methods, and judges what they leave in its buffers."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attncheck import _core, _storage
from attncheck._buffer import Buffer
from attncheck._frameworks import Framework, Tensor, open_framework
from attncheck._kernel import Case, Kernel, Unsupported
from attncheck._parameters import operand_behind
from attncheck._passes import BadResult, Passes
from attncheck._problems import Problem, headline, problem_of, their_traceback
from attncheck._results import EarlierResults

if TYPE_CHECKING:
    from attncheck._script.recording import Recording

Call = Mapping[str, Any]  # options by the parameters' names, and tensors as the members of a Buffer

# A larger one is mostly not memory.
_LARGEST_RECORDED_POOL = 8 << 20


class Session:
    def __init__(self, kernel: Kernel, address: tuple[str, str], advice: tuple[str, ...]) -> None:
        """`advice` is added to each error."""
        self.kernel = kernel
        self.declared = kernel.declaration
        self._operands = _core.operands[self.declared.op]
        self.processes = 1
        self._address, self._advice = address, advice
        self._passes: Any
        if self.declared.sharding is None:
            self.framework: Framework = open_framework(self.declared)
            self._passes = Passes(kernel, self.framework)
            self.spans_gpus = self.framework.spans_gpus
        else:
            from attncheck._ranks import Ranks

            self._passes = Ranks(kernel, address)
            self.framework, self.processes = self._passes.framework, max(self.declared.meshes)
            self.spans_gpus = self._passes.backend == "nccl"
        self.versions = {"Python": platform.python_version(), **self.framework.versions()}
        self._returns_lse = self._timed = False
        self._wrapped: dict[Buffer, Tensor] = {}
        self._earlier = EarlierResults(self.framework)
        self._recording: Recording | None = None
        self._captures = False
        self._replay: Callable[[], Any] | None = None

    def refusal(self, fields: Mapping[str, Any]) -> Problem | None:
        assert self.declared.supports is not None
        try:
            if self.declared.supports(Case(**fields)):
                return None
            return Problem("unsupported", "the kernel's `supports` refuses it")
        except Unsupported as reason:
            return problem_of(reason, self.framework)
        except Exception as error:
            return Problem(
                "error", f"the kernel's `supports` raised {headline(error)}", their_traceback(error)
            )

    def announce(self, returns_lse: bool) -> None:
        self._returns_lse, self._timed = returns_lse, False
        self._captures, self._replay = False, None
        self._wrapped.clear()

    def change_layout(self, layout: str) -> None:
        """For `--declare` and `probe`. The ranks of a sharded kernel keep the layout that they loaded."""
        if self.declared.sharding is None:
            self.declared = replace(self.declared, layout=layout)
            self.kernel = copy(self.kernel)
            self.kernel.declaration = self.declared
            self._passes = Passes(self.kernel, self.framework)

    def announce_capture(self) -> None:
        """The next forward pass is captured in a graph, and those after it are replays."""
        self._captures = True

    def announce_timing(self) -> None:
        """The last call will be repeated: with the kernel's work, and none of ours."""
        self._timed = True

    def record_calls(self, path: str, copy_source: bool) -> None:
        if not path:
            self._recording = None
        elif self._recording is None or self._recording.path != path:
            with self._without_script_on_error():
                # Not at the top: NumPy must not load before the worker has set its number of threads.
                from attncheck._script.recording import Recording

                ranks = self._passes if self.declared.sharding else None
                # The source of a built-in adapter, which is no file's path, is public.
                file = self._address[0]
                imported = Path(file) if file.endswith(".py") and not copy_source else None
                self._recording = Recording(path, self.kernel, imported, self.framework, ranks)

    def record_expected(self, outputs: Mapping[str, tuple[Any, Any]], rows: Sequence[int]) -> None:
        if self._recording is not None:
            with self._without_script_on_error():
                self._recording.add_expected(outputs, rows)

    @contextmanager
    def _without_script_on_error(self) -> Iterator[None]:
        """A finding stands without its script, as when the kernel can be neither copied nor pickled."""
        try:
            yield
        except Exception:
            if self._recording is not None:
                Path(self._recording.path).unlink(missing_ok=True)
            self._recording = None

    def _record(self, call: Call, inputs: Sequence[str], features: Mapping[str, Any]) -> None:
        assert self._recording is not None
        sides = [name for name, value in features.items() if isinstance(value, self.framework.tensor_type)]
        incoming = self._present(call, is_output=False, in_backward=True)
        held = {name: operand_behind(name) for name in [*inputs, *sides, *incoming]}
        is_vast = "page_table" in call and Buffer(*call["k"]).dense_bytes > _LARGEST_RECORDED_POOL
        appends = "k_new" in call and self.declared.generated["features"] & _core.feature_bits["appends"]
        if is_vast or appends:  # a script would take the appended keys for damage
            self._recording = None
            return
        with self._without_script_on_error():
            self._recording.add_call(
                {name: self._tensor(call, place) for name, place in held.items()},
                {name: self._buffer(call, place) for name, place in held.items()},
                {name: value for name, value in features.items() if name not in sides},
                call,
            )

    def forward(self, call: Call) -> Problem | None:
        return self._attempt(self._forward, call)

    def backward(self, call: Call) -> Problem | None:
        return self._attempt(self._backward, call)

    def _attempt(self, one_pass: Callable[[Call], None], call: Call) -> Problem | None:
        try:
            self.framework.enter(call["stream"])
            one_pass(call)
        except BaseException as error:
            problem = problem_of(error, self.framework)
            return (
                problem._replace(notes=problem.notes + self._advice) if problem.kind == "error" else problem
            )
        return None

    def _forward(self, call: Call) -> None:
        names = ("x", "cos", "sin") if self.declared.op == "rope" else ("q", "k", "v")
        if self.declared.op == "attention":
            self._wrap_pool(self._buffer(call, "k"), self._buffer(call, "v"))
        inputs = [self._tensor(call, name) for name in names]
        features = {name: self._feature(call, name) for name in self.declared.parameters}
        if self.declared.sharding is not None:
            features["mesh"] = call["mesh"]
        if self._recording is not None:
            self._record(call, names, features)
        self._dirty(call, self._present(call, is_output=True, in_backward=False))
        gradients = [name for name, row in self._operands.items() if row.in_backward and name in call]
        run = partial(self._passes.forward, inputs, features, gradients)
        if self._captures:
            self._captures, self._replay = False, self.framework.capture(run)
            return
        out, lse = (self._replay or run)()
        if "out" not in features:
            self._store(out, call, "out")
        elif not (self._timed or out is features["out"] or self.framework.same_bits(out, features["out"])):
            raise BadResult(
                "the kernel returned another tensor than `out`, with other values: write the result into"
                " `out`, and return that or None"
            )
        if self._returns_lse:
            self._store(lse, call, "lse")
        self._watch({"out": out, "lse": lse})

    def _backward(self, call: Call) -> None:
        incoming = {
            name: self._tensor(call, name) for name in self._present(call, is_output=False, in_backward=True)
        }
        self._dirty(call, self._present(call, is_output=True, in_backward=True))
        gradients = self._passes.backward(incoming)
        for name, gradient in gradients.items():
            self._store(gradient, call, name)
        self._watch(gradients)

    def _watch(self, results: Mapping[str, Tensor | None]) -> None:
        # Each rank watches its own, and a graph's results are there to be overwritten.
        if not self._timed and self.declared.sharding is None and self._replay is None:
            self._earlier.add(results, self._wrapped.values())

    def _present(self, call: Call, is_output: bool, in_backward: bool) -> list[str]:
        wanted = (is_output, in_backward)
        return [
            name
            for name, row in self._operands.items()
            if name in call and (row.is_output, row.in_backward) == wanted
        ]

    def _feature(self, call: Call, name: str) -> Any:
        if (held := operand_behind(name)) in self._operands:
            return self._tensor(call, held) if held in call else None
        if name == "window":
            sides = call["window_left"], call["window_right"]
            return None if sides == (None, None) else sides
        if name == "config":
            return self.declared.configs[call["config"]]
        return self._returns_lse if name == "return_lse" else call.get(name)

    def _buffer(self, call: Call, name: str) -> Buffer:
        buffer = Buffer(*call[name])
        if self.declared.op == "attention":
            return _storage.as_given(buffer, self._operands[name], call, self.declared.layout)
        if not self._operands[name].follows_layout:
            return buffer
        if merged := buffer.with_heads_merged():
            return merged
        raise Unsupported(f"this view of {name} cannot have the shape [B, T, H * D]")

    def _wrap_pool(self, k: Buffer, v: Buffer) -> None:
        if max(k.address, v.address) <= min(k.end, v.end) and k not in self._wrapped:
            self._wrapped.update(zip((k, v), self.framework.wrap_views((k, v)), strict=True))

    def _tensor(self, call: Call, name: str) -> Tensor:
        buffer = self._buffer(call, name)
        if buffer not in self._wrapped:
            self._wrapped[buffer] = self.framework.wrap(buffer)
        return self._wrapped[buffer]

    def _dirty(self, call: Call, outputs: list[str]) -> None:
        if not self._timed:
            self.framework.dirty_free_memory([Buffer(*call[n]).dense_bytes for n in outputs])

    def _store(self, result: Tensor, call: Call, name: str) -> None:
        if not self._timed:
            self.framework.store(result, self._buffer(call, name))
