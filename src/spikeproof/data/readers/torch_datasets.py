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

from spikeproof import progress
from spikeproof.data.arrays import FRAMES, Values, as_labels, as_tensor, checked_samples, form_of
from spikeproof.data.collection import Collection, whole
from spikeproof.data.events import Framing
from spikeproof.data.formats.images import fit, plain
from spikeproof.data.formats.recordings import as_events, holds_events
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.loaders import collates, inner, samples_of
from spikeproof.data.readers.recordings import framing_for
from spikeproof.data.storage.cache import Record, cache_folder
from spikeproof.data.storage.stores import FileStore, write_samples
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.seeds import global_seed


def from_datasets(datasets: Mapping[str, Any], options: DataOptions, wanted: int | None = None) -> Collection:
    """From each role's Dataset or DataLoader of (input, label). Inputs are arrays, Pillow images or event arrays."""
    first = inner(next(iter(datasets.values())))
    parts, content, seen = {}, [], set()
    for role, dataset in datasets.items():
        labels: list[Any] = []
        convert = _Converter(list(datasets.values()), options, wanted, collates(dataset))
        path = Path(tempfile.mkdtemp(prefix="temporary-", dir=cache_folder())) / "samples"
        try:
            with global_seed(options.split_seed, role):  # Its transforms may be random.
                record = write_samples(path, _samples(dataset, convert, labels))
            if is_ragged := len(set(convert.lengths)) > 1:
                record = write_samples(path, _padded(path, record, convert.lengths))
            y = as_labels(labels, "The data set's labels")
        except BaseException:
            shutil.rmtree(path.parent)
            raise
        parts[role] = whole(FileStore(path, record, scaled=False), y)
        parts[role].store.lengths = torch.tensor(convert.lengths) if is_ragged else None
        weakref.finalize(parts[role].store, shutil.rmtree, path.parent, ignore_errors=True)
        content += [record, y]
        seen |= convert.seen
    notes: list[str] = []
    shape = tuple(record["shape"])
    if seen:
        form = form_of(shape, seen, options, "The data set", notes)
    else:  # Every sample was a recording.
        form = FRAMES if len(shape) == 4 else FRAMES._replace(axes="TF")
    for part in parts.values():
        part.store.scaled = form.scaled
    names = getattr(first, "classes", None)
    classes = [str(name) for name in names] if isinstance(names, list | tuple) else None
    return Collection(type(first).__name__, parts, digest(*content), form, classes, notes=notes)


def _samples(dataset: Any, convert: "_Converter", labels: list[Any]) -> Iterator[np.ndarray]:
    length = len(inner(dataset)) if hasattr(inner(dataset), "__len__") else 0
    with progress.track("Reading the data set", length) as advance:
        for number, (x, y) in enumerate(samples_of(dataset, convert.wanted)):
            labels.append(np.asarray(y.cpu() if isinstance(y, torch.Tensor) else y))
            yield convert(x, f"Sample {number} of the data set")
            advance(1)


def _padded(path: Path, record: Record, lengths: list[int]) -> Iterator[np.ndarray]:
    """The samples in `path`, whose first axes have those `lengths`, each followed by zeros up to the longest."""
    rest, longest = record["shape"][1:], max(lengths)
    with path.open("rb") as file:
        for length in lengths:
            sample = np.zeros((longest, *rest), record["dtype"])
            file.readinto(sample[:length].data)
            yield sample


def _as_recording(x: Any) -> Any:
    """tonic's sets of sounds, such as SHD, have channels x and no rows y."""
    names = set(getattr(getattr(x, "dtype", None), "names", None) or ())
    if "y" in names or not {"t", "x"} <= names:
        return x
    return {"t": x["t"], "x": x["x"], "y": np.zeros(len(x)), "p": np.ones(len(x))}


def _as_spike_train(frames: np.ndarray, options: DataOptions, where: str) -> np.ndarray:
    """[T, F] from frames [T, 2, 1, F] of ON events."""
    if options.size:
        raise InputError(f"{where} is a spike train, which has no square size. Leave the option size out.")
    return frames[:, 1, 0]


class _Converter:
    """Brings each input to the shape and type of the first. Those that were `collated` may differ in length."""

    def __init__(self, datasets: list[Any], options: DataOptions, wanted: int | None, collated: bool) -> None:
        self.datasets, self.options, self.wanted, self.collated = datasets, options, wanted, collated
        self.lengths: list[int] = []
        self.first: np.ndarray | None = None
        self.framing: Framing | None = None
        self.seen: set[Values] = set()

    def __call__(self, x: Any, where: str) -> np.ndarray:
        sample = self._as_array(x, where)
        if self.first is None:
            self.first = sample
        self.lengths.append(len(sample))
        free = int(self.collated and sample.ndim > 1)
        if sample.shape[free:] != self.first.shape[free:] or sample.dtype != self.first.dtype:
            raise InputError(
                f"{where} is {sample.dtype} {list(sample.shape)}, but the first is {self.first.dtype} "
                f"{list(self.first.shape)}. Make them alike in the data set's transform."
            )
        return sample

    def _as_array(self, x: Any, where: str) -> np.ndarray:
        if isinstance(x, Image.Image):
            image = plain(x, where)
            self.seen.add(Values(torch.uint8, 255, are_counts=False, given=None))
            size = (self.options.size,) * 2 if self.options.size else (image.height, image.width)
            return fit(image, (len(image.mode), *size) if self.first is None else self.first.shape)
        if holds_events(recording := _as_recording(x)):
            self.framing = self.framing or framing_for(self._sensor(), self.options)
            frames = self.framing.compact(as_events(recording, where), where)
            return frames if recording is x else _as_spike_train(frames, self.options, where)
        batch, values = checked_samples(as_tensor(x, where)[None], where, self.options)
        self.seen.add(
            values._replace(high=2 * (values.high > 1)) if values.dtype.is_floating_point else values
        )
        # Whether counts fit in a byte differs from sample to sample.
        may_grow = batch.ndim == 5 or (
            (self.options.range or "T" in (self.options.axes or ""))
            and values.dtype not in (torch.uint8, torch.bool)
        )
        return (batch.float() if may_grow else batch)[0].cpu().numpy()

    def _sensor(self) -> tuple[int, int]:
        # tonic states (width, height, polarities).
        if stated := getattr(inner(self.datasets[0]), "sensor_size", None):
            return stated[1], stated[0]
        recordings = (
            as_events(_as_recording(x), "A sample")
            for dataset in self.datasets
            for x, _ in samples_of(dataset, self.wanted)
        )
        heights, widths = zip(*(events.sensor or events.reach for events in recordings), strict=True)
        return max(heights), max(widths)
