"""Reading a data set by name: one that comes with the package, or a published one with its usual split."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from spikeproof.data.arrays import FRAMES
from spikeproof.data.collection import Collection
from spikeproof.data.folders.class_folders import list_samples
from spikeproof.data.folders.tree import Tree, scan
from spikeproof.data.formats.npy import read_npz
from spikeproof.data.named.catalog import PUBLISHED
from spikeproof.data.named.locate import locate
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.arrays import from_arrays
from spikeproof.data.readers.packed import MNIST_EPS
from spikeproof.data.readers.recognize import collect_path, collect_tree
from spikeproof.data.readers.recordings import GESTURES, collect_recordings, framing_for, list_trials
from spikeproof.data.simulation import moving_bars
from spikeproof.data.simulation.saccades import SimulatedFrames
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.hashing import file_digest

MOVING_BARS = "moving-bars"
NAMES = ("fashion-mini", "fashion-mini-events", MOVING_BARS, *PUBLISHED)
FASHION_MINI = Path(__file__).parent / "fashion_mini" / "images.npz"
FASHION_MNIST_HASH = "47f4cb73769b1ee8"


def collect_named(name: str, options: DataOptions, download: bool) -> Collection:
    if name == "fashion-mini":
        return replace(from_arrays(read_npz(FASHION_MINI), name, options), default_eps=MNIST_EPS)
    if name == "fashion-mini-events":
        return _simulate_fashion_mini(options)
    if name == MOVING_BARS:
        return _simulate_bars(options)
    published = PUBLISHED[name]
    copy = locate(name, options, download)
    found = _collect_events(name, copy, options) if published.sensor else collect_path(copy, options)
    found.name, count = published.title, sum(map(len, found.parts.values()))
    is_fashion = found.content_hash == FASHION_MNIST_HASH
    if (
        name in ("mnist", "fashion-mnist")
        and count == published.size
        and is_fashion != (name == "fashion-mnist")
    ):
        raise InputError(
            f"{copy} is not {found.name}: MNIST and Fashion-MNIST name their files alike, and these have "
            "other content. Check the name, or give the path."
        )
    if published.size not in (None, count):
        found.notes.append(f"{copy} has {count:,} samples, and all of {found.name} has {published.size:,}.")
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
    listing = Listing(name, parts, arrays["classes"].tolist(), name, np.zeros(0), [])
    return listing.decode_once(SimulatedFrames(framing_for((shape[1], shape[2]), options)), FRAMES, options)


def _simulate_bars(options: DataOptions) -> Collection:
    """In the order of class folders, so that the set equals its written recordings."""
    parts = {
        role: [(scene, moving_bars.label_of(scene)) for scene in sorted(scenes, key=moving_bars.label_of)]
        for role, scenes in moving_bars.SCENES.items()
    }
    name = f"{MOVING_BARS} (simulated events)"
    cache_key = file_digest(
        Path(moving_bars.__file__)
    )  # The set's own hash covers only its frames and labels.
    listing = Listing(name, parts, moving_bars.DIRECTIONS, cache_key, np.zeros(0), [])
    alone = options.model_copy(update={"workers": 0})  # Starting processes would take longer than the work.
    return listing.decode_once(moving_bars.BarFrames(framing_for(moving_bars.SENSOR, options)), FRAMES, alone)


def _collect_events(name: str, copy: Path, options: DataOptions) -> Collection:
    def read(tree: Tree, title: str, options: DataOptions) -> Collection | None:
        listing = list_trials(tree, title) or (list_samples(tree, title, options) or [None])[0]
        if listing is None:
            return None
        if name == "dvs-gesture" and listing.classes != GESTURES and all(map(str.isdecimal, listing.classes)):
            _renumber_gestures(listing)
        if name == "cifar10-dvs" and options.orientation is None and not options.edition.one_aedat_reading:
            options = options.model_copy(update={"orientation": "cifar10-dvs"})
        found = collect_recordings(listing, options, PUBLISHED[name].sensor)
        return _split_first_900(found) if name == "cifar10-dvs" and "all" in found.parts else found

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
