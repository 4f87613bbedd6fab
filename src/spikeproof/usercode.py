"""Importing the code that a user names as `file.py:name` or `package.module:name`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, product
from pathlib import Path
from types import ModuleType
from typing import Any

from spikeproof.errors import InputError, unknown


def is_reference(text: str) -> bool:
    source, _, name = text.rpartition(":")
    return bool(source) and name.isidentifier()


@contextmanager
def search_path(reference: str) -> Iterator[None]:
    """Put the working directory and the file's own folder on the import path, as `python file.py` would."""
    source = reference.rpartition(":")[0]
    folders = [str(Path(source).resolve().parent)] if source.endswith(".py") else []
    folders.append(str(Path.cwd()))
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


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

    A module is the user's own if it lies under the working directory or beside the file or its package.
    """
    try:
        files = [file_of(reference).resolve()]
    except TypeError:  # A module without a file.
        return []
    home = files[0].parent
    while (home / "__init__.py").is_file() and home != home.parent:
        home = home.parent
    installed = home.name in ("site-packages", "dist-packages")
    roots = [] if installed else [files[0].parent, home, Path.cwd()]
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
