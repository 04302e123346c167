"""Two mistakes in the softmax's maximum, which windows and ALiBi make look alike."""

import pytest

KERNEL = """
    np.seterr(all="ignore")

    @declare(dtypes=["bf16", "fp16"], cross=True, head_dims=[32, 64], causal_align="bottom-right",
             empty_rows="never", supports=lambda case: case.causal)
    def f(q, k, v, *, causal, window, alibi_slopes):
        rows, keys = q.shape[2], k.shape[2]
        i, j = np.arange(rows)[:, None], np.arange(keys)
        position = i + keys - rows
        scores = q.astype("f4") @ k.astype("f4").mT * np.float32(q.shape[3] ** -0.5)
        if alibi_slopes is not None:
            scores = scores + (alibi_slopes[:, None, None] * ({distance})).astype("f4")
        left = keys if window is None or window[0] is None else window[0]
        seen = (j <= position) & (position - j <= left)
        top = np.where(seen, scores, -np.inf).max(-1, keepdims=True)
        {mistake}
        weights = np.exp(np.where(seen, scores, -np.inf) - top)
        out = weights.astype(q.dtype).astype("f4") @ v.astype("f4") / weights.sum(-1, keepdims=True)
        return out.astype(q.dtype)
"""
# As vLLM 0.20.0: ALiBi lacks the query's row, and 16 queries start at one tile of 32 keys.
HIDDEN_START = KERNEL.format(
    distance="j - position + i",
    mistake="first_tile = np.maximum(position - i % 16 - left, 0) // 32;"
    " top = np.where((position - left) // 32 > first_tile, np.maximum(top, 0), top)",
)
BEFORE_MASKING = KERNEL.format(
    distance="j - position",
    mistake="visited = np.add.reduceat(seen, j[::32], 1)[:, j // 32] > 0;"
    " top = np.where(visited, scores, -np.inf).max(-1, keepdims=True)",
)
CAUSES = {HIDDEN_START: "set to 0 for a tile with no visible key", BEFORE_MASKING: "taken before masking"}
WITH_ALIBI = {"q_len": 93, "kv_len": 106, "window_left": 0, "alibi": "random"}


def finding_on(bench, source, **case):
    common = {"dtype": "fp16", "head_dim": 32, "causal": True, "causal_align": "bottom-right"}
    return bench.replay(bench.write(source), **{**common, **case}).finding


@pytest.mark.parametrize(
    ("source", "case"),
    [
        pytest.param(HIDDEN_START, WITH_ALIBI, id="hidden-start-under-alibi"),
        pytest.param(
            HIDDEN_START, {**WITH_ALIBI, "dtype": "bf16", "q_len": 824, "kv_len": 838}, id="too-long-to-grow"
        ),
        pytest.param(BEFORE_MASKING, {**WITH_ALIBI, "seed": 344929}, id="before-masking-under-alibi"),
        pytest.param(
            BEFORE_MASKING,
            {"q_len": 1, "kv_len": 3, "window_left": 0, "values": "peaked"},
            id="small-weights",
        ),
    ],
)
def test_each_gets_its_own_cause(bench, source, case):
    finding = finding_on(bench, source, **case)
    assert finding["case"].get("alibi") == case.get("alibi")
    assert [cause for cause in CAUSES.values() if cause in finding["diagnosis"]] == [CAUSES[source]]


def test_the_remainder_of_a_windows_first_key_is_no_rule_on_the_length(bench):
    finding = finding_on(bench, HIDDEN_START, q_len=2, kv_len=47, window_left=14, values="negative")
    assert (finding["size_rules"], "kv_len %" in finding["diagnosis"]) == ([], False)


@pytest.mark.soak
@pytest.mark.parametrize("source", CAUSES, ids=CAUSES.values())
def test_a_gate_gives_one_finding(bench, source):
    sizes = ("--cases", 1200, "--where", "q_len=..1200", "--where", "kv_len=..2000")
    assert CAUSES[source] in bench.command("gate", bench.write(source), *sizes).finding["diagnosis"]
