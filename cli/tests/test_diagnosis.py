"""Findings name the cause."""

import pytest

CAUSES = {
    "head-dim-cap": ["Channel 32 of out is left at zero", "Fails when head_dim > 32"],
    "pad-keys-leak": ["63 keys with score 0 and value 0", "kv_len is not a multiple of 64"],
    "window-too-wide": ["the window is one too wide on the left"],
    "backward-window-exclusive": ["leave out the window's leftmost key"],
    "lone-key-tile-dropped": ["does not see the last key", "kv_len % 64 = 1"],
    "gqa-heads-interleaved": ["reads KV head h % kv_heads"],
    "scale-from-padded-head-dim": ["padded to a multiple of 32"],
    "bias-scaled": ["added before the scale"],
    "softcap-slope-missing": ["derivative is left out"],
    "delta-missing-from-dk": ["Delta = rowsum(dO * O) is left out", "Within bounds: out, dq and dv"],
    "mesh-local-positions": ["local position in the shard", "rank 1"],
    "lse-in-base-2": ["declare lse_base"],
    "undeclared-tf32": ["precision tf32"],
    "output-truncated": ["errs toward zero"],
    "offset-32-bit": ["offsets past 2^31"],
    "empty-row-nan": ["NaN", "queries that see no key"],
    "rope-one-rounding": ["declare rounding single"],
    "rope-tables-cached": ["something is kept from that call"],
    "max-before-scale": ["the cause is unknown", "a scale that is not positive"],
}


@pytest.mark.parametrize("fault", CAUSES)
def test_the_diagnosis_of(attncheck, fault):
    sizes = ("--where", "q_len=1..80", "--where", "heads=1..6", "--where", "batch=1..3")
    run = attncheck.reported("fuzz", f"fault:{fault}", "--seed", 1, "--cases", 2000, "--fail-fast", *sizes)
    (finding,) = run.report["findings"]
    for phrase in CAUSES[fault]:
        assert phrase in finding["diagnosis"], run.out
