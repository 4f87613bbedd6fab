"""Fetching a published file, which gets its name only once its checksum is right."""

import os
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from spikeproof import progress
from spikeproof.errors import InputError

RETRIES = 3


class Remote(NamedTuple):
    name: str
    url: str
    md5: str


def address(remote: Remote) -> str:
    """$SPIKEPROOF_MIRROR stands in for the publisher, with each file under its own checksum and name."""
    mirror = os.environ.get("SPIKEPROOF_MIRROR")
    return f"{mirror.rstrip('/')}/{remote.md5}/{remote.name}" if mirror else remote.url


def fetch(remote: Remote, folder: Path) -> None:
    import pooch

    name, url = remote.name, address(remote)
    files = pooch.Pooch(folder, "", {name: f"md5:{remote.md5}"}, {name: url}, RETRIES, allow_updates=False)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock"):
            files.fetch(
                name, downloader=pooch.HTTPDownloader(progressbar=progress.has_bars(), chunk_size=1 << 18)
            )
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not download {url}: {str(error)[:300].rstrip('.')}. Try again, or download it manually in a "
            f"browser and save it as {folder / name} (MD5 {remote.md5})."
        ) from None
