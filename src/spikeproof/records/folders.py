"""The guard of every output folder: one process works in it at a time, and nobody else's file is touched."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from spikeproof.errors import InputError
from spikeproof.records.atomic import PARTIAL_PATTERN

LOCK = ".lock"


class FolderBusy(InputError):
    """Another live process is working in the folder."""


class HoldsOtherWork(InputError):
    """The folder holds a result that spikeproof wrote for another subject. Overwriting would replace it."""


def guard_folder(
    folder: Path, records: Mapping[str, Callable[[Path], object]], companions: Iterable[str] = ()
) -> bool:
    """Refuse a folder in which a command would replace somebody else's file, even with `--overwrite`.

    `records` names the files that show who wrote them. Each comes with a function of the file's path, which
    returns something true for a file of ours, and otherwise something false or an InputError. `companions`
    are the command's other files, which are ours only beside such a record. Returns whether there is one.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the output must be a folder. Choose another name.")
    present = [name for name in records if os.path.lexists(folder / name)]
    for name in present:
        try:
            ours = (folder / name).is_file() and records[name](folder / name)
        except InputError as error:
            raise InputError(f"{_would_be_lost(folder / name)} Reading it as ours gave: {error}") from None
        if not ours:
            raise _would_be_lost(folder / name)
    for path in (folder / name for name in companions):
        if os.path.lexists(path) and not (present and path.is_file()):
            raise _would_be_lost(path)
    return bool(present)


def _would_be_lost(path: Path) -> InputError:
    return InputError(
        f"{path.parent} already holds a file {path.name} that spikeproof does not know as its own, and that "
        "would be lost. Move it, or choose another --out."
    )


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Create and lock `folder`, and sweep up what a killed writer left. The lock dies with the process."""
    # Taking a lock empties its file.
    guard_folder(folder, {LOCK: lambda path: not path.stat().st_size})
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise FolderBusy(
            f"Another process is working in {folder}. Wait for it, or choose another folder."
        ) from None
    with held:
        for leftover in folder.glob(PARTIAL_PATTERN):
            leftover.unlink()
        yield


def relative_to(folder: Path, path: Path) -> str:
    """`path` as a record in `folder` stores it, so that the two can be moved together."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # On Windows, another drive.
        return str(path.resolve())
