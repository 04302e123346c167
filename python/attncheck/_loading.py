"""Finds the kernel that `path/file.py:function` names."""

import importlib
import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from attncheck._kernel import Kernel
from attncheck._problems import Problem, Reported, headline, installing_advice, their_traceback
from attncheck._spelling import unknown

# While this is true, a script's own calls of `gate` must not start more workers.
importing = False

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(path: str | Path) -> bool:
    """Whether it belongs to Python or to its packages, and not to the user's project."""
    return "-packages" in str(path) or str(path).startswith(_STANDARD_LIBRARY) or str(path).endswith(".zip")


def import_name(path: Path) -> tuple[Path, str]:
    """The folder that leads the search path, and the module's name: within its package, if it has one."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and all(part.isidentifier() for part in parts):
        return root, ".".join(parts).removesuffix(".__init__")
    is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    return root, "attncheck_kernel" if is_taken or "." in path.stem else path.stem


def _import_file(path: Path) -> ModuleType:
    """As Python would run it: beside its neighbours, or within its package."""
    root, name = import_name(path)
    sys.path.insert(0, str(root))
    if root != path.parent and name not in (path.stem, "attncheck_kernel"):
        return importlib.import_module(name)

    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    # Cached bytecode misses an edit that keeps the file's size and comes within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def failure_to_load(error: BaseException) -> Reported:
    text = f"the kernel did not load: {headline(error)}"
    # Nothing in an adapter's own lines helps with a library that is missing.
    lacks_library = isinstance(error, ImportError) and str(error).startswith("this adapter needs")
    return Reported(
        Problem("unavailable", text, (installing_advice(),) if lacks_library else their_traceback(error))
    )


def framework_advice(kernel: Kernel) -> tuple[str, ...]:
    """For a kernel that has PyTorch only by default. To be asked before attncheck imports that itself."""
    if kernel.declaration.framework != "torch" or "torch" in sys.modules:
        return ()
    other = "jax" if "jax" in sys.modules else "numpy"
    return (f'The kernel is given PyTorch tensors, but does not import torch. Is framework="{other}" meant?',)


def load_kernel(source: str, name: str) -> Kernel:
    """`source` is a file, or one of our own modules. Without a name, it must hold exactly one kernel."""
    global importing
    was_importing, importing = importing, True
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Reported:
        raise
    except BaseException as error:
        raise failure_to_load(error) from None
    finally:
        importing = was_importing

    kernels = {key: value for key, value in vars(module).items() if isinstance(value, Kernel)}
    if name in kernels:
        return kernels[name]
    if not name and len(kernels) == 1:
        return next(iter(kernels.values()))
    advice = "put @attncheck.attention(...) or @attncheck.rope(...) above it, as the outermost decorator"
    if name in vars(module):
        raise Reported(Problem("unavailable", f"the kernel did not load: {name} has no decorator; {advice}"))
    if not kernels:
        missing = f"function {name!r}" if name else "decorated function"
        raise Reported(Problem("bad-input", f"{source} has no {missing}; write one, and {advice}"))
    if not name:
        raise Reported(Problem("bad-input", f"add :FUNCTION to {source}, which has {', '.join(kernels)}"))
    raise Reported(Problem("bad-input", f"{source}: {unknown('kernel', name, kernels)}"))
