"""Whether a kernel that names no device may run on the CPU: only where no GPU was to be expected."""

import os
from pathlib import Path

from attncheck._frameworks import NoDevice
from attncheck._frameworks.cuda_driver import is_installed

_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
# CUDA's images say "all", wherever they run.
_NO_PARTICULAR_GPU = ("", "-1", "all", "none", "void", "NoDevFiles")


def _is_nvidia_gpu(device: Path) -> bool:
    try:
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
    except OSError:
        return False
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CONTROLLER)


def sign_of_gpu(root: Path = Path("/")) -> str | None:
    for variable in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"):
        if os.environ.get(variable, "") not in _NO_PARTICULAR_GPU:
            return f"{variable} names one"
    if any(map(_is_nvidia_gpu, root.glob("sys/bus/pci/devices/*"))):
        return "this machine has one"
    if (root / "dev/nvidiactl").exists() or (root / "proc/driver/nvidia").exists() or is_installed():
        return "NVIDIA's driver is installed"
    return None


def allow_cpu(library: str, gpus: int = 0) -> None:
    """Raises NoDevice if not. Where there are `gpus`, they are too few for the kernel's mesh."""
    chosen = os.environ.get("ATTNCHECK_DEVICE")
    if chosen == "cuda":
        raise NoDevice(
            f"no GPU: ATTNCHECK_DEVICE is cuda, and {library} finds {'too few' if gpus else 'none'}"
        )
    if chosen != "cpu" and gpus == 0 and (sign := sign_of_gpu()):
        raise NoDevice(
            f"no GPU: {library} finds none, although {sign}. To judge the kernel on the CPU, declare"
            ' device="cpu" or set ATTNCHECK_DEVICE=cpu'
        )
