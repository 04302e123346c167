"""cloudpickle, extended to the classes and modules of libraries that it fails to refer to by name."""

import importlib
import io
import pkgutil
import sys
from types import ModuleType
from typing import Any

import cloudpickle

from attncheck._setup.objects import is_from_library


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle would copy a class that its name does not lead to, such as PyTorch's SDPBackend.
        if issubclass(type(value), type) and is_from_library(value) and value.__module__ in sys.modules:
            names = [name for name, held in vars(sys.modules[value.__module__]).items() if held is value]
            if names and value.__qualname__ not in names:
                return pkgutil.resolve_name, (f"{value.__module__}:{names[0]}",)
        # It takes no subclass of a module, such as torch.backends.
        is_special_module = issubclass(type(value), ModuleType) and type(value) is not ModuleType
        if is_special_module and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()
