"""Files that we write for people, who may then edit them: reports, tables, pictures and exports.

No mark inside a file shows that it is still as we wrote it. So each has its hash in a hidden file beside it, and
one that does not match is kept under another name before its own is used again.
"""

import hashlib
import os
from itertools import count
from pathlib import Path

from spikeproof import progress
from spikeproof.records.atomic import write_bytes, write_text


def write_output(path: Path, content: bytes) -> None:
    """Write `content` to `path`. What was there is lost only if it is exactly what we last wrote."""
    new, old = hashlib.sha256(content).hexdigest(), _hash(path)
    if old != new and not is_untouched(path):
        _set_aside(path)
        old = None
    # Both hashes first, so that a kill between the two writes leaves a file that is known.
    write_text(_receipt(path), f"{new}\n{old or ''}\n")
    write_bytes(path, content)


def remove_output(path: Path) -> None:
    """Free the name `path`, on the terms of `write_output`."""
    if not is_untouched(path):
        _set_aside(path)
    path.unlink(missing_ok=True)
    _receipt(path).unlink(missing_ok=True)


def is_untouched(path: Path) -> bool:
    """Whether `path` holds exactly what `write_output` put there."""
    found, receipt = _hash(path), _receipt(path)
    return found is not None and receipt.is_file() and found.encode() in receipt.read_bytes().split()


def _set_aside(path: Path) -> None:
    if not os.path.lexists(path) or (path.is_file() and not path.stat().st_size):
        return
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    progress.say(f"{path} may hold somebody's own work, and is kept as {kept}.")


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.written")


def _hash(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
