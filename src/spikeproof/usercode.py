"""Importing the code that a user names as `file.py:name` or `package.module:name`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from itertools import accumulate, product
from pathlib import Path
from types import ModuleType
from typing import Any

from spikeproof.errors import InputError, unknown

FOLDERS_ABOVE = 2
_imported: dict[str, Path] = {}  # Where each of the user's own top-level modules came from.


def is_reference(text: str) -> bool:
    source, _, name = text.rpartition(":")
    return bool(source) and name.isidentifier()


@contextmanager
def search_path(reference: str) -> Iterator[None]:
    """Let the file import its project's modules, wherever the command is given.

    Its folder, its package's and the working directory come first. The folders above come last, since a
    project's root cannot be told, and so they hide no installed module.
    """
    source = reference.rpartition(":")[0]
    first, last = _roots(Path(source).resolve()) if source.endswith(".py") else ([Path.cwd()], [])
    sys.path[:] = [*map(str, first), *sys.path, *map(str, last)]
    for name, place in list(_imported.items()):
        # Two projects may each have a module `layers`, and neither must get the other's.
        if (found := PathFinder.find_spec(name)) and _place(found) != place:
            del _imported[name]
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            if (
                "." not in name
                and (found := PathFinder.find_spec(name))
                and _place(found).parent in first + last
            ):
                _imported[name] = _place(found)
        for folder in map(str, first + last):
            if folder in sys.path:
                sys.path.remove(folder)


def _roots(file: Path) -> tuple[list[Path], list[Path]]:
    """Where the file's imports are looked for before the installed modules, and where after them."""
    home = next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)
    above = [folder for folder in home.parents[:FOLDERS_ABOVE] if folder.is_dir() and not _is_shared(folder)]
    return [file.parent, home, Path.cwd()], above


def _is_shared(folder: Path) -> bool:
    """Anyone may put a module into such a folder as /tmp."""
    return os.name == "posix" and bool(folder.stat().st_mode & stat.S_IWOTH)


def _place(spec: ModuleSpec) -> Path:
    """A package's folder, or a module's file."""
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))


def resolve(reference: str) -> Any:
    """Run the module that `reference` names, and return the object after the colon."""
    if not is_reference(reference):
        raise InputError(f"Expected file.py:name or package.module:name, found {reference!r}.")
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"There is no file {source}. Give its path from the working directory.")
    try:
        with search_path(reference):
            module = _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Importing {source} failed with {type(error).__name__}: {error}. It must import on its own; "
            "keep a script's work under `if __name__ == '__main__':`."
        ) from error
    if not hasattr(module, name):
        offered = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"name in {source}:", name, offered)
    return getattr(module, name)


def file_of(reference: str) -> Path:
    """The file that a resolved reference names."""
    source = reference.rpartition(":")[0]
    return Path(source if source.endswith(".py") else inspect.getfile(importlib.import_module(source)))


def plain_source(path: Path) -> str:
    """The file's code without its comments and layout."""
    return ast.unparse(ast.parse(path.read_bytes()))


def imported_sources(reference: str) -> list[str]:
    """The plain source of each of the user's own modules that a resolved reference imports, however indirectly.

    A module is the user's own if it lies in a folder that `search_path` adds.
    """
    try:
        files = [file_of(reference).resolve()]
    except TypeError:  # A module without a file.
        return []
    first, last = _roots(files[0])
    roots = [] if first[1].name in ("site-packages", "dist-packages") else first + last
    sources = []
    for file in files:
        with suppress(OSError, SyntaxError, ValueError):
            files += [found for found in dict.fromkeys(_imported_by(file, roots)) if found not in files]
            sources.append(plain_source(file))
    return sources[1:]


def _imported_by(file: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if not (roots and isinstance(node, ast.Import | ast.ImportFrom)):
            continue
        package, level = getattr(node, "module", None), getattr(node, "level", 0)
        for root, alias in product(file.parents[level - 1 : level] if level else roots, node.names):
            parts = [*(package.split(".") if package else ()), *alias.name.split(".")]
            for place in accumulate(parts, Path.joinpath, initial=root):
                if place.name == "spikeproof" and place != root:
                    break
                modules = [place / "__init__.py", place.parent / f"{place.name}.py"]
                if place == root:
                    modules = modules[:1] if level else []
                yield from (module.resolve() for module in modules if module.is_file())


def _run_file(path: Path) -> ModuleType:
    # Named by place and content: two files called model.py stay apart, and an edited one is read again.
    source = path.read_bytes()
    name = f"{path.stem}_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:12]}"
    imports = [node for node in ast.walk(ast.parse(source, str(path))) if isinstance(node, ast.ImportFrom)]
    if depth := max((node.level for node in imports), default=0):
        # Relative imports need the file to be a module of its package.
        depth = max(depth, len(path.resolve().parent.relative_to(_roots(path.resolve())[0][1]).parts))
        name = ".".join([*path.resolve().parent.parts[-depth:], name])
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
