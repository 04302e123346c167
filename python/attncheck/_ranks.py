"""Runs a kernel that is one rank's: starts the ranks, deals out the shards, and gathers their results."""

import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from attncheck._core import ShardPlan
from attncheck._frameworks import NoDevice, Tensor, open_framework
from attncheck._frameworks.expected_gpu import allow_cpu
from attncheck._kernel import Kernel
from attncheck._problems import Problem, Reported

# After one rank has failed, the others may be waiting for it in a collective.
_GRACE_SECONDS = 1.0


def _take(tensor: Tensor, axis: int, positions: Tensor, padding: float = 0) -> Tensor:
    """The tokens at those positions."""
    first = torch.full_like(tensor.narrow(axis, 0, 1), padding)
    return torch.cat([first, tensor], axis).index_select(axis, positions + 1)


def _gather(shards: Sequence[Tensor], axis: int, positions: Sequence[Tensor]) -> Tensor:
    order = torch.cat(list(positions))
    return torch.cat(list(shards), axis).index_select(axis, order.argsort()[int((order < 0).sum()) :])


class Ranks:
    """Offers what `Passes` does, on whole tensors. The ranks end with the worker's process group."""

    def __init__(self, kernel: Kernel, address: tuple[str, str]) -> None:
        self._declared = declared = kernel.declaration
        self._token_axis = 1 if declared.layout == "bshd" else 2
        self._queries: list[Tensor] = []
        self._keys: list[Tensor] = []
        count, gpus = max(declared.meshes), torch.cuda.device_count()
        if declared.device == "cuda" and gpus < count:
            raise NoDevice(
                f"no GPU for each rank: the largest mesh has {count} ranks, and there are {gpus} GPUs"
            )
        if declared.device is None and gpus < count:
            allow_cpu(f"PyTorch {torch.__version__}", gpus)
        self.backend = "nccl" if declared.device != "cpu" and gpus >= count else "gloo"
        self.framework = open_framework(dataclasses.replace(declared, device="cpu"))

        # The ranks meet in a file without a name: it opens no port, and a killed worker leaves nothing.
        descriptor, path = tempfile.mkstemp(prefix="attncheck-")
        os.unlink(path)
        store = f"/proc/self/fd/{descriptor}"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Connection] = []
        for _ in range(count):
            ours, theirs = socket.socketpair()
            command = [
                sys.executable,
                "-u",
                str(Path(__file__).with_name("_launch.py")),
                "_rank",
                str(theirs.fileno()),
            ]
            self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno(), descriptor]))
            self._channels.append(Connection(ours.detach()))
            theirs.close()
        self._exchange([(address, rank, self.backend, store) for rank in range(count)])

    def forward(
        self, inputs: Sequence[Tensor], features: Mapping[str, Any], gradients: Sequence[str]
    ) -> tuple[Tensor, Tensor | None]:
        axis, mesh = self._token_axis, features["mesh"]
        sides = {name: value for name, value in features.items() if isinstance(value, torch.Tensor)}
        requests = []
        for shard in self.dealt({**dict(zip("qkv", inputs, strict=True)), **sides}, mesh):
            own = {name: shard.get(name, features[name]) for name in self._declared.parameters}
            requests.append(("forward", mesh, [shard[name] for name in "qkv"], own, gradients))
        outs, lses = zip(*(result.values() for result in self._exchange(requests)), strict=True)
        return _gather(outs, axis, self._queries), None if lses[0] is None else _gather(
            lses, 2, self._queries
        )

    def backward(self, incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
        axis = self._token_axis
        results = self._exchange(
            [("backward", {"do": _take(incoming["do"], axis, queries)}) for queries in self._queries]
        )
        positions = {"dq": self._queries, "dk": self._keys, "dv": self._keys}
        return {
            name: _gather([result[name] for result in results], axis, positions[name]) for name in positions
        }

    def _deal(self, length: int, mesh: int) -> list[Tensor]:
        plan = ShardPlan(length, mesh, order=self._declared.sharding or "")
        return [torch.tensor(plan.positions(rank), dtype=torch.int32) for rank in range(mesh)]

    def dealt(self, tensors: Mapping[str, Tensor], mesh: int) -> list[dict[str, Tensor]]:
        """Each rank's part of q, k, v, do and the side tensors, with its positions if it takes them."""
        axis = self._token_axis
        self._queries, self._keys = (self._deal(tensors[name].shape[axis], mesh) for name in "qk")
        shards = []
        for queries, keys in zip(self._queries, self._keys, strict=True):
            cuts = {
                **dict.fromkeys(("q", "do"), ((axis, queries),)),
                **dict.fromkeys(("k", "v"), ((axis, keys),)),
                **dict.fromkeys(("segments", "q_segments"), ((1, queries),)),
                "kv_segments": ((1, keys),),
                **dict.fromkeys(("mask", "bias"), ((2, queries), (3, torch.cat(self._keys)))),
            }
            shard = dict(tensors)
            for name in shard:
                for cut in cuts.get(name, ()):
                    shard[name] = _take(shard[name], *cut)
            if "q_positions" in self._declared.parameters:
                shard |= {"q_positions": queries, "kv_positions": keys}
            shards.append(shard)
        return shards

    def dealt_result(self, name: str, whole: Any, padding: float) -> list[Any]:
        """Each rank's part of a NumPy array in the shape of that output of the last call."""
        axis = 2 if name == "lse" else self._token_axis
        positions = self._keys if name in ("dk", "dv") else self._queries
        return [_take(torch.tensor(whole), axis, own, padding).numpy() for own in positions]

    def _exchange(self, requests: Sequence[object]) -> list[Any]:
        """Sends each of the first ranks its request, and returns their answers."""
        channels = self._channels[: len(requests)]
        for channel, request in zip(channels, requests, strict=True):
            try:
                channel.send_bytes(pickle.dumps(request))
            except OSError:
                break  # the rank has ended, which reading will show
        answers: dict[int, Any] = {}
        deadline = None
        while len(answers) < len(channels):
            waiting = [channel for rank, channel in enumerate(channels) if rank not in answers]
            ready = wait(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
            if not ready:
                break
            for rank in (rank for rank, channel in enumerate(channels) if channel in ready):
                answers[rank] = self._receive(rank)
                if isinstance(answers[rank], Problem) and deadline is None:
                    deadline = time.monotonic() + _GRACE_SECONDS
        self._raise_first_problem(answers, len(channels))
        return [answers[rank] for rank in range(len(channels))]

    def _receive(self, rank: int) -> Any:
        try:
            return pickle.loads(self._channels[rank].recv_bytes())
        except (EOFError, OSError):
            status = self._processes[rank].wait()
            ending = (
                f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            )
            return Problem("crash", f"its process ended with {ending}", cause=ending, spoils_process=True)

    @staticmethod
    def _raise_first_problem(answers: Mapping[int, Any], ranks: int) -> None:
        problems = [(rank, answer) for rank, answer in answers.items() if isinstance(answer, Problem)]
        if not problems:
            return
        # The others' errors are most likely their complaints about a rank that died or could not go on.
        rank, problem = min(problems, key=lambda item: item[1].kind not in ("crash", "unavailable"))
        in_step = len(problems) == ranks and all(other.cause == problem.cause for _, other in problems)
        text = problem.text if problem.kind == "unsupported" else f"on rank {rank} of {ranks}, {problem.text}"
        raise Reported(problem._replace(text=text, spoils_process=problem.spoils_process or not in_step))
