"""Turns an exception into what a finding shows: the user's traceback, and none of ours."""

import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple, TypeVar

from attncheck._frameworks import Framework
from attncheck._kernel import Unsupported
from attncheck._passes import BadResult

_Item = TypeVar("_Item")

_PACKAGE = Path(__file__).parent
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_FRAMES, _MOST_MESSAGE_LINES, _LONGEST_LINE = 8, 8, 400
# PyTorch adds these lines to every CUDA error.
_STOCK_ADVICE = (
    "Search for `cudaError",
    "For debugging consider passing",
    "Compile with `TORCH_USE_CUDA_DSA`",
)
# The phrases are those of Triton, PyTorch's dispatcher and Pallas, which name no GPU.
_WANTS_GPU = re.compile(
    r"(?<![a-z])(cuda|cudnn|gpus?|nvidia)(?![a-z])|0 active drivers|\(cpu tensor\?\)"
    r"|with arguments from the 'CPU' backend|Only interpret mode is supported on CPU",
    re.IGNORECASE,
)


class Problem(NamedTuple):
    kind: str  # "unsupported", "error", "memory" or "crash"; "unavailable" and "bad-input" end the run
    text: str
    notes: tuple[str, ...] = ()
    cause: str = ""  # the same for failures that are one finding
    spoils_process: bool = False


class Reported(Exception):
    """Carries a problem that is already in words."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.text)
        self.problem = problem


def _is_ours(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return frame.filename.startswith("<frozen") or (
        _PACKAGE in path.parents and path.parent.name != "adapters"
    )


def _both_ends(items: list[_Item], most: int) -> list[_Item]:
    return items if len(items) <= most else items[: most // 2] + items[-(most // 2) :]


def _message_lines(error: BaseException) -> list[str]:
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    telling = [line for line in lines if line.strip() and not line.startswith(_STOCK_ADVICE)]
    return _both_ends([line[:_LONGEST_LINE] for line in telling], _MOST_MESSAGE_LINES)


def _their_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame)]
    # Within an installed library, only where it was entered and where it raised can help.
    installed = [not _INSTALLED.isdisjoint(Path(frame.filename).parts) for frame in frames]
    inner = [0 < n < len(frames) - 1 and all(installed[n - 1 : n + 2]) for n in range(len(frames))]
    return _both_ends([frame for frame, skip in zip(frames, inner, strict=True) if not skip], _MOST_FRAMES)


def _first_cause(error: BaseException) -> BaseException:
    """PyTorch's compiler keeps its cause in an attribute, and Triton adds a link for each call."""
    chain = [error]
    while True:
        cause = chain[-1].__cause__ or getattr(chain[-1], "inner_exception", None)
        if not isinstance(cause, BaseException) or any(cause is link for link in chain):
            return chain[-1]
        chain.append(cause)


def _complaint_after_source(error: BaseException) -> str:
    """Triton's errors start with a place, go on with the source there, and only then say what is wrong."""
    if not re.match(r".*at \d+:\d+:\n", str(error)):
        return ""
    return str(_first_cause(error)).strip().rpartition("\n")[2].strip()[:_LONGEST_LINE]


def headline(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")[:_LONGEST_LINE]
    message = f"{first_line} {_complaint_after_source(error)}".strip()
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def their_traceback(error: BaseException) -> tuple[str, ...]:
    lines = ["Traceback (most recent call last):"]
    for frame in _their_frames(error):
        lines.append(f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}')
        lines += [f"    {frame.line}"] if frame.line else []
    lines += _message_lines(error)
    if (first := _first_cause(error)) is not error:
        lines.append(f"It came from {headline(first)}")
    if isinstance(error, ModuleNotFoundError):
        lines.append(installing_advice())
    return tuple(lines)


def installing_advice() -> str:
    return f"Install it for {sys.executable}, or name another Python in ATTNCHECK_PYTHON."


def _without_numbers(text: str) -> str:
    """One check may complain of any size, and of any of the inputs."""
    return re.sub(r"[-+.\d]+|(?<![a-z])(query|key|value|attn_bias|[qkv])(?![a-z])", "", text)[:40]


def _wants_gpu(error: BaseException) -> bool:
    # `assert q.is_cuda` has no message.
    asserted = [frame.line or "" for frame in _their_frames(error)[-1:] if isinstance(error, AssertionError)]
    return any(_WANTS_GPU.search(text) for text in [headline(error), *asserted])


def _no_gpu(error: BaseException) -> Problem:
    advice = 'If it is meant to run on a CPU, declare device="cpu", and this error becomes a finding.'
    if "0 active drivers" in str(error):
        advice = "To run a Triton kernel on the CPU, set TRITON_INTERPRET=1."
    text = f"no GPU: the kernel seems to need one. On the CPU it raised {headline(error)}"
    return Problem("unavailable", text, (*their_traceback(error), advice))


def problem_of(error: BaseException, framework: Framework) -> Problem:
    if isinstance(error, Reported):
        return error.problem
    if isinstance(error, Unsupported):
        return Problem("unsupported", str(error) or "the kernel refused it")
    if isinstance(error, BadResult):
        return Problem("error", str(error), cause=_without_numbers(str(error))[:16])
    place = "".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in _their_frames(error)[-1:])
    if isinstance(error, SystemExit):
        return Problem("crash", f"the kernel called exit({error.code!r})", their_traceback(error), place)
    if framework.fell_back_to_cpu and _wants_gpu(error):
        return _no_gpu(error)
    text = headline(error)
    # A failed launch or graph capture can make every later call fail.
    spoils = framework.on_gpu and re.search("CUDA error|cudaError|CUDA_ERROR|capture", text) is not None
    cause = place + _without_numbers(_complaint_after_source(error) or text)
    return Problem("error", f"the kernel raised {text}", their_traceback(error), cause, spoils)
