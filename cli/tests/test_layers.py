"""Includes point one way, and the parts that check each other share no code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC_HEADERS = {"attncheck/plugin.h": "plug-in header", "attncheck/shard_plan.hpp": "reference"}
MAY_INCLUDE = {
    "reference": set(),
    "kernels": {"plug-in header"},
    "fuzz": {"reference", "plug-in header"},
    "reports": {"fuzz", "reference"},
    "cli": {"reports", "fuzz", "reference"},
    "python": {"fuzz", "reference", "plug-in header"},
}


def part_of(header):
    folder = header.partition("/")[0]
    return PUBLIC_HEADERS.get(header, folder if folder in (*MAY_INCLUDE, "..") else None)


@pytest.mark.parametrize("part", MAY_INCLUDE)
def test_includes_point_one_way(part):
    includes = [
        (str(path.relative_to(ROOT)), header)
        for path in (ROOT / part).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh") and "tests" not in path.parts[-2:]
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    assert any(part_of(header) == part for _, header in includes)
    assert [pair for pair in includes if part_of(pair[1]) not in {None, part, *MAY_INCLUDE[part]}] == []


def test_the_oracles_import_nothing_of_the_product():
    imported = {
        name
        for path in (ROOT / "oracles").glob("*.py")
        for name in re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)
    }
    assert "numpy" in imported
    assert not imported & {"attncheck", "ctypes"}
