"""The files under a folder or within archives, without the litter that systems and editors leave."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from spikeproof import progress
from spikeproof.data.formats.archives import ARCHIVE_SUFFIX, Unpacker
from spikeproof.data.formats.limits import MAX_MEMBERS, check_limit
from spikeproof.data.storage.cache import Record, cached, stamp
from spikeproof.errors import InputError
from spikeproof.hashing import digest

LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
MAX_NESTING = 3


@dataclass(frozen=True)
class Tree:
    """`sizes` maps each file's POSIX path under `root` to its size, in an order that every system shares.

    `origin` is what the user calls the root, and `stamp` changes whenever a file does.
    """

    root: Path
    origin: str
    sizes: dict[str, int]
    stamp: str
    empty_folders: list[str] = field(default_factory=list)
    nesting: int = 0
    packed_bytes: int = 0

    def path(self, name: str) -> str:
        return f"{self.root}{os.sep}{name}"

    def within(self, folder: str) -> "Tree":
        prefix = folder + "/"
        return replace(
            self,
            sizes={name: size for name, size in self.sizes.items() if name.startswith(prefix)},
            empty_folders=[name for name in self.empty_folders if name.startswith(prefix)],
        )

    def translate(self, message: str) -> str:
        """`message` with paths as the user knows them, rather than where the cache has them."""
        return message.replace(str(self.root), self.origin)


def scan(folder: Path) -> Tree:
    root, sizes, empty, changes = folder.absolute(), {}, [], 0
    for name, status in _walk(str(root), "", frozenset()):
        if status is None:
            empty.append(name)
            continue
        sizes[name] = status.st_size
        changes = hash((changes, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        check_limit(len(sizes), MAX_MEMBERS, "files", folder)
    return Tree(root, str(folder), sizes, digest(str(root), changes), empty)


def unpack(archives: Sequence[Path], origin: str, outer: Tree | None = None) -> Tree:
    """The archives' content, unpacked once into the cache. Several each get a folder named after them."""
    nesting = outer.nesting + 1 if outer else 1
    if nesting > MAX_NESTING:
        raise InputError(f"{origin} has archives more than {MAX_NESTING} deep. Unpack it yourself.")
    total = sum(path.stat().st_size for path in archives)
    packed = outer.packed_bytes if outer and outer.nesting else total

    def build(folder: Path) -> Record:
        folder.mkdir()
        with progress.track(f"Unpacking {Path(origin).name}", total) as advance:
            unpacker = Unpacker(folder, packed, advance)
            for path in archives:
                unpacker.unpack(path, ARCHIVE_SUFFIX.sub("", path.name) if len(archives) > 1 else "")
        tree = scan(folder)
        return {"sizes": tree.sizes, "empty": tree.empty_folders}

    root, record = cached("unpacked", [stamp(path) for path in archives], build)
    return Tree(root, origin, record["sizes"], root.name, record["empty"], nesting, packed)


def normal(name: str) -> str:
    """macOS stores "é" as two characters, and other systems as one. Bytes that are not UTF-8 are spelled out."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each file with its status, and each empty folder with None. Links are followed, except in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as found:
        entries = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in LITTER]
    if prefix and not entries:
        yield prefix[:-1], None
    for entry in sorted(entries, key=lambda entry: normal(entry.name)):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, entry.stat()
        elif not os.path.exists(entry.path):  # noqa: PTH110
            yield (
                prefix + entry.name,
                entry.stat(follow_symlinks=False),
            )  # Reading it will name the dead link.
