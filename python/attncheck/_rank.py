"""One rank of a sharded kernel. It answers its worker's requests until that has gone."""

import os
import pickle
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from attncheck._frameworks.in_torch import Torch
from attncheck._loading import load_kernel
from attncheck._passes import Passes
from attncheck._problems import problem_of


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    # A view would be pickled with all of its storage.
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


class Rank:
    def __init__(self, address: tuple[str, str], rank: int, backend: str, store: str) -> None:
        kernel = load_kernel(*address)
        meshes = kernel.declaration.meshes
        self._rank = rank
        self._device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
        if backend == "nccl":
            torch.cuda.set_device(self._device)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(backend, store=dist.FileStore(store, -1), rank=rank, world_size=max(meshes))
        self._groups = {mesh: dist.new_group(list(range(mesh))) for mesh in meshes}
        self._framework = Torch(self._device, kernel.declaration.device)
        self._passes = Passes(kernel, self._framework)

    def answer(self, request: tuple[Any, ...]) -> Any:
        try:
            name, *arguments = _moved(list(request), self._device)
            results = self._forward(*arguments) if name == "forward" else self._passes.backward(*arguments)
            return _moved(list(results), torch.device("cpu"))
        except BaseException as error:
            problem = problem_of(error, self._framework)
            # An error on a GPU may have left its context unusable.
            return problem._replace(spoils_process=self._framework.on_gpu and problem.kind != "unsupported")

    def _forward(self, mesh: int, inputs: list[Any], features: dict[str, Any], gradients: bool) -> Any:
        own = {"group": self._groups[mesh], "rank": self._rank}
        self._framework.dirty_free_memory([tensor.nbytes for tensor in inputs])
        return self._passes.forward(
            inputs, {name: own.get(name, features[name]) for name in features}, gradients
        )


def main() -> None:
    channel = Connection(int(sys.argv[2]))
    rank = Rank(*pickle.loads(channel.recv_bytes()))
    answer = None
    try:
        while True:
            channel.send_bytes(pickle.dumps(answer))
            answer = rank.answer(pickle.loads(channel.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)  # without waiting for the other ranks
