"""The reference and the oracles agree on generated cases, and those cases reach every feature."""

from collections import Counter

import numpy as np
import pytest

from oracles.agreement import disagreements
from oracles.exports import DTYPES, Export

OPTIONS = [
    "causal",
    "prefix",
    "softcap",
    "scale",
    "segments",
    "kv_lens",
    "mask",
    "bias",
    "alibi",
    "mesh",
    "sinks",
    "dsinks",
    "dbias",
    "dlse",
    "q_lens",
]
FORWARD_ONLY = ["page_table", "kv_pool", "key_indices", "new_keys", "kv_dtype", "q_dtype", "scales"]


def attention_features(export: Export) -> dict[str, bool]:
    case, tensors = export.case, export.tensors
    q, k, v = (tensors[name].shape for name in "qkv")
    aligned = case.get("causal", False) and q[2] != k[2]
    features = {name: name in case for name in [*OPTIONS, "window_left", "window_right"]}
    features |= {dtype: case["dtype"] == dtype for dtype in DTYPES}
    features |= {
        "top-left": aligned and "causal_align" not in case,
        "bottom-right": aligned and case.get("causal_align") == "bottom-right",
        "gqa": 1 < k[1] < q[1],
        "one KV head": 1 == k[1] < q[1],
        "Sq < Sk": q[2] < k[2],
        "Sq > Sk": q[2] > k[2],
        "Dv != D": v[3] != q[3],
        "empty rows": bool((tensors["lse"] == -np.inf).any()),
        "bias of -inf": "bias" in tensors and bool((tensors["bias"] == -np.inf).any()),
        "sampled rows": "rows" in tensors,
    }
    features |= {
        "per-sequence": case.get("causal_align") == "per-sequence",
        "packed queries": case.get("q_storage") == "packed",
        "packed keys": case.get("kv_storage") == "packed",
    }
    features |= {f"{name}, backward": used and "dq" in tensors for name, used in features.items()}
    return features | {name: name in case for name in FORWARD_ONLY}


def rope_features(export: Export) -> dict[str, bool]:
    case, tensors = export.case, export.tensors
    _, heads, _, half = tensors["cos"].shape
    rounding, pairing = case.get("rounding", "bf16-ordered"), case.get("pairing", "split")
    features = {
        "more than 16 heads": heads > 16,
        "half dim no power of two": half & (half - 1) != 0,
        "fusion shows": tensors["out"].tobytes() != tensors["out_unfused"].tobytes(),
        "fused cosine": "out_cos_fused" in tensors,
    }
    features |= {f"{name} x": tensors["x"].dtype == dtype for name, dtype in DTYPES.items()}
    features |= {f"{name} tables": tensors["cos"].dtype == dtype for name, dtype in DTYPES.items()}
    return features | {
        f"{one} and {other}": (rounding, pairing) == (one, other)
        for one in ("bf16-ordered", "single")
        for other in ("split", "interleaved")
    }


def check_all(exports, features_of) -> None:
    reached = Counter()
    for export in exports:
        assert not disagreements(export), export.case
        reached.update({name: int(used) for name, used in features_of(export).items()})
    assert reached
    assert [name for name, count in reached.items() if count < 3] == []


def test_attention_agrees_to_float64_rounding(attncheck):
    check_all(attncheck.generated(600, seed=1, op="attention", kv_len="1..400"), attention_features)


def test_new_keys_that_are_no_codes_agree(attncheck):
    for export in attncheck.generated(20, seed=1, new_values="between,beyond", kv_len="1..100"):
        assert not disagreements(export), export.case


def test_rope_agrees_bit_for_bit(attncheck):
    check_all(attncheck.generated(200, seed=1, op="rope"), rope_features)


@pytest.mark.parametrize("pairing", ["split", "interleaved"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_rope_of_any_rounding_exports_the_exact_rotation(attncheck, dtype, pairing):
    export = attncheck.export(
        op="rope",
        dtype=dtype,
        table_dtype="fp32",
        heads=3,
        q_len=9,
        head_dim=12,
        rounding="any",
        pairing=pairing,
    )
    assert not disagreements(export)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(2, 12))
def test_many_more_cases_agree(attncheck, seed):
    check_all(attncheck.generated(1500, seed, op="attention"), attention_features)
    check_all(attncheck.generated(500, seed, op="rope"), rope_features)
