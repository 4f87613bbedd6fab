"""Spike trains in the HDF5 layout of the Heidelberg data sets, SHD and SSC.

`spikes/times` (seconds) and `spikes/units` have one list for each sample, `labels` one number, and `extra/keys`
names the classes: https://zenkelab.org/resources/spiking-heidelberg-datasets-shd/
"""

import gzip
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spikeproof.data.arrays import COUNTS, Form, as_labels
from spikeproof.data.classes import numbers
from spikeproof.data.collection import Collection
from spikeproof.data.events import Framing
from spikeproof.data.folders.split_names import by_role, settle_roles
from spikeproof.data.formats.limits import (
    MAX_CLASSES,
    MAX_MEMBERS,
    MAX_UNPACKED_BYTES,
    check_expansion,
    check_limit,
    reading,
)
from spikeproof.data.formats.recordings import as_events
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.recordings import framing_for
from spikeproof.data.storage.cache import Record, cached, remembered, stamp
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError, needed
from spikeproof.hashing import digest

COCHLEA_CHANNELS = 700
LAYOUT = ("spikes/times", "spikes/units", "labels")


class Utterance(NamedTuple):
    path: str
    origin: str  # The file as the user knows it.
    row: int

    def __str__(self) -> str:
        return f"{self.origin}, sample {self.row}"


def collect_heidelberg(files: Mapping[str, Path], name: str, options: DataOptions) -> Collection:
    """Each file is the split that its name says."""
    if options.size:
        raise InputError(f"{name} holds spike trains, which have no square size. Leave the option size out.")
    # The makers' example leaves the download beside what it unpacks.
    splits = by_role(
        item for item in files.items() if not (item[0].endswith(".gz") and item[0][:-3] in files)
    )
    for first, *others in splits.values():
        if others:
            raise InputError(f"{first} and {others[0]} are the same split. Keep one data set in a folder.")
    used = settle_roles({role: path for role, (path,) in splits.items()}, notes := list[str]())
    found = {
        role: remembered("heidelberg", stamp(path), partial(_survey, path)) for role, path in used.items()
    }
    homes = {role: (str(_unzipped(path)), str(path)) for role, path in used.items()}
    parts = {
        role: [(Utterance(*homes[role], row), label) for row, label in enumerate(found[role]["labels"])]
        for role in used
    }
    names = {tuple(each["classes"]) for each in found.values()} - {()}
    if len(names) > 1:
        raise InputError(
            f"The files of {name} name their classes differently. Keep one data set in a folder."
        )
    classes = list(*names) or numbers(1 + max(max(each["labels"]) for each in found.values()))
    sizes = np.array([path.stat().st_size for path in used.values()])
    listing = Listing(name, parts, classes, digest([stamp(path) for path in used.values()]), sizes, notes)
    framing = framing_for((1, max(each["channels"] for each in found.values())), options)
    return listing.decode_once(_Decoder(framing), Form("TF", COUNTS, "events", binned=True), options)


@dataclass(frozen=True)
class _Decoder:
    framing: Framing

    def __call__(self, sample: Utterance) -> np.ndarray:
        with _opened(Path(sample.path), sample) as file:
            seconds, units = (np.asarray(file[key][sample.row]) for key in LAYOUT[:2])
        # The times are stored in 16 bits, which cannot hold them as microseconds.
        t = np.floor(seconds.astype(np.float64) * 1e6)
        events = as_events({"t": t, "x": units, "y": np.zeros(len(t)), "p": np.ones(len(t))}, sample)
        return self.framing.compact(events, sample)[:, 1, 0]


def _survey(path: Path) -> Record:
    """The labels, the classes' names and the number of channels, of which the last may be silent."""
    with _opened(_unzipped(path), path) as file:
        if missing := [key for key in LAYOUT if key not in file]:
            raise InputError(f"{path} has no {missing[0]}. An HDF5 file is read only in the layout of SHD.")
        check_limit(file["labels"].size, MAX_MEMBERS, "samples", path)
        if len(lengths := {len(file[key]) for key in LAYOUT}) > 1 or 0 in lengths:
            raise InputError(
                f"{path} must have as many lists of times and of units as labels, and some of each."
            )
        keys = file.get("extra/keys", [])
        check_limit(len(keys), MAX_CLASSES, "classes", path)
        is_cochlea = "extra" in file or re.match(r"shd|ssc", path.name, re.IGNORECASE)
        used = 1 + max(int(np.max(units, initial=0)) for units in file["spikes/units"])
        return {
            "labels": as_labels(file["labels"][:].tolist(), f"{path}: labels").tolist(),
            "classes": [key.decode() if isinstance(key, bytes) else str(key) for key in keys],
            "channels": max(used, COCHLEA_CHANNELS if is_cochlea else 0),
        }


@contextmanager
def _opened(path: Path, where: object) -> Iterator[Any]:
    h5py = needed("h5py", "hdf5", f"{where} is HDF5")
    with reading(where), h5py.File(path) as file:
        yield file


def _unzipped(path: Path) -> Path:
    """HDF5 is read by seeking, so a gzipped file is first unpacked into the cache."""

    def build(copy: Path) -> Record:
        with gzip.open(path) as packed, copy.open("wb") as file:
            while file.write(packed.read(1 << 20)):
                check_expansion(file.tell(), path.stat().st_size, MAX_UNPACKED_BYTES, path)
        return {}

    with reading(path), path.open("rb") as file:
        return cached("unzipped", stamp(path), build)[0] if file.read(2) == b"\x1f\x8b" else path.absolute()
