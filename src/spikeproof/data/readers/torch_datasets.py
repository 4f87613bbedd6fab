"""PyTorch data sets, read once into a temporary file so that their size does not matter."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from spikeproof import progress
from spikeproof.data.arrays import Values, as_labels, checked_samples, form_of
from spikeproof.data.events.frames import Framing
from spikeproof.data.formats.images import fit, plain
from spikeproof.data.formats.recordings import as_events, holds_events
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.recordings import framing_for
from spikeproof.data.splitting import Collection, whole
from spikeproof.data.storage.cache import cache_folder
from spikeproof.data.storage.stores import FileStore, write_samples
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.seeds import global_seed

ITEM_KEYS = (
    ("x", "image", "img", "events", "pixel_values"),
    ("y", "label", "labels", "fine_label", "target"),
)


def from_datasets(datasets: Mapping[str, Any], options: DataOptions) -> Collection:
    """From each role's data set of (input, label). Inputs are arrays, Pillow images or event arrays."""
    first = next(iter(datasets.values()))
    if isinstance(first, DataLoader):
        raise InputError("The data is a DataLoader. Give its data set instead: loader.dataset.")
    parts, content, seen = {}, [], set()
    for role, dataset in datasets.items():
        labels: list[Any] = []
        convert = _Converter(list(datasets.values()), options)
        path = Path(tempfile.mkdtemp(prefix="temporary-", dir=cache_folder())) / "samples"
        try:
            with global_seed(options.split_seed, role):  # Its transforms may be random.
                record = write_samples(path, _samples(dataset, convert, labels))
            y = as_labels(labels, "The data set's labels")
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        parts[role] = whole(FileStore(path, record, scaled=False), y)
        weakref.finalize(parts[role].store, shutil.rmtree, path.parent, ignore_errors=True)
        content += [record, y]
        seen |= convert.seen
    notes: list[str] = []
    form = form_of(tuple(record["shape"]), seen, options, "The data set", notes)
    for part in parts.values():
        part.store.scaled = form.scaled
    names = getattr(first, "classes", None)
    classes = [str(name) for name in names] if isinstance(names, list | tuple) else None
    return Collection(type(first).__name__, parts, digest(*content), form, classes, notes=notes)


def _samples(dataset: Any, convert: "_Converter", labels: list[Any]) -> Iterator[np.ndarray]:
    with progress.track(
        "Reading the data set", len(dataset) if hasattr(dataset, "__len__") else 0
    ) as advance:
        for number, (x, y) in enumerate(_items(dataset)):
            labels.append(np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y))
            yield convert(x, f"Sample {number} of the data set")
            advance(1)


def _items(dataset: Any) -> Iterator[tuple[Any, Any]]:
    is_indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    for item in (dataset[index] for index in range(len(dataset))) if is_indexed else dataset:
        if isinstance(item, Mapping):
            item = [item[key] for keys in ITEM_KEYS for key in [key for key in keys if key in item][:1]]
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise InputError(
                "The data set's items must be (input, label), or mappings with the keys x and y."
            )
        yield item[0], item[1]


class _Converter:
    """Brings each input to the shape and type of the first."""

    def __init__(self, datasets: list[Any], options: DataOptions) -> None:
        self.datasets, self.options = datasets, options
        self.first: np.ndarray | None = None
        self.framing: Framing | None = None
        self.seen: set[Values] = set()

    def __call__(self, x: Any, where: str) -> np.ndarray:
        sample = self._as_array(x, where)
        if self.first is None:
            self.first = sample
        if sample.shape != self.first.shape or sample.dtype != self.first.dtype:
            raise InputError(
                f"{where} is {sample.dtype} {list(sample.shape)}, but the first is {self.first.dtype} "
                f"{list(self.first.shape)}. Make them alike in the data set's transform."
            )
        return sample

    def _as_array(self, x: Any, where: str) -> np.ndarray:
        if isinstance(x, Image.Image):
            image = plain(x, where)
            self.seen.add(Values(torch.uint8, 255, are_counts=False))
            size = (self.options.size,) * 2 if self.options.size else (image.height, image.width)
            return fit(image, (len(image.mode), *size) if self.first is None else self.first.shape)
        if holds_events(x):
            self.framing = self.framing or framing_for(self._sensor(), self.options)
            return self.framing.compact(as_events(x, where), where)
        batch, values = checked_samples(
            (x if isinstance(x, torch.Tensor) else np.asarray(x))[None], where, self.options
        )
        self.seen.add(values._replace(high=0) if values.dtype.is_floating_point else values)
        # Whether counts fit in a byte differs from sample to sample.
        may_grow = batch.ndim == 5 or (self.options.range and values.dtype not in (torch.uint8, torch.bool))
        return (batch.float() if may_grow else batch)[0].cpu().numpy()

    def _sensor(self) -> tuple[int, int]:
        if stated := getattr(self.datasets[0], "sensor_size", None):  # tonic's (width, height, polarities)
            return stated[1], stated[0]
        recordings = (as_events(x, "A sample") for dataset in self.datasets for x, _ in _items(dataset))
        heights, widths = zip(*(events.sensor or events.reach for events in recordings), strict=True)
        return max(heights), max(widths)
