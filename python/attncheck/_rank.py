"""One rank of a sharded kernel. It answers its worker's requests until that has gone."""

import os
import pickle
import re
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from attncheck._frameworks.in_torch import Torch
from attncheck._loading import load_kernel
from attncheck._passes import Passes
from attncheck._problems import Problem, headline, problem_of, their_traceback
from attncheck._results import EarlierResults, memory_fault

# NCCL connects ranks as they first need each other, so these may come in any call.
_SHORTAGES = {
    "shared memory segment|/dev/shm": "room in /dev/shm. Give a container more, as with `--shm-size=1g`",
    "[Cc]uda failure.*out of memory|Failed to CUDA (calloc|malloc|host alloc)": "memory on a GPU",
}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    # A view would be pickled with all of its storage.
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def _shortage(error: BaseException) -> Problem | None:
    for sign, lack in _SHORTAGES.items():
        if isinstance(error, dist.DistBackendError) and re.search(sign, str(error)):
            return Problem("unavailable", f"NCCL lacks {lack}", their_traceback(error))
    return None


class Rank:
    def __init__(self, address: tuple[str, str], rank: int, backend: str, store: str) -> None:
        kernel = load_kernel(*address)
        meshes = kernel.declaration.meshes
        self._rank = rank
        self._device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
        if backend == "nccl":
            torch.cuda.set_device(self._device)
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # no other machine may reach them
            os.environ.setdefault(variable, "lo")
        dist.init_process_group(backend, store=dist.FileStore(store, -1), rank=rank, world_size=max(meshes))
        self._groups = {mesh: dist.new_group(list(range(mesh))) for mesh in meshes}
        self._framework = Torch(self._device, kernel.declaration.device)
        self._passes = Passes(kernel, self._framework)
        self._earlier = EarlierResults(self._framework)
        self._inputs: dict[str, tuple[Any, Any]] = {}
        # A communicator starts on first use, and what goes wrong then is not the kernel's doing.
        for mesh in meshes:
            if rank < mesh:
                dist.all_reduce(torch.zeros(1, device=self._device), group=self._groups[mesh])

    def answer(self, request: tuple[Any, ...]) -> Any:
        try:
            name, *arguments = _moved(list(request), self._device)
            results = self._forward(*arguments) if name == "forward" else self._backward(*arguments)
            for given, (tensor, copy) in self._inputs.items():
                if not self._framework.same_bits(tensor, copy):
                    raise memory_fault(f"the kernel changed its input {given}", "input")
            self._earlier.add(results)
            return _moved(results, torch.device("cpu"))
        except BaseException as error:
            problem = _shortage(error) or problem_of(error, self._framework)
            # An error on a GPU may have left its context unusable.
            return problem._replace(spoils_process=self._framework.on_gpu and problem.kind != "unsupported")

    def _forward(self, mesh: int, inputs: list[Any], features: dict[str, Any], gradients: list[str]) -> Any:
        own = {"group": self._groups[mesh], "rank": self._rank}
        given = {**dict(zip("qkv", inputs, strict=True)), **features}
        self._inputs = {
            n: self._framework.with_copy(t) for n, t in given.items() if isinstance(t, torch.Tensor)
        }
        self._framework.dirty_free_memory([tensor.nbytes for tensor in inputs])
        out, lse = self._passes.forward(
            inputs, {name: own.get(name, features[name]) for name in features}, gradients
        )
        return {"out": out, "lse": lse}

    def _backward(self, incoming: dict[str, Any]) -> Any:
        self._inputs |= {name: self._framework.with_copy(tensor) for name, tensor in incoming.items()}
        return self._passes.backward(incoming)


def main() -> None:
    channel = Connection(int(sys.argv[2]))
    try:
        rank = Rank(*pickle.loads(channel.recv_bytes()))
    except Exception as error:
        problem = Problem("unavailable", f"it did not start: {headline(error)}", their_traceback(error))
        channel.send_bytes(pickle.dumps(_shortage(error) or problem))
        os._exit(0)
    answer = None
    try:
        while True:
            channel.send_bytes(pickle.dumps(answer))
            answer = rank.answer(pickle.loads(channel.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)  # without waiting for the other ranks
