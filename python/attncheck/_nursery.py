"""Imports a kernel's framework once, and forks a worker for each request. It never loads the kernel."""

import ast
import contextlib
import gc
import importlib.util
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from attncheck import _core, _worker

_FRAMEWORKS = ("torch", "triton", "jax", "numpy")


def _is_installed(package: str, beside: Path) -> bool:
    if (beside / package).exists() or (beside / f"{package}.py").exists():
        return False
    if package == "attncheck" or package in sys.stdlib_module_names:
        return True
    specification = importlib.util.find_spec(package)
    return specification is not None and "-packages" in (specification.origin or "")


def leading_imports(path: Path) -> Iterator[ast.stmt]:
    """The imports of frameworks that come before any of the user's own code, which might configure them."""
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules = [node.module or ""]
        else:
            return
        packages = {module.partition(".")[0] for module in modules}
        if not all(_is_installed(package, path.parent) for package in packages):
            return
        if packages.intersection(_FRAMEWORKS):
            yield node


def _import_frameworks(source: str) -> None:
    if source.endswith(".py"):
        path = Path(source)
        # Its package's own code runs first.
        if (package := path.with_name("__init__.py")).exists() and package.stat().st_size > 0:
            return
    else:
        path = Path(__file__).parents[1].joinpath(*source.split(".")).with_suffix(".py")
    # The worker meets any error again, and reports it.
    with contextlib.suppress(Exception):
        exec(compile(ast.Module(list(leading_imports(path)), []), path, "exec"), {})
        if "numpy" in sys.modules and "torch" not in sys.modules:
            importlib.import_module("ml_dtypes")  # it takes a second


def _become_worker(channel: int, output: int) -> None:
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.dup2(channel, _core.channel_descriptor)
    os.close(channel)
    os.close(output)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # or every worker would draw the same numbers
    _worker.main()


def _has_opened_a_gpu() -> bool:
    """CUDA does not survive a fork."""
    return any("nvidia" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())


def main() -> None:
    _worker.prepare_environment()
    _import_frameworks(sys.argv.pop())
    if _has_opened_a_gpu():
        return
    gc.freeze()  # a collection would copy every page
    campaign = socket.socket(fileno=os.dup(_core.channel_descriptor))
    while descriptors := socket.recv_fds(campaign, 1, 2)[1]:
        id_reader, id_writer = os.pipe()
        if (parent := os.fork()) == 0:
            campaign.close()
            if (worker := os.fork()) == 0:
                os.close(id_reader)
                os.close(id_writer)
                _become_worker(*descriptors)
            os.setpgid(worker, worker)
            os.write(id_writer, b"%d\n" % worker)
            os._exit(0)
        for descriptor in (*descriptors, id_writer):
            os.close(descriptor)
        # Once its parent has gone, the worker is the campaign's child.
        if os.waitpid(parent, 0)[1] != 0:
            return
        campaign.sendall(os.read(id_reader, 32))
        os.close(id_reader)
