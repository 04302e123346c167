"""Times rival pieces of GPU work in turns, so that all meet the same card in the same state."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Callable

import torch

Work = Callable[[], object]

SUSTAINED_TURNS = 5
TURN_SECONDS = 0.05
WARM_UP_SECONDS = 0.3  # after a pause the card overshoots its power limit, and then brakes hard
LEAD_IN_SECONDS = 0.015  # untimed, while the clock settles at what this work's power allows
FLUSHED_TURNS = 101
FLUSH_BYTES = 512 << 20  # many times L2, and long enough in the reading for the host to queue what follows


def as_graph(work: Work, calls: int) -> torch.cuda.CUDAGraph:
    """Replaying a graph leaves out the host's time, which in PyTorch can outweigh the kernel's."""
    work()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        work()
    graph.capture_end()
    return graph


def replay_seconds(graph: torch.cuda.CUDAGraph, timed: int = 1, untimed: int = 0) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(untimed):
        graph.replay()
    start.record()
    for _ in range(timed):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / timed


def median_of_turns(names: list[str], turns: int, seconds_of: Callable[[str], float]) -> dict[str, float]:
    """Turns come in random order, since each heats the card for the next."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(turns):
        for name in random.sample(names, len(names)):
            samples[name].append(seconds_of(name))
    return {name: statistics.median(times) for name, times in samples.items()}


def sustained_seconds(works: dict[str, Work], calls: int = 2) -> dict[str, float]:
    """One call's time when calls follow without a pause, as in training."""
    graphs = {name: as_graph(work, calls) for name, work in works.items()}
    guesses = {name: replay_seconds(graph, untimed=1) for name, graph in graphs.items()}
    for name, graph in graphs.items():
        replay_seconds(graph, math.ceil(WARM_UP_SECONDS / len(graphs) / guesses[name]))

    def turn(name: str) -> float:
        timed, untimed = (math.ceil(seconds / guesses[name]) for seconds in (TURN_SECONDS, LEAD_IN_SECONDS))
        return replay_seconds(graphs[name], timed, untimed) / calls

    return median_of_turns(list(works), SUSTAINED_TURNS, turn)


def flushed_seconds(works: dict[str, Work]) -> dict[str, float]:
    """One call's time when none of its inputs is in the cache, as in serving."""
    graphs = {name: as_graph(work, 1) for name, work in works.items()}
    ballast = torch.zeros(FLUSH_BYTES // 4, device="cuda")

    def turn(name: str) -> float:
        ballast.sum()  # writing would leave dirty lines, whose write-back the work would pay for
        return replay_seconds(graphs[name])

    return median_of_turns(list(works), FLUSHED_TURNS, turn)
