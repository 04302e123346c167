"""Importing this refuses a CPU on which the extension would die of an illegal instruction."""

from pathlib import Path

_NEEDED = {"avx2", "fma", "f16c"}


def missing_instructions(cpuinfo: str) -> set[str]:
    flags = next((line for line in cpuinfo.splitlines() if line.startswith("flags")), None)
    return set() if flags is None else _NEEDED - set(flags.split())


_CPUINFO = Path("/proc/cpuinfo")
if _CPUINFO.exists() and (_missing := missing_instructions(_CPUINFO.read_text())):
    raise ImportError(
        f"this CPU lacks {', '.join(sorted(_missing))}; attncheck takes a Haswell, a Zen, or later"
    )
