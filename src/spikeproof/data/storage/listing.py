"""Labelled references to samples that are not yet decoded, and decoding them into the cache."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spikeproof import progress
from spikeproof.data.arrays import Form
from spikeproof.data.collection import Collection
from spikeproof.data.dataset import Split, Store
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.cache import Record, cached
from spikeproof.data.storage.stores import FileStore, write_samples
from spikeproof.data.storage.workers import (
    Decoder,
    decode_chunks,
    default_workers,
    in_chunks,
    with_skip_advice,
)
from spikeproof.errors import InputError
from spikeproof.hashing import digest

Faults = dict[int, str]
Labelled = Mapping[str, Sequence[tuple[Any, int]]]
# Below this much work, starting the processes takes longer than they save.
SAMPLES_WORTH_WORKERS = 1000
BYTES_WORTH_WORKERS = 16 << 20
BYTES_PER_JOB = 4 << 20
MAX_SAMPLES_PER_JOB = 128


class Listing:
    """Row i is `sources[i]`, with `labels[i]` and `roles[i]`.

    `key` changes whenever a source does, and `sizes` holds the length of each encoded file.
    """

    def __init__(
        self, name: str, parts: Labelled, classes: list[str], key: str, sizes: np.ndarray, notes: list[str]
    ) -> None:
        """`parts` holds the (source, label) pairs of each role."""
        self.name, self.classes, self.key, self.sizes, self.notes = name, classes, key, sizes, notes
        self.sources = [source for part in parts.values() for source, _ in part]
        self.labels = [label for part in parts.values() for _, label in part]
        self.roles = [role for role, part in parts.items() for _ in part]
        if not self.sources:
            raise InputError(f"{name} has no labelled samples.")

    def decode(
        self, decoder: Decoder, options: DataOptions, faults: Faults, title: str
    ) -> Iterator[np.ndarray]:
        """Each good sample in turn. A bad one is an error, or with `skip_bad` goes into `faults`."""
        count, encoded_bytes = len(self.sources), int(self.sizes.sum())
        is_large = count >= SAMPLES_WORTH_WORKERS or encoded_bytes >= BYTES_WORTH_WORKERS
        workers = default_workers() * is_large if options.workers is None else options.workers
        per_job = min(max(BYTES_PER_JOB * count // max(encoded_bytes, 1), 12), MAX_SAMPLES_PER_JOB)
        samples = chain.from_iterable(decode_chunks(decoder, in_chunks(self.sources, per_job), workers))
        with progress.track(f"{title} {self.name}", count) as advance:
            for row, sample in enumerate(samples):
                if not isinstance(sample, InputError):
                    yield sample
                elif options.skip_bad:
                    faults[row] = str(sample)
                else:
                    raise with_skip_advice(sample)
                advance(1)
        if len(faults) == count:
            raise InputError(
                f"None of the {count:,} files of {self.name} can be read. The first: {faults[0]}"
            )

    def decode_once(self, decoder: Decoder, form: Form, options: DataOptions) -> Collection:
        """Decode into the cache, or find the samples there. `repr(decoder)` must give its settings."""

        def build(path: Path) -> Record:
            faults: Faults = {}
            record = write_samples(path, self.decode(decoder, options, faults, "Decoding"))
            return {**record, "faults": list(faults.items())}

        path, record = cached("samples", (self.identity(), repr(decoder)), build)
        faults = dict(record["faults"])
        if faults and not options.skip_bad:
            raise with_skip_advice(InputError(next(iter(faults.values()))))
        store = FileStore(path, record, form.scaled)
        store.sources = self.without(faults, self.sources)
        return self.collect(store, form, record["hash"], faults)

    def identity(self) -> str:
        return digest(self.key, *(digest(chunk) for chunk in in_chunks(self.sources, 4096)))

    def without(self, faults: Faults, column: Sequence[Any]) -> list[Any]:
        return list(compress(column, (row not in faults for row in range(len(column)))))

    def collect(self, store: Store, form: Form, content: str, faults: Faults) -> Collection:
        """`store` holds the samples that are not in `faults`, in order."""
        labels = torch.tensor(self.without(faults, self.labels))
        counts = Counter(self.without(faults, self.roles))
        rows = torch.arange(len(labels)).split(list(counts.values()))
        parts = {role: Split(store, part, labels[part]) for role, part in zip(counts, rows, strict=True)}
        if lost := set(self.roles) - set(counts):
            raise InputError(
                f"No {lost.pop()} file of {self.name} can be read. {next(iter(faults.values()))}"
            )
        content_hash = digest(content, store.shape, labels)
        return Collection(
            self.name, parts, content_hash, form, self.classes, skipped=[*faults.values()], notes=self.notes
        )
