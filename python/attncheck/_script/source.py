"""Copies a kernel out of its module, with what it needs and without its declaration."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cloudpickle

from attncheck._kernel import Function, Kernel
from attncheck._loading import is_installed
from attncheck._script import pieces
from attncheck._setup import pickling

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNSUPPORTED = re.compile(r"\battncheck\.Unsupported\b")


class Source(NamedTuple):
    text: str
    functions: list[str]  # an expression for each
    configs: str | None = None  # one for the list of them, unless each is spelt out


def expression(value: object) -> str:
    """A literal where there is one."""
    try:
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError):
        pass
    return f'__import__("pickle").loads({pickling.dumps(value)!r})'


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _SCOPES):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _imports_apart(node: ast.Import | ast.ImportFrom, package: str | None) -> Iterator[str]:
    """One absolute import for each name, so that those of attncheck can be left out."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            yield f"import {ast.unparse(alias)}"
        elif (node.module, alias.name) == ("attncheck", "Unsupported"):
            yield f"{alias.asname or alias.name} = NotImplementedError"
        else:
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield f"from {origin} import {ast.unparse(alias)}"


class _Statement:
    def __init__(self, node: ast.stmt, lines: list[str], kernels: set[str]) -> None:
        decorators = getattr(node, "decorator_list", [])
        if getattr(node, "name", None) in kernels:
            decorators = decorators[1:]
        first = min(part.lineno for part in [node, *decorators])
        self.text = _UNSUPPORTED.sub("NotImplementedError", "\n".join(lines[first - 1 : node.end_lineno]))
        self.node = node
        self.binds = set(_bound_by(node))
        self.uses = {name.id for name in ast.walk(ast.parse(self.text)) if isinstance(name, ast.Name)}

    def imported(self) -> Iterator[str]:
        """The top-level packages; "." for a relative import."""
        for node in ast.walk(self.node):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield "." if node.level else (node.module or "").partition(".")[0]

    def is_setting(self, ours: set[str]) -> bool:
        """Whether it is there for its effect, as `torch.backends.x = False` is."""
        is_text = isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Constant)
        # An import that nothing uses may register an operator.
        is_import = isinstance(self.node, ast.Import | ast.ImportFrom) and "attncheck" not in self.imported()
        has_effect = not self.binds or is_import
        return has_effect and not is_text and not self.uses & ours


def _statements(module: ModuleType, kernels: set[str]) -> Iterator[_Statement]:
    text = inspect.getsource(module)
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for line in _imports_apart(node, module.__package__):
                yield _Statement(ast.parse(line).body[0], [line], kernels)
        else:
            yield _Statement(node, text.split("\n"), kernels)


def _needed_statements(module: ModuleType, roots: set[str]) -> list[_Statement]:
    kernels = {name for name, value in vars(module).items() if isinstance(value, Kernel)}
    statements = list(_statements(module, kernels))
    ours = {"attncheck", "__name__", *kernels}
    kept = {statement for statement in statements if statement.is_setting(ours)}
    while True:
        needed = roots.union(*(statement.uses for statement in kept))
        more = {statement for statement in statements if statement.binds & needed} - kept
        if not more:
            return [statement for statement in statements if statement in kept]
        kept |= more


def _folders_of_neighbours(module: ModuleType, imported: Iterable[str]) -> set[str]:
    """Where the kernel's own project lies, if it imports from there."""
    files = [Path(getattr(sys.modules.get(name), "__file__", None) or "/") for name in imported]
    folders = {file.parents[file.name == "__init__.py"] for file in files if file.name}
    around = Path(module.__file__ or "/").parents
    return {str(folder) for folder in folders if folder in around and not is_installed(folder)}


def _path_lines(module: ModuleType, imported: Iterable[str]) -> str:
    folders = sorted(_folders_of_neighbours(module, imported))
    return "".join(f'__import__("sys").path.insert(0, {folder!r})\n' for folder in folders)


def _joined(statements: Iterable[_Statement], preamble: str) -> str:
    parts = []
    for statement in statements:
        if "__future__" not in statement.imported():
            parts.append(preamble)
            preamble = ""
        gap = "\n\n" if isinstance(statement.node, _SCOPES) else ""
        parts.append(f"{gap}{statement.text}\n{gap}")
    return re.sub(r"\n{4,}", "\n\n\n", "".join(parts)).strip()


def _copied(module: ModuleType, names: list[str]) -> Source | None:
    try:
        statements = _needed_statements(module, set(names))
    except (OSError, TypeError, SyntaxError):
        return None
    imported = {name for statement in statements for name in statement.imported()}
    if "." in imported:
        return None
    # Only a decorator can be left out: `f = attncheck.attention(...)(f)` stays, as does an annotation.
    preamble = _path_lines(module, imported) + pieces.WITHOUT_ATTNCHECK * ("attncheck" in imported)
    return Source(_joined(statements, preamble), names)


def source_of(kernel: Kernel) -> Source:
    """The forward function, then the backward one if it has its own. What has no source is pickled."""
    backward = kernel.declaration.backward
    functions: list[Function] = [kernel, *([backward] if callable(backward) else [])]
    names = [getattr(function, "__name__", "") for function in functions]
    module = sys.modules.get(kernel.__module__)
    if module is not None:  # for the configurations too, since the script does not import this module
        cloudpickle.register_pickle_by_value(module)
    in_module = all(getattr(module, name, None) in (*functions, kernel.function) for name in names)
    if module is not None and in_module and (copied := _copied(module, names)):
        return copied
    # A pickle imports the modules that its functions use.
    text = _path_lines(module, [name for name in sys.modules if "." not in name]) if module else ""
    return Source(text, [expression(function) for function in [kernel.function, *functions[1:]]])
