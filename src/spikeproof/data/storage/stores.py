"""Stores whose memory does not grow with the data: a file of decoded samples, and images decoded on demand."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.arrays import to_float
from spikeproof.data.dataset import MAX_BYTES_ON_DEVICE, Store, TensorStore
from spikeproof.data.formats.images import CropDecoder
from spikeproof.data.storage.cache import Record
from spikeproof.data.storage.workers import decode_chunks, in_chunks, with_skip_advice
from spikeproof.errors import InputError
from spikeproof.records.atomic import replacing

IMAGES_PER_JOB = 64


def write_samples(path: Path, samples: Iterable[np.ndarray]) -> Record:
    """Write samples of one shape and type end to end, atomically, and describe them for `FileStore`."""
    state = hashlib.sha256()
    record: Record = {}
    with replacing(path) as scratch, scratch.open("wb") as file:
        for sample in samples:
            content = sample.tobytes()
            file.write(content)
            state.update(content)
            record = record or {"shape": list(sample.shape), "dtype": sample.dtype.str}
    return {**record, "hash": state.hexdigest()}


class FileStore(Store):
    """Rows are read rather than mapped, which leaves it to the system's file cache how much stays in memory."""

    def __init__(self, path: Path, record: Record, scaled: bool) -> None:
        self.scaled = scaled
        self.path, self.shape, self.dtype = path, tuple(record["shape"]), np.dtype(record["dtype"])
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: Tensor) -> Tensor:
        stored = np.empty((len(rows), *self.shape), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, sample in zip(rows.tolist(), stored, strict=True):
                file.seek(row * self.row_bytes)
                if file.readinto(sample.data) != self.row_bytes:
                    raise InputError(f"{self.path} was cut short while in use. Run the command again.")
        return to_float(torch.from_numpy(stored), self.scaled)

    def to(self, device: torch.device | str) -> Store:
        if torch.device(device).type == "cpu" or self.path.stat().st_size > MAX_BYTES_ON_DEVICE:
            return self
        stored = np.fromfile(self.path, self.dtype).reshape(-1, *self.shape)
        return TensorStore(torch.from_numpy(stored).to(device), self.scaled)


class StreamedStore(Store):
    """Images that worker processes decode each time they are read."""

    streamed = scaled = True
    sources: Sequence[Any]

    def __init__(self, sources: Sequence[Any], shape: tuple[int, ...], workers: int) -> None:
        self.sources, self.shape, self.workers = sources, shape, workers

    def read(self, rows: Tensor) -> Tensor:
        (x,) = self._stream([rows], None, self.workers if len(rows) > IMAGES_PER_JOB else 0)
        return x

    def read_batches(self, batches: Iterable[Tensor], augment_seed: int | None) -> Iterator[Tensor]:
        return self._stream(list(batches), augment_seed, self.workers)

    def _stream(self, batches: list[Tensor], seed: int | None, workers: int) -> Iterator[Tensor]:
        jobs = (
            [CropDecoder.Job(self.sources[row], row) for row in chunk]
            for rows in batches
            for chunk in in_chunks(rows.tolist(), IMAGES_PER_JOB)
        )
        chunks = decode_chunks(CropDecoder(self.shape, seed), jobs, workers)
        images = (image for chunk in chunks for image in chunk)
        for rows in batches:
            stored = np.empty((len(rows), *self.shape), np.uint8)
            for place, image in zip(stored, images, strict=False):
                if isinstance(image, InputError):
                    raise with_skip_advice(image)
                place[...] = image
            yield to_float(torch.from_numpy(stored), self.scaled)
