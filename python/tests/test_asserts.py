"""assert_attention, assert_rope and ShardPlan."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from plain_numpy import attend, gradients, rotate

import attncheck
from oracles import shards

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=ml_dtypes.bfloat16):
    return RANDOM.standard_normal(shape).astype(dtype)


Q, K, V, DO = normal(2, 4, 9, 8), normal(2, 2, 12, 8), normal(2, 2, 12, 5), normal(2, 4, 9, 5)
X, COS, SIN = normal(2, 7, 24), normal(2, 3, 7, 4), normal(2, 3, 7, 4)
FEATURES = [
    {"scale": -0.5},
    {"causal": True},
    {"causal": True, "prefix": 4},
    {"window": (2, None)},
    {"q_segments": RANDOM.integers(0, 3, (2, 9)), "kv_segments": RANDOM.integers(0, 3, (2, 12))},
    {"kv_lens": np.array([0, 7])},
    {"mask": RANDOM.random((9, 12)) < 0.5},
    {"bias": normal(1, 4, 1, 12)},
    {"alibi_slopes": normal(4, dtype=np.float32)},
    {"softcap": 1.5},
]


@pytest.mark.parametrize("features", FEATURES, ids=lambda features: list(features)[-1])
def test_each_feature_with_lse_and_gradients(features):
    out, lse = attend(Q, K, V, return_lse=True, **features)
    dq, dk, dv = gradients(DO, Q, K, V, out, lse, features=features)
    attncheck.assert_attention(out, Q, K, V, lse=lse, do=DO, dq=dq, dk=dk, dv=dv, **features)
    with pytest.raises(AssertionError):
        attncheck.assert_attention(attend(Q, K, V), Q, K, V, **features)


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
@pytest.mark.parametrize("error", [0.25, np.nan])
def test_one_wrong_element_is_named(name, error):
    out, lse = attend(Q, K, V, return_lse=True)
    results = dict(zip(("dq", "dk", "dv"), gradients(DO, Q, K, V, out, lse, features={}), strict=True))
    results |= {"out": out, "lse": lse}
    results[name][1, 1, 3] += error
    with pytest.raises(AssertionError, match=re.escape(f"{name}[1,1,3")):
        attncheck.assert_attention(q=Q, k=K, v=V, do=DO, **results)


def test_one_gradient_alone_and_the_other_layout():
    out = attend(Q, K, V)
    tensors = {"out": out, "q": Q, "k": K, "v": V, "do": DO}
    tensors["dv"] = gradients(DO, Q, K, V, out, None, features={})[2]
    attncheck.assert_attention(**{name: x.swapaxes(1, 2) for name, x in tensors.items()}, layout="bshd")


def test_another_convention_is_named():
    out = attend(Q, K, V, causal=True, offset=3)
    with pytest.raises(AssertionError, match='passes with causal_align="bottom-right"'):
        attncheck.assert_attention(out, Q, K, V, causal=True)
    attncheck.assert_attention(out, Q, K, V, causal=True, causal_align="bottom-right")


def test_a_result_that_mostly_cannot_be_judged_raises_and_a_part_of_one_warns():
    q, k = np.full_like(Q, 1e15), np.full_like(K, 1e15)
    with pytest.raises(AssertionError, match="cannot judge this: the bound of out"):
        attncheck.assert_attention(attend(q, k, V), q, k, V)
    q[:, 1:] = 0
    with pytest.warns(attncheck.InconclusiveWarning, match="25% of out"):
        attncheck.assert_attention(attend(q, k, V), q, k, V)


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
def test_a_result_that_is_none_fails(name):
    out = attend(Q, K, V)
    results = dict(zip(("dq", "dk", "dv"), gradients(DO, Q, K, V, out, None, features={}), strict=True))
    with pytest.raises(AssertionError, match=f"{name} is None"):
        attncheck.assert_attention(q=Q, k=K, v=V, do=DO, **{"out": out, **results, name: None})


def test_an_lse_near_zero_is_judged():
    q, k, v = (Q * 2**-12).astype(Q.dtype), K[:, :, :1], V[:, :, :1]
    out, lse = attend(q, k, v, return_lse=True)
    attncheck.assert_attention(out, q, k, v, lse=lse)
    with pytest.raises(AssertionError, match=r"^lse\["):
        attncheck.assert_attention(out, q, k, v, lse=lse + 0.01)


def test_left_padding_by_the_lowest_number_excuses_no_nan():
    q, k, v, do = (normal(2, 2, 64, 32) for _ in range(4))
    seen = np.tri(64, dtype=bool) & (np.arange(64) >= np.array([0, 4])[:, None, None, None])
    bias = np.where(seen, 0, ml_dtypes.finfo(q.dtype).min).astype(q.dtype)

    def check(**wrong):
        out = attend(q, k, v, bias=bias)
        _, dk, dv = gradients(do, q, k, v, out, None, features={"bias": bias})
        results = {"out": out, "dk": dk, "dv": dv}
        for name, (place, value) in wrong.items():
            results[name][place] = value
        attncheck.assert_attention(q=q, k=k, v=v, bias=bias, do=do, **results)

    for name in ("out", "dk", "dv"):
        with pytest.raises(AssertionError, match=rf"{name}\[1,0,2,0\] = nan, expected a finite value"):
            check(**{name: ((1, 0, 2, 0), np.nan)})
    with pytest.raises(AssertionError, match=r"(?s)cannot judge this.*make its `do` zero"):
        check(dv=(1, 0))
    do[1, :, :4] = 0
    with pytest.warns(attncheck.InconclusiveWarning, match="judge 3% of out"):
        check()
    with pytest.raises(AssertionError, match=r"^dv\[1,"):
        check(dv=(1, 0))


def test_partials_of_the_gradients_excuse_no_error_of_the_output():
    q, k, v = (normal(1, 1, 1024, 32) for _ in range(3))
    out = (attend(q, k, v) * 1.05).astype(q.dtype)
    with pytest.raises(AssertionError, match=r"out is 1\.05 times"):
        attncheck.assert_attention(out, q, k, v, precision={"partials"})
    attncheck.assert_attention(out, q, k, v, precision={"out-partials"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": DO[..., :4]}, "must have [2, 4, 9, 5]"),
        ({"out": DO.astype(np.float32)}, "out is fp32, but q is bf16"),
        ({"q": Q[0]}, "must have 4 axes"),
        ({"q": Q.astype(float)}, "not float64"),
        ({"q": Q[:, :, :0]}, "but must have [2, 4, 0, 5]"),
        ({"k": K[:, :, :5]}, "v"),
        ({"q": np.full_like(Q, np.nan)}, "q"),
        ({"dq": Q}, "give `do`"),
        ({"mask": np.zeros((9, 12))}, "pass an additive mask as `bias`"),
        ({"bias": normal(3, 3)}, "does not broadcast"),
        ({"window": (-1, 0)}, "None is an open side"),
        ({"kv_lens": np.array([1])}, "kv_lens"),
        ({"q_segments": np.zeros((2, 9), int)}, "segments"),
    ],
)
def test_tensors_that_do_not_fit(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        attncheck.assert_attention(**{"out": DO, "q": Q, "k": K, "v": V, **change})


@pytest.mark.parametrize("convention", [{"rounding": "single"}, {"pairing": "interleaved"}])
def test_rope_is_bit_for_bit_and_names_another_convention(convention):
    attncheck.assert_rope(rotate(X, COS, SIN), X, COS, SIN)
    other = rotate(X, COS, SIN, **convention)
    attncheck.assert_rope(other, X, COS, SIN, **convention)
    with pytest.raises(AssertionError, match='passes with {}="{}"'.format(*next(iter(convention.items())))):
        attncheck.assert_rope(other, X, COS, SIN)


@pytest.mark.parametrize("order", ["contiguous", "zigzag", "striped"])
def test_rope_on_a_shard_is_the_shard_of_rope(order):
    whole, plan = rotate(X, COS, SIN), attncheck.ShardPlan(7, 3, order=order)
    attncheck.assert_rope(whole, X, COS, SIN)
    for rank in range(3):
        own = plan.positions(rank)[: plan.valid_length(rank)]
        attncheck.assert_rope(whole[:, own], X[:, own], COS[:, :, own], SIN[:, :, own])
    with pytest.raises(AssertionError):  # with the tables of the local positions
        attncheck.assert_rope(whole[:, own], X[:, own], COS[:, :, : len(own)], SIN[:, :, : len(own)])


def test_rope_refuses_tables_that_do_not_fit():
    with pytest.raises(ValueError, match="these tables need"):
        attncheck.assert_rope(X, X, COS[:, :2], SIN[:, :2])


@pytest.mark.parametrize("order", ["contiguous", "zigzag", "striped"])
def test_the_shard_plan_agrees_with_the_oracle(order):
    for length, mesh, block in itertools.product([1, 5, 126], [1, 3, 8, 64], [1, 4]):
        plan = attncheck.ShardPlan(length, mesh, block, order)
        dealt, unblocked = (np.array(shards.deal(length, mesh, order, size)) for size in (block, 1))
        assert (plan.padded_length, plan.local_length) == (unblocked.size, unblocked.shape[1])
        assert plan.block_padded_length == dealt.shape[1]
        assert [plan.positions(rank) for rank in range(mesh)] == dealt.tolist()
        assert plan.gathered_positions() == dealt.ravel().tolist()
        assert [plan.valid_length(rank) for rank in range(mesh)] == (dealt >= 0).sum(1).tolist()
        assert [dealt[plan.locate(token)] for token in range(length)] == list(range(length))

        mask, keys = np.tri(length, 9, 2, bool), attncheck.ShardPlan(9, mesh, 2, order)
        expected = shards.block_maps(mask, shards.Mesh(mesh, order, block, 2))
        assert [plan.block_map(rank, mask, keys) for rank in range(mesh)] == expected.tolist()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: attncheck.ShardPlan(5, 0), "mesh"),
        (lambda: attncheck.ShardPlan(5, 2, order="zigzak"), "zigzag"),
        (lambda: attncheck.ShardPlan(5, 2).positions(2), "rank"),
        (lambda: attncheck.ShardPlan(5, 2).locate(5), "token"),
        (lambda: attncheck.ShardPlan(5, 2).block_map(0, np.ones((6, 6), bool)), "without padding"),
    ],
)
def test_the_shard_plan_names_a_bad_argument(use, message):
    with pytest.raises((ValueError, IndexError), match=message):
        use()
