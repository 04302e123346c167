"""Declarations from older and newer headers, and a plug-in's own conditions."""

import json
import subprocess

import pytest

# The example, with its declarations changed as another header would have made them.
CHANGED = """
#define attncheck_get_kernel original
#include "examples/naive_attention.c"
#undef attncheck_get_kernel
#include <stdlib.h>

ATTNCHECK_EXPORT const attncheck_kernel* attncheck_get_kernel(uint32_t index) {
  static struct { attncheck_kernel own; uint64_t newer; } k;
  static struct { attncheck_attention_declaration own; uint64_t newer; } a;
  static const char* conditions[] = {"head_dim=48", "q_len%%7=0", NULL};
  static const char* misspelt[] = {"headdim=48", NULL};
  if (index > 0) return NULL;
  k.own = *original(0);
  a.own = *k.own.attention;
  k.own.attention = &a.own;
  switch (atoi(getenv("CHANGE"))) { %s }
  return &k.own;
}
"""
REFUSED = {
    "a.own.features |= 1ull << 40": "features holds the unknown bits 0x10000000000",
    "a.own.precision |= 1u << 31": "precision holds the unknown bits",
    "a.own.dtypes |= 1 << 20": "dtypes must hold",
    "a.own.layouts = 4": "layouts holds the unknown bits",
    "a.own.strided_k = 4": "unknown level",
    "k.own.flags |= 256": "flags holds the unknown bits",
    "a.own.size = sizeof a, a.newer = 1": "attncheck_attention_declaration sets fields past",
    "k.own.size = sizeof k, k.newer = 1": "attncheck_kernel sets fields past",
    "a.own.where = misspelt": 'did you mean "head_dim"?',
}
LONGER = "a.own.size = sizeof a, k.own.size = sizeof k"
OLDER = "a.own.size = offsetof(attncheck_attention_declaration, where), a.own.where = misspelt"
WHERE = "a.own.where = conditions"
CHANGES = [*REFUSED, LONGER, OLDER, WHERE]


@pytest.fixture
def changed(attncheck, monkeypatch):
    cases = "".join(f"case {number}: {change}; break;" for number, change in enumerate(CHANGES))
    (attncheck.folder / "changed.c").write_text(CHANGED % cases)
    includes = ["-I", attncheck.root, "-I", attncheck.root / "kernels" / "include"]
    command = ["cc", "-shared", "-fPIC", *includes, "changed.c", "-o", "changed.so", "-lm"]
    subprocess.run(command, cwd=attncheck.folder, check=True)

    def run(change, command, *arguments):
        monkeypatch.setenv("CHANGE", str(CHANGES.index(change)))
        return attncheck(command, "changed.so", *arguments)

    return run


def test_what_would_go_untested_is_refused_and_defaults_are_not(attncheck, changed):
    case = attncheck.case(dtype="fp32", q_len=3, head_dim=4)
    for change, complaint in REFUSED.items():
        run = changed(change, "replay", case)
        assert (run.code, complaint in run.err) == (3, True), (change, run.err)
    assert [changed(change, "replay", case).code for change in (LONGER, OLDER)] == [0, 0]


def test_cases_are_drawn_to_meet_a_plug_ins_conditions(changed):
    cases = [json.loads(line) for line in changed(WHERE, "generate", "--cases", 30).out.splitlines()]
    assert [(case["head_dim"], case["q_len"] % 7) for case in cases] == [(48, 0)] * 30
