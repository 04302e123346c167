"""One finding for each cause, and known findings."""

import json

THREE_FAULTS = """
    @declare(gqa=True)
    def f(q, k, v, *, softcap, window):
        if q.shape[3] == 13:
            raise ValueError("no tile for this width")
        if window and window[0] is not None:
            window = (window[0] + 1, window[1])
        return attend(q, k, v, window=window)
"""


def test_three_unrelated_faults_give_three_findings_which_a_known_file_covers(bench):
    run = bench.judge(THREE_FAULTS, cases=300)
    findings = run.report["findings"]
    assert len(findings) == 3, run.text
    for phrase in ("no tile for this width", "softcap", "window is one too wide"):
        assert sum(phrase in finding["diagnosis"] for finding in findings) == 1, run.text

    def with_known(entries):
        (bench.folder / "known.json").write_text(json.dumps({"version": 1, "known": entries}))
        return bench.judge(THREE_FAULTS, "--known", "known.json", "--no-shrink", cases=300)

    entries = [finding["known_entry"] for finding in findings]
    assert all(entry["failures"] > 0 for entry in with_known(entries).passed()["known"])
    assert with_known(entries[1:]).code == 1


def test_a_finding_that_needs_unusual_input_comes_last_and_says_so(bench):
    source = """
        @declare()
        def f(q, k, v, *, scale):
            if scale > 0 and q.shape[3] == 13:
                raise ValueError("no tile for this width")
            return attend(q, k, v, scale=abs(scale))
    """
    run = bench.judge(source, cases=300)
    ordinary, unusual = run.report["findings"]
    assert (ordinary["kind"], "unusual_input" in ordinary) == ("error", False)
    assert "scale" in unusual["unusual_input"]
    assert unusual["unusual_input"] in run.text
