"""Unpacking zip and tar archives. Nothing is ever made outside the given folder."""

import posixpath
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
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
        (home := self.folder / under).mkdir(exist_ok=True)
        with reading(path), path.open("rb") as file:
            is_zip = file.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06"))
            (self._unpack_zip if is_zip else self._unpack_tar)(file, path, home)
            for repeated in [
                inner for inner in home.iterdir() if under and inner.name.lower() == under.lower()
            ]:
                for entry in list(repeated.rename(lifted := home / ".lifted").iterdir()):
                    entry.rename(home / entry.name)
                lifted.rmdir()

    def _unpack_zip(self, file: IO[bytes], path: Path, home: Path) -> None:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            self._admit(len(members), sum(member.file_size for member in members), path)
            for member in members:
                if member.flag_bits & ENCRYPTED_FLAG:
                    raise InputError(f"{path} needs a password. Unpack it yourself and give the folder.")
                member.filename = _inside(_zip_name(member), path)
                with reading(f"{path}: {member.filename}"):
                    archive.extract(member, home)
                self.advance(member.compress_size)

    def _unpack_tar(self, file: IO[bytes], path: Path, home: Path) -> None:
        done = 0
        with tarfile.open(fileobj=file, tarinfo=_BoundedHeader) as archive:
            for member in archive:
                self._admit(1, member.size, path)
                member.name = _inside(member.name, path)
                try:
                    archive.extract(member, home, set_attrs=False, filter="data")
                except tarfile.FilterError as error:
                    raise InputError(
                        f"{path} has a member that is no file or points outside it: {error}."
                    ) from None
                self.advance(file.tell() - done)
                done = file.tell()
            _check_end(archive, path)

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


def _inside(name: str, path: Path) -> str:
    """The name with forward slashes. The libraries would move some names that point outside back in, unsaid."""
    if re.match(r"([A-Za-z]:)?/|\.\.(/|$)", posixpath.normpath(name := name.replace("\\", "/"))):
        raise InputError(f"{path} has a member, {name}, that points outside the archive. Do not trust it.")
    return name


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
