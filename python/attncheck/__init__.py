"""Tells whether an attention or RoPE kernel is right, and if not, what it did wrong.

PYTEST_DONT_REWRITE: pytest would warn if the package of one of its plug-ins was imported before it started.
"""

from attncheck import _processor  # noqa: F401  (it must come before the extension)
from attncheck._asserts import InconclusiveWarning, assert_attention
from attncheck._core import ShardPlan, __version__
from attncheck._decorators import attention
from attncheck._judged import JudgedCall, WrongResult
from attncheck._kernel import Case, Kernel, Unsupported
from attncheck._operations.merge import merge
from attncheck._operations.rope import rope
from attncheck._operations.rope_asserts import assert_rope
from attncheck._runs import fuzz, gate, replay
from attncheck._watch import Watch, watch

__all__ = [
    "Case",
    "InconclusiveWarning",
    "JudgedCall",
    "Kernel",
    "ShardPlan",
    "Unsupported",
    "Watch",
    "WrongResult",
    "__version__",
    "assert_attention",
    "assert_rope",
    "attention",
    "fuzz",
    "gate",
    "merge",
    "replay",
    "rope",
    "watch",
]
