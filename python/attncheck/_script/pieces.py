"""The text of a script's fixed parts. Each goes into the body of one function."""

HEADER = '''\
"""Repeats a failing call of a kernel, on the tensors in the .safetensors file of the same name.

That file also holds the float64 results, each with a bound on the rounding error of a correct kernel.
The script ends with an error for as long as the kernel fails.
"""
'''

WITHOUT_ATTNCHECK = """\
import functools
import sys
import types


def _declare(function=None, *_, backward=False, configs=None, **__):  # stands in for the decorators
    if not callable(function):
        return functools.partial(_declare, backward=backward, configs=configs)
    kernel = functools.update_wrapper(functools.partial(function), function, updated=())
    configs = list(configs.values() if hasattr(configs, "values") else configs or ())
    kernel.function, kernel.declaration = function, types.SimpleNamespace(backward=backward, configs=configs)
    return kernel


try:
    import attncheck
except ImportError:
    attncheck = sys.modules["attncheck"] = types.ModuleType("attncheck")
    attncheck.attention = attncheck.rope = attncheck.merge = _declare
    attncheck.Case = attncheck.Kernel = object
    attncheck.Unsupported = NotImplementedError
attncheck.gate = attncheck.fuzz = attncheck.replay = lambda *_, **__: {}
"""

IMPORTING = """\
import importlib
import sys

sys.path[:0] = {first!r}
sys.path += {last!r}

{without_attncheck}\
_kernel = getattr(importlib.import_module({module!r}), {name!r})\
"""

# A trial of the script prints a line in its place.
FAILING_CALL = "# The call that fails.\n"

OPENING = {
    "torch": """\
import numpy as np
import torch
from safetensors.torch import load_file

def on_host(tensor):
    return tensor.detach().cpu().double().numpy()

def given(name, strides, offset):
    values = saved[name]
    span = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    memory = torch.empty(span + 1024, dtype=values.dtype, device=device)
    if span < 2**28:
        around[name] = memory.view(torch.uint8).fill_(0xFF)  # NaN
    view = memory.as_strided(values.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    view[distinct] = values[distinct].to(device)
    return view

def dirty_free_memory(*tensors):  # so that an element which is never written shows
    return len([torch.full_like(tensor, torch.nan) for tensor in tensors for _ in range(3)])
""",
    "numpy": """\
import ml_dtypes  # noqa: F401  (for bfloat16)
import numpy as np
from safetensors.numpy import load_file

def on_host(tensor):
    return np.array(tensor, np.float64)

def given(name, strides, offset):
    values = saved[name]
    span = offset + sum((size - 1) * stride for size, stride in zip(values.shape, strides))
    memory = np.empty(span + 1024, values.dtype)
    if span < 2**28:
        around[name] = memory.view(np.uint8)
        around[name][:] = 0xFF  # NaN
    steps = np.multiply(strides, values.itemsize)
    view = np.ndarray(values.shape, values.dtype, memory, offset * values.itemsize, steps)
    view[...] = values
    return view

def dirty_free_memory(*tensors):  # so that an element which is never written shows
    return len([np.full_like(tensor, np.nan) for tensor in tensors for _ in range(3)])
""",
    "jax": """\
import jax
import numpy as np
from safetensors.numpy import load_file

def on_host(tensor):
    return np.array(tensor, np.float64)

def given(name):
    return jax.numpy.asarray(saved[name])
""",
}

LOADING = """\
saved, around = load_file(__file__.removesuffix(".py") + ".safetensors"), {}
"""

# Work on any other stream then overtakes the stream's own.
ON_A_SIDE_STREAM = "torch.cuda.synchronize()\ntorch.cuda.set_stream(torch.cuda.Stream())\n"
DELAYING_THE_STREAM = "torch.cuda._sleep(10**8)  # so that work on another stream shows\n"

JOINING_RANKS = """\
for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
    __import__("os").environ.setdefault(variable, "lo")
torch.distributed.init_process_group(backend, "file://" + meeting_place, rank=rank, world_size=ranks)
saved = {name.removesuffix(f"@{rank}"): tensor for name, tensor in saved.items()}
"""

STARTING_RANKS = """\
    import tempfile

    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_reproduce, (folder + "/ranks",), {ranks})
"""

COMPARING = """\
for name, result in results.items():
    got, exact, bound = on_host(result), on_host(saved["exact_" + name]), on_host(saved["bound_" + name])
    with np.errstate(invalid="ignore"):
        right = (abs(got - exact) <= bound) | (got == exact)
    right |= np.isinf(bound) & ~(np.isinf(exact) & np.isnan(got))
{signed_zeros}\
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise SystemExit(
            f"{{name}}{{list(at)}} = {{got[at]:.6g}}, expected {{exact[at]:.6g}} +- {{bound[at]:.2g}};"
            f" {{(~right).sum()}} of {{right.size}} elements are wrong"
        )
"""
SIGNED_ZEROS = "    right &= (bound > 0) | (np.signbit(got) == np.signbit(exact))\n"
SIGNED_ZEROS_IN_FORWARD = '    if name.endswith("_out"):\n    ' + SIGNED_ZEROS

REMEMBERING_MEMORY = "before = {name: memory + 0 for name, memory in around.items()}\n"
CHECKING_MEMORY = """\
for name, memory in around.items():
    if (memory != before[name]).any():
        raise SystemExit(f"the kernel wrote to {name}, or next to it")
"""
CHECKING_EARLIER_RESULTS = """\
if any(on_host(result).tobytes() != values.tobytes() for result, values in returned):
    raise SystemExit("the kernel overwrote a result that it had returned earlier")
"""
CHECKING_OUT = """\
out = features["out"] if out is None else out
if on_host(out).tobytes() != on_host(features["out"]).tobytes():
    raise SystemExit("the kernel returned another tensor than `out`, with other values")\
"""

CHECKING_BITS = """\
for name, result in results.items():
    if first.setdefault(name, on_host(result).tobytes()) != on_host(result).tobytes():
        raise SystemExit(f"{name} changed between two calls on the same inputs")
"""
