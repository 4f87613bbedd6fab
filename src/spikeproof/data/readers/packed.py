"""Sets whose files each hold many samples: idx, CIFAR batches and parquet."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spikeproof import progress
from spikeproof.data.arrays import as_labels
from spikeproof.data.collection import Collection
from spikeproof.data.folders.split_names import by_role, settle_roles
from spikeproof.data.folders.tree import Tree
from spikeproof.data.formats import cifar
from spikeproof.data.formats.idx import read_idx
from spikeproof.data.formats.images import Embedded
from spikeproof.data.formats.limits import damaged
from spikeproof.data.formats.parquet import ParquetImages
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.arrays import from_pairs
from spikeproof.data.storage.cache import Record, cached, stamp
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.records.atomic import replacing

MNIST_EPS = 0.1
CIFAR_BATCH = re.compile(r"(.*/)?(data_batch_\d|test_batch)(\.bin)?|(.*/)?(train|test)(\.bin)?")
CIFAR_NAMES = ("batches.meta.txt", "batches.meta", "fine_label_names.txt", "meta")


def collect_idx(files: Sequence[Path], name: str, options: DataOptions) -> Collection:
    """Files are paired by the split in their names. torchvision keeps each both gzipped and plain."""
    distinct = {str(path).removesuffix(".gz"): path for path in sorted(files, reverse=True)}
    pairs = {}
    for role, paths in by_role((path.name, path) for path in distinct.values()).items():
        pair = {array.ndim == 1: array for array in map(read_idx, paths)}
        if len(pair) < len(paths):
            raise InputError(
                f"{name} has idx files of several data sets, {paths[-1]} among them. Give one's folder."
            )
        if len(pair) < 2:
            missing = "images" if True in pair else "labels"
            raise InputError(f"{name} lacks the idx file of its {role} {missing}. Put it beside the others.")
        pairs[role] = pair[False], pair[True]
    collection = from_pairs(pairs, name, options)
    collection.default_eps = MNIST_EPS
    return collection


def idx_partners(path: Path) -> list[Path]:
    """The images and the labels of the split that `path` is one half of."""

    def stem(file: Path) -> str:
        return re.sub(r"images?|labels?|idx\d|\.gz$", "", file.name.lower())

    return [file for file in path.parent.iterdir() if stem(file) == stem(path) and file.is_file()]


def collect_cifar(tree: Tree, name: str, options: DataOptions) -> Collection | None:
    """None if the tree has no CIFAR batches. Of a binary and a pickled copy, the binary one is read."""
    batches = [Path(tree.path(file)) for file in tree.sizes if CIFAR_BATCH.fullmatch(file)]
    batches = [path for path in batches if "batch" in path.name or _is_cifar_100(path)]
    if not batches:
        return None
    if len(counts := {10 if "batch" in path.name else 100 for path in batches}) > 1:
        raise InputError(f"{tree.origin} holds both CIFAR-10 and CIFAR-100. Give the folder of one.")
    classes, first = counts.pop(), min(batches, key=lambda path: path.suffix != ".bin")
    read = defaultdict(list)
    for path in batches:
        if (path.parent, path.suffix) == (first.parent, first.suffix):
            read["test" if path.name.startswith("test") else "train"].append(cifar.read_batch(path, classes))
    pairs = {role: tuple(map(np.concatenate, zip(*part, strict=True))) for role, part in read.items()}
    collection = from_pairs(pairs, name, options)
    meta = next((first.parent / file for file in CIFAR_NAMES if (first.parent / file).is_file()), None)
    collection.classes = cifar.read_class_names(meta) if meta else [str(number) for number in range(classes)]
    sizes = [len(part) for part in collection.parts.values()]
    if sizes == [50_000, 10_000]:
        collection.name = f"CIFAR-{classes}"
    else:
        collection.notes.append(f"{name} has {sum(sizes):,} images, and the whole of CIFAR has 60,000.")
    return collection


def _is_cifar_100(path: Path) -> bool:
    """train.bin could also be an event recording."""
    return "cifar" in path.parent.name.lower() or any((path.parent / file).exists() for file in CIFAR_NAMES)


def list_parquet(files: dict[str, Path], name: str) -> Listing:
    """`files` maps what the user calls each file to its path."""
    splits = {
        role: [(path, ParquetImages(path).labels()) for path in paths]
        for role, paths in by_role(files.items()).items()
    }
    labelled = {role: part for role, part in splits.items() if any(_has_labels(y) for _, y in part)}
    notes = [f"The {role} files have no labels and are not used." for role in splits if role not in labelled]
    if not (shards := settle_roles(labelled, notes)):
        raise InputError(f"{name} has no labels: every one is -1 or missing. Use a split that has them.")
    paths = [path for part in shards.values() for path, _ in part]
    names = sorted(
        {label for part in shards.values() for _, y in part for label in y if isinstance(label, str)}
    )
    parts: dict[str, list[tuple[Embedded, int]]] = defaultdict(list)
    with progress.track(f"Indexing {name}", len(paths)) as advance:
        for role, part in shards.items():
            for path, labels in part:
                parts[role] += zip(_spool(path, len(labels)), _numbers(labels, names, path), strict=True)
                advance(1)
    largest = max(label for part in parts.values() for _, label in part)
    classes = names or ParquetImages(paths[0]).class_names() or [str(number) for number in range(largest + 1)]
    sizes = np.array([image.size for part in parts.values() for image, _ in part])
    return Listing(name, parts, classes, digest([stamp(path) for path in paths]), sizes, notes)


def _has_labels(labels: list[Any]) -> bool:
    return any(label not in (-1, None) for label in labels)


def _numbers(labels: list[Any], names: list[str], path: Path) -> list[int]:
    if None in labels:
        raise InputError(f"{path}, row {labels.index(None)} has no label. Label it, or remove the row.")
    number = {label: place for place, label in enumerate(names)}
    numbered = [number.get(label, -1) for label in labels] if names else labels
    return as_labels(numbered, f"{path}: label").tolist() if labels else []


def _spool(path: Path, rows: int) -> list[Embedded]:
    """Copy the encoded images to the cache, end to end.

    Parquet can only be read a row group at a time, so a shuffled epoch would read each one once per image.
    """

    def build(spool: Path) -> Record:
        with replacing(spool) as scratch, scratch.open("wb") as file:
            sizes = [file.write(image) for image in ParquetImages(path).images()]
        if len(sizes) != rows:
            raise damaged(path, f"it has {len(sizes):,} images for {rows:,} labels")
        return {"sizes": sizes}

    spool, record = cached("parquet", stamp(path), build)
    offsets, home, origin = np.cumsum([0, *record["sizes"]]).tolist(), str(spool), str(path)
    return [Embedded(home, offsets[row], size, origin, row) for row, size in enumerate(record["sizes"])]
