"""Sets of event recordings: class folders, DVS-Gesture's labelled trials, and simulated ones."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from spikeproof.data.events.frames import Framing, Sensor
from spikeproof.data.folders.split_names import settle
from spikeproof.data.folders.tree import Tree
from spikeproof.data.formats.aedat import Reading
from spikeproof.data.formats.recordings import FrameDecoder, Window, sensor_of
from spikeproof.data.formats.tables import Row, heading, read_rows, whole_number
from spikeproof.data.options import DataOptions
from spikeproof.data.splitting import Collection
from spikeproof.data.storage.cache import Record, remembered
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.records.text import read_text

GESTURES = [str(number) for number in range(1, 12)]
LABELS_SUFFIX = "_labels.csv"
WINDOW_HEADINGS = (("class", "label"), ("start",), ("end", "stop"))


def framing_for(sensor: Sensor, options: DataOptions) -> Framing:
    return Framing(sensor, options.frames, options.binning, options.binary, options.size)


def reading_for(recording: object, options: DataOptions) -> Reading:
    """CIFAR10-DVS is known by its file names, unless the option `orientation` says otherwise."""
    if options.readers == 1 and not options.orientation:
        return "first"
    is_cifar = re.fullmatch(r"cifar10_[a-z]+_\d+\.\w+", Path(str(recording)).name)
    return options.orientation or ("cifar10-dvs" if is_cifar else "inivation")


def collect_recordings(listing: Listing, options: DataOptions, sensor: Sensor | None = None) -> Collection:
    how = reading_for(listing.sources[0], options)
    if sensor is None:
        size = remembered("sensors", (listing.identity(), how), lambda: _sensor(listing, how, options))[
            "size"
        ]
        sensor = (size[0], size[1])
    found = listing.decode_once(FrameDecoder(framing_for(sensor, options), how), options)
    found.orientation = None if how == "first" else how
    return found


def _sensor(listing: Listing, how: Reading, options: DataOptions) -> Record:
    """The size that the first recording states, or else the smallest that holds every event of the set."""
    size = np.ones(2, int)
    sensors = listing.decode(partial(sensor_of, how), options, {}, "Measuring")
    for number, (height, width, is_stated) in enumerate(sensors):
        size = np.maximum(size, (height, width))
        if is_stated and number == 0:
            break
    return {"size": size.tolist()}


def list_trials(tree: Tree, name: str) -> Listing | None:
    """DVS-Gesture's layout: each long recording has a table of labelled windows. None for another layout."""
    recordings = {
        file.rpartition(".")[0]: file for file in tree.sizes if file.endswith((".aedat", ".aedat4"))
    }
    if not any(stem + LABELS_SUFFIX in tree.sizes for stem in recordings):
        return None
    windows = defaultdict(list)
    for stem, role in _trial_roles(tree, list(recordings)).items():
        for label, start, end in read_windows(Path(tree.path(stem + LABELS_SUFFIX))):
            windows[role].append((Window(tree.path(recordings[stem]), start, end), label - 1))
    count = max([len(GESTURES), *(label + 1 for part in windows.values() for _, label in part)])
    sizes = np.array([tree.sizes[file] for file in recordings.values()])
    return Listing.of(name, settle(windows, []), [str(n + 1) for n in range(count)], tree.stamp, sizes, [])


def _trial_roles(tree: Tree, stems: list[str]) -> dict[str, str]:
    roles: dict[str, str] = {}
    by_name = {PurePosixPath(stem).name: stem for stem in stems}
    for file in tree.sizes:
        if listed := re.search(r"trials_to_(train|test)\.txt$", file):
            for trial in filter(None, map(str.strip, read_text(Path(tree.path(file))).splitlines())):
                stem = by_name.get(trial.removesuffix(".aedat"))
                if stem is None:
                    raise InputError(
                        f"{tree.path(file)} lists {trial}, which is not there. Restore the recording."
                    )
                if roles.setdefault(stem, listed[1]) != listed[1]:
                    raise InputError(f"{tree.origin} lists {trial} for both training and testing. Keep one.")
    return roles or dict.fromkeys(stems, "all")


def read_windows(path: Path) -> list[tuple[int, int, int]]:
    """(class from 1, start, end) for each row of a DVS-Gesture label table."""
    rows = read_rows(path)
    header = next((row for row in rows if _window_columns(row)), None)
    columns = _window_columns(header) if header else None
    body = [row for row in rows if not header or (row.line > header.line and row.cells != header.cells)]
    windows = []
    for row in body:
        label, start, end = (whole_number(row, column, path) for column in columns or range(3))
        if not 1 <= label <= 1000 or start >= end or any(row.cells[len(header.cells) if header else 3 :]):
            raise InputError(
                f"{path}, line {row.line} has {', '.join(row.cells)}. Expected a class from 1, a start and a "
                "later end in microseconds, under the header class,startTime_usec,endTime_usec."
            )
        windows.append((label, start, end))
    if not windows:
        raise InputError(
            f"{path} has no rows. Expected class,startTime_usec,endTime_usec and a row per sample."
        )
    return windows


def _window_columns(row: Row) -> list[int] | None:
    names = [heading(cell) for cell in row.cells]
    found = [[n for n, name in enumerate(names) if name.startswith(words)] for words in WINDOW_HEADINGS]
    return [columns[0] for columns in found] if all(found) else None
