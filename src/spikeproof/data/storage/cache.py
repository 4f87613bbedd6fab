"""The cache of downloads, unpacked archives and decoded samples. Any part of it can be deleted between runs."""

import atexit
import functools
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_dir

from spikeproof import progress
from spikeproof.hashing import digest
from spikeproof.records.atomic import PARTIAL_SUFFIX, write_text

# Raise this whenever a reader's output changes, so that older entries are not used.
VERSION = 2
Record = dict[str, Any]


def cache_folder() -> Path:
    """$SPIKEPROOF_CACHE, or the system's place for caches, or a temporary folder if that is read-only."""
    chosen = os.environ.get("SPIKEPROOF_CACHE") or user_cache_dir("spikeproof")
    return _writable(Path(chosen).expanduser().absolute())


def cached(kind: str, key: object, build: Callable[[Path], Record]) -> tuple[Path, Record]:
    """The file or folder that `build(path)` makes for `key`, and the record that it returns.

    The record is written last and holds the file's size, so an entry that was interrupted or truncated is
    built again. Processes that want the same entry wait for the first.
    """
    path = cache_folder() / kind / digest(VERSION, key)
    index = path.with_suffix(".json")
    if (record := _complete(path, index)) is not None:
        return path, record
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if (record := _complete(path, index)) is not None:
            return path, record
        index.unlink(missing_ok=True)
        _remove(path)
        try:
            record = build(path)
        except BaseException:
            _remove(path)
            raise
        write_text(index, json.dumps({"bytes": _size(path), "record": record}))
    return path, record


def remembered(kind: str, key: object, find: Callable[[], Record]) -> Record:
    """An entry that is only a record."""

    def build(path: Path) -> Record:
        path.touch()
        return find()

    return cached(kind, key, build)[1]


def stamp(path: Path) -> tuple[str, int, int, int]:
    """What changes when a file does, without reading it."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _complete(path: Path, index: Path) -> Record | None:
    try:
        entry = json.loads(index.read_bytes())
        return entry["record"] if entry["bytes"] == _size(path) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _size(path: Path) -> int:
    return 0 if path.is_dir() else path.stat().st_size


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    for leftover in [path, *path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}")]:
        leftover.unlink(missing_ok=True)


@functools.cache
def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        progress.say(
            f"Cannot write to {folder} ({error.strerror}), so nothing is kept. Set SPIKEPROOF_CACHE."
        )
        folder = Path(tempfile.mkdtemp(prefix="spikeproof-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
