"""Finding the user's copy of a published data set, or else downloading it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from spikeproof.data.named.catalog import PUBLISHED, Published
from spikeproof.data.named.downloads import address, fetch
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.recognize import SPIKINGJELLY_FOLDERS
from spikeproof.data.storage.cache import cache_folder
from spikeproof.errors import InputError

DEBIAN_DATASETS = Path("/usr/share/datasets")


def locate(name: str, options: DataOptions, download: bool) -> Path:
    """The file or folder that holds the set."""
    published = PUBLISHED[name]
    chosen = options.root or os.environ.get("SPIKEPROOF_DATA")
    root = Path(chosen).expanduser() if chosen else cache_folder() / "downloads"
    home = root / name
    missing = [remote for remote in published.remotes if not (home / remote.name).exists()]
    is_unfinished = missing and len(missing) < len(published.remotes) and (home / ".lock").exists()
    places = [root] if options.root else [root, Path("data"), DEBIAN_DATASETS]
    copy = next((copy for place in places for copy in _copies(published, place, place == root)), None)
    if copy and not is_unfinished:
        return copy
    if not (download and published.remotes) or os.environ.get("SPIKEPROOF_OFFLINE", "0") not in ("", "0"):
        raise InputError(_how_to_get(name, places, home))
    for remote in missing:
        fetch(remote, home)
    return home / published.remotes[0].name if len(published.remotes) == 1 else home


def _copies(published: Published, place: Path, may_be_it: bool) -> Iterator[Path]:
    """The copies under `place`, as torchvision, SpikingJelly, tonic and Debian lay them out."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    names = {plain(name) for name in (published.title, *published.aliases)}
    homes = sorted(path for path in place.glob("*") if plain(path.name) in names and path.is_dir())
    is_cifar = published.marks[0].startswith("cifar-")  # torchvision gives CIFAR no folder of its own.
    for home in [*homes, *[place] * (may_be_it or is_cifar)]:
        for folder in (home, home / "raw", *(home / inner for inner in SPIKINGJELLY_FOLDERS)):
            for mark in published.marks:
                if match := next(folder.glob(mark), None):
                    yield (
                        match if match.name.startswith("cifar-") or match.name.endswith("tar.gz") else folder
                    )


def _how_to_get(name: str, places: list[Path], home: Path) -> str:
    published = PUBLISHED[name]
    files = "".join(f"\n  {remote.name}: {address(remote)}" for remote in published.remotes)
    steps = (
        "Its owner requires a manual download. " + published.manual.format(folder=home)
        if published.manual
        else f"Downloads are switched off. Unset SPIKEPROOF_OFFLINE, or put these files in {home}:{files}"
    )
    return (
        f"Found no copy of {published.title} in {', '.join(map(str, places))}. If you have one, give its path, "
        f"or set SPIKEPROOF_DATA to the folder that holds it. {steps}"
    )
