"""The manual's examples run and print what it shows, and its links lead somewhere.

Those of serving.md, rope.md, merging.md and bad-layer.md are tested beside their features."""

import json
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

CANDIDATE = """
import attncheck, numpy as np

def attention(q, k, v, scale):
    scores = np.float32(scale) * (q.astype("f") @ k.astype("f").swapaxes(2, 3))
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return (weights @ v.astype("f") / weights.sum(3, keepdims=True)).astype(q.dtype)
"""


def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page, language=""):
    return [
        token.content for token in parsed(ROOT / page) if token.type == "fence" and token.info == language
    ]


def assert_shows(run, shown):
    """The lines come in this order, with others between them. "..." stands for any text."""
    printed = iter(run.text.splitlines())
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, real) for real in printed), f"{line}\nis not in\n{run.text}"


@pytest.fixture
def shell(bench, monkeypatch):
    """Runs commands as the manual has them, with one worker."""
    wrapper = bench.write(
        f'#!/bin/sh\nexec "{bench.executable}" "$@" --jobs 1\n', "bin/attncheck", prelude=""
    )
    wrapper.chmod(0o755)
    path = f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"
    monkeypatch.setenv("PATH", path)
    monkeypatch.setenv("ATTNCHECK_PYTHON", sys.executable)
    return lambda commands: bench.execute("sh", "-ec", commands, PATH=path, ATTNCHECK_DEVICE="cpu")


def test_the_tutorial(bench, shell):
    if find_spec("triton") is None:
        pytest.skip("needs Triton")
    page = "docs/tutorial.md"
    setup, find, keep = blocks(page, "sh")
    finding, summary = blocks(page)
    source = (ROOT / "examples" / "tutorial" / "flash.py").read_text()
    assert blocks(page, "python")[0] in source

    bench.write(source, "flash.py", prelude="")
    run = shell(setup + find)
    assert run.code == 1
    assert_shows(run, finding)

    wrong, right = (line[1:] for line in blocks(page, "diff")[0].splitlines())
    bench.write(source.replace(wrong, right), "flash.py", prelude="")
    run = shell(setup + keep)
    assert run.code == 0, run.text
    assert_shows(run, summary)


def test_the_training_kernel_passes_and_fails_as_shown(bench, shell):
    page = "docs/training.md"
    source, command = blocks(page, "python")[0], blocks(page, "sh")[0].strip()
    bench.write(source, "train.py", prelude="")
    assert shell(f"{command} --report report").passed()["error_over_bound"]["dk"] > 0
    bench.write(source.replace(" - delta", ""), "train.py", prelude="")
    assert_shows(shell(f"{command} --fail-fast"), blocks(page)[0])


def test_the_finding_that_is_explained_is_real(shell):
    assert_shows(shell(blocks("docs/findings.md", "sh")[0]), blocks("docs/findings.md")[0])


def test_a_run_that_was_cut_short_does_not_list_what_it_did_not_get_to(shell):
    run = shell("attncheck gate fault:head-dim-cap --fail-fast --no-shrink")
    assert "because of --fail-fast" in run.text
    assert "no such case was drawn" not in run.text


def test_the_known_entry_excuses_its_bug_and_no_other(bench, shell):
    page = "docs/known-bugs.md"
    bench.write(blocks(page, "json")[0], "known.json", prelude="")
    for command, shown, code in zip(blocks(page, "sh"), blocks(page), (1, 0), strict=True):
        run = shell(command)
        assert run.code == code, run.text
        assert_shows(run, shown)
    other = command.strip().replace("backward-window-exclusive", "window-too-wide")
    assert shell(f"{other} --fail-fast --no-shrink").code == 1


@pytest.mark.parametrize("page", ["findings.md", "known-bugs.md"])
def test_the_lines_that_are_explained_are_the_terminals(page):
    table = (ROOT / "docs" / page).read_text().split("| It says |")[1].split("\n\n")[0]
    phrases = re.findall(r"^\| `(.+?)`", table, re.MULTILINE)
    source = (ROOT / "reports" / "phrases.cpp").read_text()
    assert phrases
    assert [phrase for phrase in phrases if phrase not in source] == []


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("", "", ""),
        ("np.float32(scale)", "np.float32(scale * 1.1)", "1.1 times"),
        (
            "    scores =",
            "    if q.shape[3] == 64: raise attncheck.Unsupported('too wide')\n    scores =",
            "too wide",
        ),
        ("def attention", "def", "SyntaxError"),
    ],
    ids=["right", "wrong", "refuses", "does not load"],
)
@pytest.mark.usefixtures("shell")
def test_the_grader(bench, old, new, said):
    task, grader = blocks("docs/grading.md", "python")
    bench.write(task, "task.py", prelude="")
    bench.write(CANDIDATE.replace(old, new), "candidate.py", prelude="")
    names = {}
    exec(grader, names)
    is_right, feedback = names["grade"](bench.folder, seed=1, cases=20)
    assert is_right == (old == new), feedback
    assert said in feedback


def test_a_kernel_with_the_bug_of_the_readme_gets_its_finding(bench):
    """This stands in for vLLM, which needs a GPU. vLLM declares roundings, so its bound is wider."""
    source = """
        import ml_dtypes

        @declare(dtypes=["bf16", "e4m3"], kv_dtypes=["same", "e4m3"], head_dims=[32], layout="bshd",
                 where=["causal=true"])
        def kernel(q, k, v, *, causal, cu_seqlens_q, page_table, kv_lens, k_scale, v_scale):
            out = np.zeros(q.shape, ml_dtypes.bfloat16)
            for b, length in enumerate(kv_lens):
                rows, pages = slice(*cu_seqlens_q[b : b + 2]), page_table[b, : -(-length // k.shape[1])]
                keys, values = (x[pages].reshape(-1, *x.shape[2:])[:length].astype("f") for x in (k, v))
                if k_scale is not None and q.dtype == out.dtype:
                    keys, values = keys * k_scale, values * v_scale
                heads_first = (x.swapaxes(0, 1)[None] for x in (q[rows].astype("f"), keys, values))
                out[rows] = attend(*heads_first, causal=causal)[0].swapaxes(0, 1)
            return out
    """
    case = {"head_dim": 32, "causal": True, "q_storage": "packed", "kv_storage": "paged"}
    run = bench.replay(bench.write(source), **case, q_dtype="e4m3", scales="tensor", scales_q=False)
    finding = blocks("README.md")[0]
    assert_shows(run, finding[: finding.index("+-")] + "...")


def anchors_of(page):
    tokens = parsed(page)
    titles = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    """Each as its file and its anchor, but for those to the web."""
    inline = (child for token in parsed(page) for child in token.children or ())
    targets = (child.attrs["href"] for child in inline if child.type == "link_open")
    parts = (target.partition("#") for target in targets if not target.startswith("https://"))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    anchors = {path: anchors_of(path) for path in {path for path, anchor in links_of(page) if anchor}}
    assert [
        f"{path.name}#{anchor}"
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors[path])
    ] == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links_of(PAGES[0])}


def test_every_known_bug_is_on_the_page_of_bugs():
    page = (ROOT / "docs" / "bugs-found.md").read_text()
    for path in (ROOT / "examples" / "known").glob("*.json"):
        names = {path.stem, *(entry["reason"] for entry in json.loads(path.read_text())["known"])}
        assert [name for name in names if f"`{name}`" not in page] == [], path.name
