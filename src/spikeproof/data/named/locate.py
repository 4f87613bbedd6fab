"""Data sets by name: the packaged ones, a copy that the user has, or a download."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from spikeproof.data.events import moving_bars
from spikeproof.data.events.simulate import SimulatedFrames
from spikeproof.data.folders.samples import list_samples
from spikeproof.data.folders.tree import Tree, scan
from spikeproof.data.formats.npy import read_npz
from spikeproof.data.named.catalog import PUBLISHED, Published
from spikeproof.data.named.downloads import address, fetch
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.arrays import from_arrays
from spikeproof.data.readers.packed import MNIST_EPS
from spikeproof.data.readers.recognize import SPIKINGJELLY_FOLDERS, collect_path, collect_tree
from spikeproof.data.readers.recordings import GESTURES, collect_recordings, framing_for, list_trials
from spikeproof.data.splitting import Collection
from spikeproof.data.storage.cache import cache_folder
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.hashing import file_digest

MOVING_BARS = "moving-bars"
NAMES = ("fashion-mini", "fashion-mini-events", MOVING_BARS, *PUBLISHED)
FASHION_MINI = Path(__file__).parent / "fashion_mini" / "images.npz"
FASHION_MNIST_HASH = "47f4cb73769b1ee8"
DEBIAN_DATASETS = Path("/usr/share/datasets")
EVENT_SENSORS = {"cifar10-dvs": (128, 128), "dvs-gesture": (128, 128), "n-mnist": (34, 34)}
WHOLE_SIZES = {
    "mnist": 70_000,
    "fashion-mnist": 70_000,
    "imagenet": 1_331_167,
    "cifar10-dvs": 10_000,
    "dvs-gesture": 1_464,
    "n-mnist": 70_000,
}


def collect_named(name: str, options: DataOptions, download: bool) -> Collection:
    if name == "fashion-mini":
        return replace(from_arrays(read_npz(FASHION_MINI), name, options), default_eps=MNIST_EPS)
    if name == "fashion-mini-events":
        return _simulate_fashion_mini(options)
    if name == MOVING_BARS:
        return _simulate_bars(options)
    published = PUBLISHED[name]
    copy = _obtain(name, options, download)
    found = _collect_events(name, copy, options) if name in EVENT_SENSORS else collect_path(copy, options)
    found.name, count = published.title, sum(map(len, found.parts.values()))
    is_fashion = found.content_hash == FASHION_MNIST_HASH
    if (
        name in ("mnist", "fashion-mnist")
        and count == WHOLE_SIZES[name]
        and is_fashion != (name == "fashion-mnist")
    ):
        raise InputError(
            f"{copy} is not {found.name}: MNIST and Fashion-MNIST name their files alike, and these have "
            "other content. Check the name, or give the path."
        )
    if count != WHOLE_SIZES.get(name, count):
        found.notes.append(
            f"{copy} has {count:,} samples, and all of {found.name} has {WHOLE_SIZES[name]:,}."
        )
    return name_fashion_mnist(found)


def name_fashion_mnist(found: Collection) -> Collection:
    """idx files carry no names, of the set or of its classes."""
    if found.content_hash != FASHION_MNIST_HASH:
        return found
    with np.load(FASHION_MINI) as mini:
        return replace(found, name="Fashion-MNIST", classes=mini["classes"].tolist(), default_eps=MNIST_EPS)


def _simulate_fashion_mini(options: DataOptions) -> Collection:
    arrays = read_npz(FASHION_MINI)
    parts = {
        role: [
            (image.tobytes(), int(label))
            for image, label in zip(arrays[f"x_{role}"], arrays[f"y_{role}"], strict=True)
        ]
        for role in ("train", "test")
    }
    name, shape = "fashion-mini (simulated events)", arrays["x_test"].shape[1:]
    listing = Listing.of(name, parts, arrays["classes"].tolist(), name, np.zeros(0), [])
    return listing.decode_once(SimulatedFrames(framing_for((shape[1], shape[2]), options)), options)


def _simulate_bars(options: DataOptions) -> Collection:
    """In the order of class folders, so that the set equals its written recordings."""
    parts = {
        role: [(scene, moving_bars.label_of(scene)) for scene in sorted(scenes, key=moving_bars.label_of)]
        for role, scenes in moving_bars.SCENES.items()
    }
    name = f"{MOVING_BARS} (simulated events)"
    listing = Listing.of(
        name, parts, moving_bars.DIRECTIONS, file_digest(Path(moving_bars.__file__)), np.zeros(0), []
    )
    alone = options.model_copy(update={"workers": 0})  # Starting processes would take longer than the work.
    return listing.decode_once(moving_bars.BarFrames(framing_for(moving_bars.SENSOR, options)), alone)


def _obtain(name: str, options: DataOptions, download: bool) -> Path:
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

    names = {plain(name) for name in published.folders}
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


def _collect_events(name: str, copy: Path, options: DataOptions) -> Collection:
    def read(tree: Tree, title: str, options: DataOptions) -> Collection | None:
        listing = list_trials(tree, title) or (list_samples(tree, title, options) or [None])[0]
        if listing is None:
            return None
        if name == "dvs-gesture" and listing.classes != GESTURES and all(map(str.isdecimal, listing.classes)):
            _renumber_gestures(listing)
        if name == "cifar10-dvs" and options.orientation is None and options.readers > 1:
            options = options.model_copy(update={"orientation": "cifar10-dvs"})
        if name == "cifar10-dvs" and set(listing.roles) == {"all"}:
            return _split_first_900(collect_recordings(listing, options, EVENT_SENSORS[name]))
        return collect_recordings(listing, options, EVENT_SENSORS[name])

    tree = scan(copy) if copy.is_dir() else Tree(copy.parent, str(copy.parent), {copy.name: 0}, "")
    return collect_tree(tree, PUBLISHED[name].title, options, read)


def _renumber_gestures(listing: Listing) -> None:
    """SpikingJelly's folders 0 to 10 hold the classes 1 to 11. Its <trial>_<n>.npz go back into trial order."""
    labels = [int(listing.classes[label]) for label in listing.labels]
    trials = [Path(source).stem.rpartition("_")[0] for source in listing.sources]
    order = sorted(
        range(len(labels)), key=lambda row: (listing.roles[row] == "test", trials[row], labels[row])
    )
    listing.sources, listing.labels = [listing.sources[row] for row in order], [labels[row] for row in order]
    listing.classes, listing.notes = GESTURES, []


def _split_first_900(found: Collection) -> Collection:
    """CIFAR10-DVS has no official split. This is that of SpikingJelly's split_to_train_test_set(0.9)."""
    samples = found.parts["all"]
    sizes = samples.labels.bincount()
    place = torch.arange(len(samples)) - (sizes.cumsum(0) - sizes)[samples.labels]
    is_train = place < (sizes - (sizes // 10).clamp(min=1))[samples.labels]
    parts = {"train": samples.subset(is_train), "test": samples.subset(~is_train)}
    return replace(found, parts=parts, split_name="first 90% of each class in text order")
