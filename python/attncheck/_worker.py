"""A worker process for a Python kernel. The harness's own loop runs in it."""

import os
import sys
import warnings

from attncheck import _core
from attncheck._frameworks import NoDevice
from attncheck._loading import failure_to_load, framework_advice, load_kernel
from attncheck._operations.session import FormSession
from attncheck._problems import Problem, Reported
from attncheck._session import Session

# There is a worker for each core, and they share one GPU.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PJRT_NPROC": "1",  # XLA's thread pools
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_HOST_DEVICES = 8


def _open_session(source: str, name: str) -> Session | Problem:
    if (device := os.environ.get("ATTNCHECK_DEVICE", "")) not in ("", "cpu", "cuda"):
        return Problem("bad-input", f"ATTNCHECK_DEVICE must be cpu or cuda, not {device!r}")
    advice: tuple[str, ...] = ()
    try:
        kernel = load_kernel(source, name)
        advice = framework_advice(kernel)
        return (FormSession if kernel.declaration.form else Session)(kernel, (source, name), advice)
    except Reported as reported:
        return reported.problem
    except NoDevice as reason:
        return Problem("unavailable", str(reason))
    except Exception as error:
        problem = failure_to_load(error).problem
        return problem._replace(notes=problem.notes + advice)


def share_the_machine() -> None:
    for variable, value in _ENVIRONMENT.items():
        os.environ.setdefault(variable, value)


def prepare_environment() -> None:
    """Comes before NumPy, PyTorch or JAX is imported."""
    share_the_machine()
    if os.environ.get("ATTNCHECK_DEVICE") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if "device_count" not in os.environ.get("XLA_FLAGS", ""):
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(_HOST_DEVICES))
    # A crash shows the kernel's last output, which warnings would crowd out.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


def main() -> None:
    prepare_environment()
    _core.serve(_open_session)
