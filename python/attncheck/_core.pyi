import enum
from collections.abc import Callable
from typing import Any, NoReturn

__version__: str
case_fields: dict[str, tuple[str, ...]]  # with their choices
item_bytes: dict[str, int]  # of each number format
precisions: tuple[str, ...]
channel_descriptor: int

class Operand:
    name: str
    is_output: bool
    in_backward: bool
    follows_layout: bool
    is_shared: bool  # batch rows or heads may share it
    dims: list[str]  # four; "" for an axis that a kernel is not shown
    dtype: str | None  # unless a case chooses it

class Parameter:
    declares: int
    fields: list[str]
    synonyms: list[str]
    needs: str
    operand: str
    in_transformers: list[str]  # its keywords there
    is_always_learnt: bool
    uses_positions: bool

operands: dict[str, dict[str, Operand]]  # by operation
parameters: dict[str, Parameter]
feature_bits: dict[str, int]  # of the plug-in header
rope_forms: dict[str, int]  # the same
excluded_fields: dict[str, list[str]]  # that cannot go with each feature
feature_conventions: dict[str, tuple[str, int]]  # each flag's operand, and the bit that declares it false

def usable_cores() -> int: ...
def check_conditions(texts: list[str], /) -> None: ...
def prepare_process() -> None: ...
def serve(open_session: Callable[[str, str], object], /) -> NoReturn: ...

class Verdict:
    outcome: str
    detail: str
    explanation: list[str]
    without_remedies: list[str]  # the same lines
    cause: str
    judged_share: float
    error_over_bound: dict[str, float]
    relative_error: dict[str, float]
    unjudged: dict[str, float]

class Depth(enum.Enum):
    VERDICT = 0
    LOCATION = 1
    CAUSE = 2

class CallVerdict:
    verdict: Verdict
    description: str
    judged: list[str]

call_format_version: int

def judge_call(
    options: dict[str, Any],
    tensors: dict[str, tuple[Any, str]],
    conventions: dict[str, Any],
    sample: bool,
    depth: Depth,
    /,
) -> CallVerdict: ...
def watch_page(
    verdict: str,
    summary: str,
    layers: list[tuple[str, str, int, int, int, float | None]],
    failures: list[tuple[str, list[str], Verdict | None]],
    notes: list[str],
    /,
) -> str: ...
def judge_rope(options: dict[str, Any], /) -> Verdict: ...
def judge_rope_qk(options: dict[str, Any], /) -> Verdict: ...
def untested_under(precision: int, /) -> str: ...

class ShardPlan:
    def __init__(self, length: int, mesh: int, block: int = 1, order: str = "contiguous") -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def mesh(self) -> int: ...
    @property
    def block(self) -> int: ...
    @property
    def order(self) -> str: ...
    @property
    def padded_length(self) -> int: ...
    @property
    def local_length(self) -> int: ...
    @property
    def block_padded_length(self) -> int: ...
    def positions(self, rank: int) -> list[int]: ...
    def gathered_positions(self) -> list[int]: ...
    def valid_length(self, rank: int) -> int: ...
    def locate(self, token: int) -> tuple[int, int]: ...
    def block_map(self, rank: int, mask: Any, keys: ShardPlan | None = None) -> list[list[int]]: ...
