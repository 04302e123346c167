"""Includes point one way, and the parts that check each other share no code."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PUBLIC_HEADERS = {
    "attncheck/plugin.h": "plug-in header",
    "attncheck/shard_plan.hpp": "reference",
    "reports/wording/wording.hpp": "wording",
    "reports/html/watch_page.hpp": "wording",
}
MAY_INCLUDE = {
    "reference": set(),
    "kernels": {"plug-in header"},
    "fuzz": {"reference", "plug-in header"},
    "tools": {"fuzz", "reference", "plug-in header"},
    "reports": {"wording", "tools", "fuzz", "reference"},
    "cli": {"reports", "tools", "fuzz", "reference"},
    "python": {"wording", "tools", "fuzz", "reference", "plug-in header"},
}
# The folders of fuzz/. Each may include those before it on its side of the pipe, and the shared ones.
SHARED = ["case", "inputs", "storage", "machine", "protocol"]
SIDES = [
    [*SHARED, "device", "judge", "runner", "probe", "worker"],
    [*SHARED, "shrink", "generate", "process", "isolate", "findings", "campaign"],
]


def includes_in(folder):
    return [
        (str(path.relative_to(ROOT)), header)
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".hpp", ".cu", ".cuh") and "tests" not in path.parts[-2:]
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]


def part_of(header):
    folder = header.partition("/")[0]
    return PUBLIC_HEADERS.get(header, folder if folder in (*MAY_INCLUDE, "..") else None)


@pytest.mark.parametrize("part", MAY_INCLUDE)
def test_includes_point_one_way(part):
    includes = includes_in(part)
    assert any(part_of(header) == part for _, header in includes)
    assert [pair for pair in includes if part_of(pair[1]) not in {None, part, *MAY_INCLUDE[part]}] == []


def test_each_folder_of_the_core_is_on_one_side_and_none_is_in_a_cycle():
    folders = {path.parts[len(ROOT.parts) + 1] for path in (ROOT / "fuzz").rglob("*.[ch]pp")}
    assert folders - {"tests"} == {*SIDES[0], *SIDES[1]}
    for side in SIDES:
        for place, folder in enumerate(side):
            allowed = tuple(f"fuzz/{earlier}/" for earlier in side[: place + 1])
            own = [pair for pair in includes_in(f"fuzz/{folder}") if pair[1].startswith("fuzz/")]
            assert [pair for pair in own if not pair[1].startswith(allowed)] == []


def test_the_oracles_import_nothing_of_the_product():
    imported = {
        name
        for path in (ROOT / "oracles").glob("*.py")
        for name in re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)
    }
    assert "numpy" in imported
    assert not imported & {"attncheck", "ctypes"}


@pytest.mark.parametrize("feature", ["sink", "alibi|slopes"])
def test_few_files_of_the_harness_name_a_feature(feature):
    """Its own file, its equation and bounds, the structs, its sentences and the public signatures."""
    naming = [
        str(path.relative_to(ROOT))
        for folder in ("reference", "fuzz", "reports", "cli", "python")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".c", ".cpp", ".hpp", ".py", ".pyi")
        and not {"tests", "adapters"} & {*path.relative_to(ROOT).parts}
        and re.search(feature, path.read_text(), re.IGNORECASE)
    ]
    assert 0 < len(naming) <= 12, naming


def test_each_feature_is_in_the_table():
    folder = ROOT / "fuzz/case/features"
    sources = "".join(path.read_text() for path in folder.glob("*.cpp"))
    listed = re.findall(r"&(\w+)\(\)", (folder / "table.cpp").read_text())
    assert sorted(re.findall(r"^const Feature& (\w+)\(\) \{", sources, re.MULTILINE)) == sorted(listed) != []
