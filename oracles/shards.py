"""Attention over a mesh: pad, split, attend rank by rank, merge and trim."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oracles.arrays import Flags, Integers, Reals
from oracles.attention import PADDING, Problem, attend, gather, softmax

Order = Literal["contiguous", "zigzag", "striped"]


@dataclass(frozen=True)
class Mesh:
    ranks: int
    order: Order
    block_q: int
    block_kv: int


def _padded(tokens: Integers, multiple: int) -> Integers:
    return np.pad(tokens, (0, -len(tokens) % multiple), constant_values=PADDING)


def deal(length: int, ranks: int, order: Order, block: int) -> list[Integers]:
    """The tokens of each rank, padded first to the mesh and then, from the local length, to the block."""
    tokens = _padded(np.arange(length), 2 * ranks if order == "zigzag" else ranks)
    if order == "contiguous":
        shards = np.split(tokens, ranks)
    elif order == "zigzag":
        chunks = np.split(tokens, 2 * ranks)
        shards = [np.concatenate([chunks[rank], chunks[-1 - rank]]) for rank in range(ranks)]
    else:
        shards = [tokens[rank::ranks] for rank in range(ranks)]
    return [_padded(shard, block) for shard in shards]


def block_maps(mask: Flags, mesh: Mesh) -> Integers:
    """[rank, query block, gathered key block]: 0 for an empty block, 1 for a partial and 2 for a full one."""
    rows = np.concatenate(deal(mask.shape[0], mesh.ranks, mesh.order, mesh.block_q))
    columns = np.concatenate(deal(mask.shape[1], mesh.ranks, mesh.order, mesh.block_kv))
    blocks = gather(gather(mask, 0, rows), 1, columns).reshape(
        mesh.ranks, -1, mesh.block_q, len(columns) // mesh.block_kv, mesh.block_kv
    )
    return np.asarray(blocks.any(axis=(2, 4)).astype(np.int64) + blocks.all(axis=(2, 4)))


def _shards(problem: Problem, mesh: Mesh) -> tuple[list[Integers], list[Integers]]:
    return (
        deal(len(problem.q_tokens), mesh.ranks, mesh.order, mesh.block_q),
        deal(len(problem.kv_tokens), mesh.ranks, mesh.order, mesh.block_kv),
    )


def _trimmed(rows: Reals, shards: list[Integers]) -> Reals:
    """The rows of all shards, back in the order of the sequence and without padding."""
    tokens = np.concatenate(shards)
    return rows[:, :, np.argsort(tokens)[np.count_nonzero(tokens == PADDING) :]]


def attend_all_gather(problem: Problem, mesh: Mesh) -> dict[str, Reals]:
    """Each rank sees every rank's keys. The results are those of `attend`."""
    q_shards, kv_shards = _shards(problem, mesh)
    by_rank = [attend(problem.select(queries, np.concatenate(kv_shards))) for queries in q_shards]
    results = {}
    for name in by_rank[0]:
        parts = [rank[name] for rank in by_rank]
        if name in ("dk", "dv"):
            results[name] = _trimmed(np.sum(parts, axis=0), kv_shards)
        elif name == "dsinks":
            results[name] = np.sum(parts, axis=0)
        else:
            results[name] = _trimmed(np.concatenate(parts, axis=2), q_shards)
    if "dbias" in results:
        results["dbias"] = _trimmed(results["dbias"].mT, kv_shards).mT
    return results


def attend_ring(problem: Problem, mesh: Mesh) -> dict[str, Reals]:
    """Each rank meets one shard of keys at a time, and merges by LSE. The results are out and lse."""
    q_shards, kv_shards = _shards(problem, mesh)
    forward = replace(problem, d_out=None, sinks=None)
    outs, lses = [], []
    for rank, queries in enumerate(q_shards):
        steps = [attend(forward.select(queries, kv_shards[rank - step])) for step in range(mesh.ranks)]
        if problem.sinks is not None:  # they count once, as a step whose output is zero
            sinks = np.broadcast_to(problem.sinks[:, None], steps[0]["lse"].shape)
            steps.append({"out": np.zeros_like(steps[0]["out"]), "lse": sinks})
        weights, lse = softmax(np.stack([step["lse"] for step in steps], axis=-1))
        outs.append(np.einsum("bhis,sbhic->bhic", weights, np.stack([step["out"] for step in steps])))
        lses.append(lse)
    return {
        "out": _trimmed(np.concatenate(outs, axis=2), q_shards),
        "lse": _trimmed(np.concatenate(lses, axis=2), q_shards),
    }
