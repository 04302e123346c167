"""Kernels that are one rank's, on torch.distributed with gloo."""

from pathlib import Path

import pytest
from libraries import needs

pytestmark = needs("torch")

TWO_RANKS = """
    import os, time
    import attncheck, torch
    import torch.distributed as dist

    print(os.getpid(), file=open("processes", "a"), flush=True)

    def gathered(shard, group):
        shards = [torch.empty_like(shard) for _ in range(group.size())]
        dist.all_gather(shards, shard, group)
        return torch.cat(shards, 2)

    @attncheck.attention(device="cpu", sharding="contiguous", meshes=[2])
    def f(q, k, v, *, causal, group, rank):
        {}
        wide = q.float(), gathered(k, group).float(), gathered(v, group).float()
        return torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal).to(q.dtype)
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_the_example_passes(bench):
    kernel = bench.root / "examples" / "torch_distributed.py:attention"
    judged = bench.fuzz(kernel, cases=100).passed()["coverage"]["features"]["judged"]
    assert all(judged[feature] > 0 for feature in ("mesh", "zigzag", "causal", "backward", "cross"))


@pytest.mark.soak
def test_local_positions_taken_for_global_ones_name_the_rank(bench):
    finding = bench.replay(
        bench.write(TWO_RANKS.format(""), prelude=""), q_len=4, head_dim=4, mesh=2, causal=True
    ).finding
    assert "rank 1" in finding["diagnosis"]
    script = bench.run_script_of(finding)
    assert (script.code, "elements are wrong" in script.text) == (1, True), script.text


def test_a_rank_that_changes_its_input_is_a_finding_and_a_full_dev_shm_is_not(bench):
    misdeed = """
        if causal:
            raise dist.DistBackendError("Error while creating shared memory segment /dev/shm/nccl-1YsMbG")
        q = q.neg_().neg()"""
    kernel = bench.write(TWO_RANKS.format(misdeed), prelude="")
    for name, causal in (("a.json", "false"), ("b.json", "true")):
        bench.write(f'{{"q_len": 4, "mesh": 2, "causal": {causal}}}', name, "")
    run = bench.command("replay", kernel, "a.json", "b.json", "--no-shrink")
    assert "changed its input q" in run.finding["diagnosis"]
    assert "--shm-size" in run.report["stopped_because"]


@pytest.mark.parametrize(
    ("misdeed", "kind", "phrase"),
    [("os._exit(9)", "crash", "on rank 1 of 2"), ("dist.recv(q, 0, group)", "hang", "did not return")],
)
def test_a_rank_that_dies_or_deadlocks_is_a_finding_and_leaves_no_process(bench, misdeed, kind, phrase):
    kernel = bench.write(TWO_RANKS.format(f"if rank == 1: {misdeed}"), prelude="")
    finding = bench.replay(kernel, "--no-shrink", "--timeout", "1s", q_len=4, mesh=2).finding
    assert (finding["kind"], phrase in finding["diagnosis"]) == (kind, True), finding["diagnosis"]
    processes = (bench.folder / "processes").read_text().split()
    assert len(processes) >= 3
    assert not any(map(is_running, processes))
