"""Unpacking zip and tar archives. Only regular files are ever made, and only inside the given folder."""

import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from spikeproof.data.formats.limits import (
    MAX_MEMBERS,
    MAX_UNPACKED_BYTES,
    check_expansion,
    check_limit,
    damaged,
    reading,
)
from spikeproof.errors import InputError

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|txz|tbz2?|tar(\.(gz|xz|bz2))?)$", re.IGNORECASE)
UTF8_NAME_FLAG = 0x800
ENCRYPTED_FLAG = 0x1
BYTES_PER_READ = 1 << 20


class Unpacker:
    """Unpacks archives into `folder`, with the limits counted over all of them.

    `packed` is the size of the user's own files. `advance` hears of each byte of an archive that is done.
    """

    def __init__(self, folder: Path, packed: int, advance: Callable[[int], None]) -> None:
        self.folder, self.packed, self.advance = folder, packed, advance
        self.members = self.unpacked = 0
        self.free = shutil.disk_usage(folder).free

    def unpack(self, path: Path, under: str = "") -> None:
        """Unpack to the subfolder `under`. Members that sit in a folder of that same name move up."""
        with reading(path), path.open("rb") as file:
            is_zip = file.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06"))
            (self._unpack_zip if is_zip else self._unpack_tar)(file, path, PurePosixPath(under))

    def _unpack_zip(self, file: IO[bytes], path: Path, under: PurePosixPath) -> None:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            self._admit(len(members), sum(member.file_size for member in members), path)
            targets = [self._target(_zip_name(member), path, under) for member in members]
            for member, target in zip(members, targets, strict=True):
                if member.flag_bits & ENCRYPTED_FLAG:
                    raise InputError(f"{path} needs a password. Unpack it yourself and give the folder.")
                if member.filename.endswith(("/", "\\")):
                    target.mkdir(parents=True, exist_ok=True)
                else:
                    with reading(f"{path}: {member.filename}"), archive.open(member) as content:
                        _write(content, target)
                self.advance(member.compress_size)

    def _unpack_tar(self, file: IO[bytes], path: Path, under: PurePosixPath) -> None:
        done, links = 0, []
        with tarfile.open(fileobj=file, tarinfo=_BoundedHeader) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # Or a million headers pile up.
                self._admit(1, member.size, path)
                target = self._target(member.name, path, under)
                if member.isdir():
                    target.mkdir(parents=True, exist_ok=True)
                elif member.isfile():
                    _write(archive.extractfile(member), target)  # type: ignore[arg-type]
                elif member.islnk() or member.issym():
                    base = PurePosixPath(member.name).parent if member.issym() else PurePosixPath()
                    links.append((self._target(str(base / member.linkname), path, under), target))
                self.advance(file.tell() - done)
                done = file.tell()
            _check_end(archive, path)
        for original, link in links:
            if not original.is_file():
                raise InputError(
                    f"{path}: {link.name} links to no file of the archive. Pack the files themselves."
                )
            self._admit(0, original.stat().st_size, path)
            link.parent.mkdir(parents=True, exist_ok=True)
            with suppress(shutil.SameFileError):
                shutil.copyfile(original, link)

    def _admit(self, members: int, size: int, path: Path) -> None:
        self.members += members
        self.unpacked += size
        check_limit(self.members, MAX_MEMBERS, "members", path)
        check_expansion(self.unpacked, self.packed, MAX_UNPACKED_BYTES, path)
        if self.unpacked > self.free:
            raise InputError(
                f"{path} unpacks to {self.unpacked:,} bytes or more, and the cache's disk has {self.free:,} "
                "free. Set SPIKEPROOF_CACHE to a folder on a larger disk."
            )

    def _target(self, name: str, path: Path, under: PurePosixPath) -> Path:
        parts: list[str] = []
        is_absolute = re.match(r"([A-Za-z]:)?[/\\]", name)
        for part in re.split(r"[/\\]", name):
            if part == ".." and parts:
                parts.pop()
            elif part not in ("", "."):
                parts.append(part)
        repeats_folder = bool(parts) and parts[0].lower() == under.name.lower()
        target = self.folder.joinpath(under, *(parts[1:] if repeats_folder else parts))
        if is_absolute or ".." in parts or not target.is_relative_to(self.folder):
            raise InputError(
                f"{path} has a member, {name}, that points outside the archive. Do not trust it."
            )
        return target


class _BoundedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a long name or a pax header of any size into memory."""
        if self.size < 0 or (not self.isfile() and self.size > BYTES_PER_READ):
            raise ValueError(f"a header declares {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_end(archive: tarfile.TarFile, path: Path) -> None:
    """tarfile takes a cut or damaged header for the end. Reading on also checks the compression's checksum."""
    stream = archive.fileobj
    assert stream is not None
    if stream.tell() - archive.offset != tarfile.BLOCKSIZE or stream.read(16 * BYTES_PER_READ).strip(b"\0"):
        raise damaged(path, "it does not end as a tar archive does")


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without saying so, and zipfile then reads code page 437."""
    if not member.flag_bits & UTF8_NAME_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _write(content: IO[bytes], target: Path) -> None:
    try:
        file = target.open("wb")
    except FileNotFoundError:
        target.parent.mkdir(parents=True)
        file = target.open("wb")
    with file:
        shutil.copyfileobj(content, file)
