"""Fetching a published file, which gets its name only once its checksum is right."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock

from spikeproof import progress
from spikeproof.errors import InputError

if TYPE_CHECKING:
    from requests import Session

BYTES_PER_READ = 1 << 18
SECONDS_OF_SILENCE = 30
RETRIES = 4
# The pauses between tries are 0, 2, 4 and 8 times this.
SECONDS_OF_BACKOFF = 1.0
PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
PARTIAL_CONTENT, PAST_THE_END = 206, 416


class Remote(NamedTuple):
    name: str
    url: str
    md5: str


def address(remote: Remote) -> str:
    """$SPIKEPROOF_MIRROR stands in for the publisher, with each file under its own checksum and name."""
    mirror = os.environ.get("SPIKEPROOF_MIRROR")
    return f"{mirror.rstrip('/')}/{remote.md5}/{remote.name}" if mirror else remote.url


def fetch(remote: Remote, folder: Path) -> Path:
    """Download `remote` into `folder`. What has come is kept, so that a later call fetches only the rest."""
    target, partial = folder / remote.name, folder / f".{remote.md5}.download"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if target.exists():
            return target
        was_begun = partial.exists()
        _transfer(remote, partial)
        if was_begun and _fault(partial, remote.md5):  # The fault may lie in the part that was kept.
            partial.unlink()
            _transfer(remote, partial)
        if fault := _fault(partial, remote.md5):
            partial.unlink()
            raise _failed(remote, folder, f"{fault}. Nothing was kept")
        return partial.replace(target)


def _transfer(remote: Remote, partial: Path) -> None:
    """Go on after each break, until several in a row have brought the file no further."""
    import requests
    from urllib3 import Retry
    from urllib3.exceptions import HTTPError

    retry = Retry(
        RETRIES,
        status_forcelist=PASSING_FAULTS,
        backoff_factor=SECONDS_OF_BACKOFF,
        respect_retry_after_header=False,
    )
    furthest, idle = _size(partial), 0
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        while True:
            try:
                return _append_rest(session, remote, partial)
            except requests.RequestException as error:  # urllib3 has tried again already.
                cause = f"the request failed ({str(error)[:300]})"
                break
            except HTTPError as error:
                cause = f"the transfer broke off ({str(error)[:200]})"
                furthest, idle = (_size(partial), 0) if _size(partial) > furthest else (furthest, idle + 1)
                if idle >= RETRIES:
                    break
    kept = f"The first {_size(partial):,} bytes are kept" if _size(partial) else "Nothing was kept"
    raise _failed(remote, partial.parent, f"{cause}. {kept}")


def _append_rest(session: "Session", remote: Remote, partial: Path) -> None:
    start = _size(partial)
    # Ranges count the bytes that are sent, so the server must not compress them on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with session.get(address(remote), headers=headers, stream=True, timeout=SECONDS_OF_SILENCE) as reply:
        if start and reply.status_code == PAST_THE_END:
            return
        reply.raise_for_status()
        mode = "ab" if reply.status_code == PARTIAL_CONTENT else "wb"
        with (
            partial.open(mode) as file,
            progress.track(f"Downloading {remote.name}", reply.raw.length_remaining or 0) as advance,
        ):
            # Unlike iter_content, read1 hands over the bytes that came just before a break.
            while piece := reply.raw.read1(BYTES_PER_READ, decode_content=True):
                advance(file.write(piece))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fault(path: Path, expected: str) -> str | None:
    with path.open("rb") as file:
        head = file.peek(256).lstrip().lower()
        md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 == expected:
        return None
    if head.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "the reply was an HTML page, not the file"
    return f"the reply has the MD5 checksum {md5}" if _size(path) else "the reply was empty"


def _failed(remote: Remote, folder: Path, cause: str) -> InputError:
    return InputError(
        f"Could not download {address(remote)}: {cause}. Try again, or download it manually in a browser and "
        f"save it as {folder / remote.name} (MD5 {remote.md5})."
    )
