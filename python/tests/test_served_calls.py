"""assert_attention, saved calls and watch, on ragged, packed, paged and quantised calls."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import serving_numpy as kernels
from plain_numpy import attend, gradients

import attncheck

KERNELS = Path(kernels.__file__)
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
CONVENTIONS = {"layout": "bshd", "causal_align": "per-sequence"}


def normal(*shape, seed=0, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


# Three sequences, of which one is empty, and two spare tokens.
Q, CU_Q, KV_LENS = normal(8, 4, 16), np.array([0, 1, 1, 6]), np.array([9, 0, 6])
K, V = normal(7, 4, 2, 16, seed=1), normal(7, 4, 2, 16, seed=2)
TABLE = np.array([[5, 0, 3], [-1, -1, -1], [6, 2, 2147480000]])
LISTS = {"kv_indptr": [0, 3, 3, 5], "kv_indices": [5, 0, 3, 6, 2], "last_page_len": [1, 0, 2]}
PAGED = {"cu_seqlens_q": CU_Q, "page_table": TABLE, "kv_lens": KV_LENS, "causal": True}
PLAIN = {"window": None, "return_lse": False}


def failure(*arguments, **keywords):
    with pytest.raises(attncheck.WrongResult) as caught:
        attncheck.assert_attention(*arguments, **keywords)
    return caught.value.result


def only_right_passes(out, *arguments, at=0, **keywords):
    assert attncheck.assert_attention(out, *arguments, **keywords).passed
    wrong = out.copy()
    wrong[at] += BF16(0.25)
    return failure(wrong, *arguments, **keywords)


def test_a_paged_call_by_its_table_or_its_lists_in_either_layout():
    out, lse = kernels.paged(Q, K, V, **PAGED, window=None, return_lse=True)
    out[6:] = np.nan
    wrong = only_right_passes(out, Q, K, V, **PAGED, lse=lse, **CONVENTIONS, at=(4, 1, 7))
    assert "That is query 3 of sequence 2: out[4,1,7] as it is packed" in wrong.diagnosis
    pools = [x.swapaxes(1, 2) for x in (K, V)]
    only_right_passes(out, Q, *pools, cu_seqlens_q=CU_Q, **LISTS, causal=True, causal_align="bottom-right")
    lse[3, 5] += 1
    assert "lse[3,5] as it is packed" in failure(out, Q, K, V, **PAGED, lse=lse, **CONVENTIONS).diagnosis
    assert 'causal_align="per-sequence"' in failure(out, Q, K, V, **PAGED, layout="bshd").diagnosis


def test_tensors_of_pytorch_and_only_the_pages_in_use():
    torch = pytest.importorskip("torch")
    codes = [x.astype(E4M3) for x in (K, V)]
    out = kernels.paged(Q, codes[0].astype("f") * 0.3, codes[1].astype("f") * 3, **PAGED, **PLAIN)
    out, q = (torch.tensor(x.astype("f")).bfloat16() for x in (out, Q))
    pools = [torch.tensor(x.astype("f")).to(torch.float8_e4m3fn) for x in codes]
    given = {name: torch.tensor(x) for name, x in {**PAGED, "k_scale": 0.3, "v_scale": 3.0}.items()}
    assert attncheck.assert_attention(out, q, *pools, **given, **CONVENTIONS).passed
    # A copy of this pool would take 2 TB.
    vast = [np.broadcast_to(x[:1], (2**33, *x.shape[1:])) for x in (K, V)]
    assert attncheck.assert_attention(
        kernels.paged(Q, *vast, **PAGED, **PLAIN), Q, *vast, **PAGED, **CONVENTIONS
    ).passed


def test_packed_keys_with_gradients():
    k, v, do, cu_k = normal(16, 2, 16, seed=1), normal(16, 2, 16, seed=2), normal(8, 4, 16), [0, 9, 9, 15]
    results = {name: np.zeros_like(x) for name, x in {"out": Q, "dq": Q, "dk": k, "dv": v}.items()}
    for b in (0, 2):
        own, keys = slice(*CU_Q[b : b + 2]), slice(*cu_k[b : b + 2])
        one = [x.swapaxes(0, 1)[None] for x in (do[own], Q[own], k[keys], v[keys])]
        out = attend(*one[1:])
        for name, x in zip(results, (out, *gradients(*one, out, None, features={})), strict=True):
            results[name][own if name in ("out", "dq") else keys] = x[0].swapaxes(0, 1)
    call = {"q": Q, "k": k, "v": v, "do": do, "cu_seqlens_q": CU_Q, "cu_seqlens_k": cu_k, "max_kv_len": 20}
    assert set(attncheck.assert_attention(**results, **call).errors) == set(results)
    results["dk"][11, 1, 2] += BF16(0.5)
    assert "key 2 of sequence 2: dk[11,1,2]" in failure(**results, **call).diagnosis


def test_a_dense_batch_with_lengths_and_a_mask_of_keys():
    q, k, v = normal(2, 4, 5, 8), normal(2, 2, 9, 8, seed=1), normal(2, 2, 9, 8, seed=2)
    mask = np.arange(9) != np.array([3, 1])[:, None, None, None]
    out = attend(q, k, v, mask=mask, kv_lens=np.array([9, 4]), causal=True, offset=np.int64(4))
    out[1] = attend(q[1:], k[1:, :, :4], v[1:, :, :4], mask=mask[1:, ..., :4], causal=True, offset=2)[0]
    out[1, :, 2:] = q[1, :, 2:] = np.nan
    lengths = {"q_lens": [5, 2], "kv_lens": [9, 4], "causal_align": "per-sequence"}
    only_right_passes(out, q, k, v, mask=mask, causal=True, **lengths, at=(1, 0, 1))


def extending(kind="head", dtype=E4M3):
    shape = {"tensor": (), "head": (2,), "token": (28, 1, 2)}[kind]
    k, v = ((x.reshape(28, 1, 2, 16).astype("f") * 20).astype(dtype) for x in (K, V))
    return (Q, k, v), {
        "cu_seqlens_q": CU_Q,
        "kv_indptr": np.array([0, 4, 4, 6]),
        "kv_indices": np.array([20, 3, 7, 8, 27, 0]),
        "k_new": normal(8, 2, 16, seed=3),
        "v_new": normal(8, 2, 16, seed=4),
        "k_scale": np.float32(0.03 + np.random.default_rng(1).random(shape) / 20),
        "v_scale": np.float32(0.03 + np.random.default_rng(2).random(shape) / 20),
        "causal": True,
    }


@pytest.mark.parametrize(("kind", "dtype"), [("tensor", E4M3), ("head", np.int8), ("token", E4M3)])
def test_a_quantised_cache_with_new_keys_is_judged_saved_and_replayed(bench, kind, dtype):
    inputs, given = extending(kind, dtype)
    only_right_passes(kernels.extend(*inputs, **given), *inputs, **given, **CONVENTIONS)
    out = kernels.extend(*inputs, **given | {"v_scale": None})
    wrong = failure(out, *inputs, **given, **CONVENTIONS, save=bench.folder)
    assert "v_scale" in wrong.cause
    assert bench.command("replay", f"{KERNELS}:extend", wrong.file).passed()["passed"] == 1


@pytest.mark.parametrize(("kind", "dtype"), [("tensor", E4M3), ("head", np.int8)])
def test_new_keys_count_as_given_or_as_the_cache_stores_them(kind, dtype):
    inputs, given = extending(kind, dtype)

    def attending_to(convert, names="kv", tokens=slice(None)):
        changed = {f"{name}_new": given[f"{name}_new"].astype("f") for name in names}
        for name in names:
            new, scale = changed[f"{name}_new"], given[f"{name}_scale"][..., None]
            new[tokens] = convert(new[tokens] / scale).astype("f") * scale
        return kernels.extend(*inputs, **given | changed)

    nearest = np.rint if dtype == np.int8 else lambda x: x.astype(dtype)
    coarser = np.trunc if dtype == np.int8 else lambda x: x.astype(ml_dtypes.float8_e5m2)
    for out in (attending_to(nearest), attending_to(nearest, "v"), attending_to(nearest, tokens=slice(1))):
        only_right_passes(out, *inputs, **given, **CONVENTIONS)
    failure(attending_to(coarser), *inputs, **given, **CONVENTIONS)


def test_a_quantised_q():
    q, k, v = (normal(1, 2, 6, 8, seed=n, dtype=E4M3) for n in range(3))
    out = attend(q.astype(float) * 0.5, k.astype(float) * 3, v.astype(float) * 0.1).astype(BF16)
    only_right_passes(out, q, k, v, q_scale=0.5, k_scale=3.0, v_scale=0.1)


def test_lists_of_keys_are_judged_saved_and_replayed(bench):
    q, pool = normal(2, 2, 4, 16), normal(3, 8, 1, 16, seed=1)
    lists = np.array([[17, -1, 3], [3, 4, 23], [-1, -1, -1], [-1, 9, 0]])
    out = kernels.sparse_mla(q, pool, pool[..., :8], key_indices=lists)
    wrong = only_right_passes(
        out, q, pool, pool[..., :8], key_indices=lists, layout="bshd", save=bench.folder
    )
    assert bench.command("replay", f"{KERNELS}:sparse_mla", wrong.file).passed()["passed"] == 1
    source = KERNELS.read_text().replace(
        "k[slots[slots >= 0] // 8, slots[slots >= 0] % 8]", "k[slots // 8, slots % 8]"
    )
    finding = bench.command("replay", f"{bench.write(source, prelude='')}:sparse_mla", wrong.file).finding
    assert (finding["case"]["key_indices"], finding["case"]["q_len"]) == (True, 1)


def test_a_watched_serving_kernel_is_saved_shrunk_and_explained(bench):
    with attncheck.watch(save=bench.folder / "calls", quiet=True) as calls:
        kernels.paged(Q, K, V, **PAGED, **PLAIN)
        kernels.reads_tails(Q, K, V, **PAGED | {"causal": False}, **PLAIN)
    assert [call.passed for call in calls] == [True, False]
    assert "serving_numpy.py:reads_tails" in calls[1].diagnosis
    finding = bench.command("replay", f"{KERNELS}:reads_tails", "calls").finding
    assert [finding["case"][name] for name in ("batch", "q_len", "kv_len")] == [1, 1, 1]
    assert "past the end of their sequence" in finding["cause"]
    assert bench.command("replay", f"{KERNELS}:paged", "calls").code == 0


def test_what_is_appended_is_judged():
    def call(kernel):
        k, v, new = normal(2, 9, 2, 8, seed=1), normal(2, 9, 2, 8, seed=2), normal(2, 3, 2, 8, seed=3)
        kernel(normal(2, 3, 4, 8), k, v, kv_lens=np.array([9, 5]), k_new=new, v_new=-new, causal=True)

    with attncheck.watch(quiet=True) as calls:
        call(kernels.appending)
        call(kernels.appends_late)
    assert [call.passed for call in calls] == [True, False]
    assert re.match(r"k\[0,6,0,0\] = .* new key 0 of sequence 0 belongs there", calls[1].diagnosis)


def test_nan_in_the_tail_of_a_page_is_pointed_out(bench):
    v = V.copy()
    v[3, 1:] = np.nan
    out = kernels.paged(Q, K, v, **PAGED, **PLAIN)
    attncheck.assert_attention(out, Q, K, v, **PAGED, **CONVENTIONS)
    out[0] = np.nan
    wrong = failure(out, Q, K, v, **PAGED, **CONVENTIONS, save=bench.folder)
    assert "last pages hold NaN" in wrong.diagnosis
    assert (
        "they got finite values"
        in bench.command("replay", f"{KERNELS}:consecutive", wrong.file, "--no-shrink").text
    )


def test_a_prompt_among_many_decodes_is_judged_in_parts(tmp_path):
    q_lens = np.array([1] * 700 + [0, 200] + [1] * 700)
    cu = np.r_[0, np.cumsum(q_lens)]
    q, k, v = (normal(cu[-1], 1, 8, seed=n) for n in range(3))
    packed = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_q_len": 200, "causal": True}
    out = kernels.varlen(q, k, v, **packed)
    wrong = only_right_passes(out, q, k, v, **packed, at=(750, 0, 3), save=tmp_path)
    assert "query 50 of sequence 701: out[750,0,3]" in wrong.diagnosis
    assert wrong.sequences == [701]
    assert wrong.file.stat().st_size < 20_000


def test_empty_tensors():
    none, some, pool = normal(0, 4, 16), normal(1, 4, 3, 16), {"page_table": TABLE, "kv_lens": KV_LENS}
    assert attncheck.assert_attention(none, none, K, V, cu_seqlens_q=[0] * 4, **pool, layout="bshd").passed
    assert attncheck.assert_attention(none, none, none, none, cu_seqlens_q=[0], cu_seqlens_k=[0]).passed
    assert attncheck.assert_attention(some[:0], some[:0], some[:0], some[:0]).passed
    assert attncheck.assert_attention(some[:, :, :0], some[:, :, :0], some, some, causal=True).passed
    no_keys = some[:, :, :0]
    only_right_passes(np.zeros_like(some), some, no_keys, no_keys, mask=np.ones((3, 0), bool))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [1, 1, 1, 6]}, "cu_seqlens_q[0] is 1, but offsets start at 0"),
        ({"cu_seqlens_q": [0, 3, 1, 6]}, "cu_seqlens_q[2] is 1, which is less"),
        ({"cu_seqlens_q": [0, 1, 1, 9]}, "cu_seqlens_q[3] is 9, but there are only 8 tokens"),
        ({"cu_seqlens_q": [0.0, 1, 1, 6]}, "cu_seqlens_q must hold integers"),
        ({"cu_seqlens_q": [0, 6]}, "page_table has the shape [3, 3]"),
        ({"kv_lens": [9, 0, 9]}, "page_table[2, 2] is 2147480000, but the pool has 7 pages"),
        ({"kv_lens": [9, 1, 6]}, "page_table[1, 0] is -1"),
        ({"kv_lens": [13, 0, 6]}, "kv_lens[0] is 13, but a row of page_table has room for only 12"),
        ({"kv_lens": [9, -1, 6]}, "kv_lens[1] is -1"),
        ({"kv_lens": None}, "page_table needs kv_lens"),
        ({"max_q_len": 4}, "max_q_len is 4, but sequence 2 has 5"),
        ({"cu_seqlens_k": CU_Q}, "either packed or paged"),
        ({"page_table": None, **LISTS, "kv_indices": [5, 0, 3, 7, 2]}, "kv_indices[3] is 7"),
        ({"page_table": None, "kv_lens": None, **LISTS, "last_page_len": [5, 0, 2]}, "last_page_len[0] is 5"),
        ({"page_table": None, "kv_lens": None, **LISTS, "last_page_len": [0, 0, 2]}, "last_page_len[0] is 0"),
        ({"key_indices": np.full((8, 2), 28), "causal": False}, "key_indices[0, 0] is 28"),
        ({"key_indices": np.full((8, 2), 3), "causal": False}, "key_indices[0] lists slot 3 twice"),
        ({"key_indices": np.full((8, 2), -1)}, "causal cannot go with it"),
        ({"k_new": Q[:, :2]}, "k_new and v_new go together"),
        ({"k_new": Q, "v_new": Q}, "k_new has the shape [8, 4, 16], but must have [8, 2, 16]"),
        ({"k_scale": 2.0, "v_scale": 2.0}, "k_scale is for FP8 and INT8 codes, but k is bf16"),
        ({"k_scale": np.ones(3)}, "k_scale has the shape [3], but must be [], [2] or [7, 4, 2]"),
        ({"k": K.astype(E4M3)}, "v is bf16, but k is e4m3"),
        ({"out": Q[:6]}, "out has the shape [6, 4, 16], but must have [8, 4, 16]"),
        ({"lse": np.zeros((8, 4))}, "lse has the shape [8, 4], but must have [4, 8]"),
        ({"do": Q, "dq": Q}, "is judged without gradients"),
    ],
)
def test_what_makes_no_sense_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        attncheck.assert_attention(**{"out": Q, "q": Q, "k": K, "v": V, **PAGED, **CONVENTIONS, **change})


@pytest.mark.parametrize(
    "name",
    [
        "paged",
        "extend",
        *(pytest.param(name, marks=pytest.mark.soak) for name in ("varlen", "sparse_mla", "appending")),
    ],
)
def test_a_watch_reads_each_call_as_the_fuzzer_stored_it(bench, name):
    source = f"""
        import serving_numpy

        right = serving_numpy.{name}

        @functools.wraps(right.function)
        def watched(*arguments, **keywords):
            with attncheck.watch(quiet=True) as calls:
                results = right(*arguments, **keywords)
            assert calls.passed or "too wide" in calls[0].diagnosis, calls[0].diagnosis
            return results

        f = attncheck.Kernel(watched, right.declaration)
    """
    kernel = f"{bench.write(source)}:f"
    bench.fuzz(kernel, "--fail-fast", "--no-shrink", cases=80, kv_len="1..70", batch="1..5").passed()
