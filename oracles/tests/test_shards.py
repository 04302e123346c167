"""Whatever the mesh, sharded attention equals the exported, unsharded result."""

from dataclasses import replace

import numpy as np
import pytest

from oracles.agreement import beyond_slack
from oracles.attention import PADDING, attend
from oracles.exports import whole_problem
from oracles.shards import Mesh, attend_all_gather, attend_ring, deal
from oracles.slack import attention_slack

_ = PADDING


@pytest.mark.parametrize(
    ("order", "shards"),
    [
        ("contiguous", [[0, 1, 2, _], [3, 4, _, _]]),
        ("zigzag", [[0, 1, _, _], [2, 3, 4, _]]),
        ("striped", [[0, 2, 4, _], [1, 3, _, _]]),
    ],
)
def test_five_tokens_on_two_ranks(order, shards):
    assert [shard.tolist() for shard in deal(5, ranks=2, order=order, block=2)] == shards


@pytest.fixture(scope="module")
def mesh_exports(attncheck):
    small = {"q_len": "1..70", "kv_len": "1..70", "head_dim": "1..32", "batch": "1..2", "heads": "1..4"}
    exports = attncheck.generated(60, seed=4, mesh="2..16", block_q="1..32", block_kv="1..32", **small)
    whole = [export for export in exports if "rows" not in export.tensors]
    cases = [export.case for export in whole]
    assert len(cases) >= 50
    assert any(case["kv_len"] < case["mesh"] for case in cases)
    assert any(case["kv_len"] > case["mesh"] and case["kv_len"] % case["mesh"] for case in cases)
    assert {"backward", "causal", "mask", "bias", "segments", "alibi", "kv_lens"} <= set().union(*cases)
    return whole


@pytest.mark.parametrize("exchange", [attend_all_gather, attend_ring])
@pytest.mark.parametrize("order", ["contiguous", "zigzag", "striped"])
def test_any_mesh_equals_no_mesh(mesh_exports, order, exchange):
    for export in mesh_exports:
        case, problem = export.case, whole_problem(export)
        sharded = exchange(problem, Mesh(case["mesh"], order, case["block_q"], case["block_kv"]))
        sharded["lse"] = np.where(
            problem.is_query, sharded["lse"], 0
        )  # as the export has past a sequence's end
        assert not beyond_slack(export.tensors, sharded, attention_slack(problem)), case


def test_padding_that_counts_as_keys_is_noticed(attncheck):
    export = attncheck.export(q_len=126, head_dim=16, mesh=8)
    problem = whole_problem(export)
    padded = problem.select(problem.q_tokens, np.concatenate(deal(126, 8, "contiguous", block=1)))
    slack = attention_slack(problem)
    assert not beyond_slack(export.tensors, attend(padded), slack)
    assert beyond_slack(export.tensors, attend(replace(padded, kv_tokens=np.arange(128))), slack)
