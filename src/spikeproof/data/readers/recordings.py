"""Sets of event recordings: class folders, DVS-Gesture's labelled trials, and simulated ones."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from spikeproof.data.arrays import FRAMES
from spikeproof.data.collection import Collection
from spikeproof.data.events import Framing, Sensor
from spikeproof.data.folders.split_names import settle_roles
from spikeproof.data.folders.tree import Tree
from spikeproof.data.formats.aedat import Convention
from spikeproof.data.formats.recordings import TONIC_GESTURE, FrameDecoder, Window, sensor_of
from spikeproof.data.formats.tables import Row, heading, read_rows, whole_number
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.cache import Record, remembered
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.records.text import read_text

GESTURES = [str(number) for number in range(1, 12)]
LABELS_SUFFIX = "_labels.csv"
WINDOW_HEADINGS = (("class", "label"), ("start",), ("end", "stop"))


def framing_for(sensor: Sensor, options: DataOptions) -> Framing:
    return Framing(sensor, options.frames, options.binning, options.binary, options.size)


def convention_for(recording: object, options: DataOptions) -> Convention:
    """CIFAR10-DVS is known by its file names, unless the option `orientation` says otherwise."""
    if options.edition.one_aedat_reading and not options.orientation:
        return "first"
    is_cifar = re.fullmatch(r"cifar10_[a-z]+_\d+\.\w+", Path(str(recording)).name)
    return options.orientation or ("cifar10-dvs" if is_cifar else "inivation")


def collect_recordings(listing: Listing, options: DataOptions, sensor: Sensor | None = None) -> Collection:
    convention = convention_for(listing.sources[0], options)
    if sensor is None:
        size = remembered(
            "sensors", (listing.identity(), convention), lambda: _sensor(listing, convention, options)
        )["size"]
        sensor = (size[0], size[1])
    found = listing.decode_once(FrameDecoder(framing_for(sensor, options), convention), FRAMES, options)
    found.orientation = None if convention == "first" else convention
    return found


def _sensor(listing: Listing, convention: Convention, options: DataOptions) -> Record:
    """The size that the first recording states, or else the smallest that holds every event of the set."""
    size = np.ones(2, int)
    sensors = listing.decode(partial(sensor_of, convention), options, {}, "Measuring")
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
        return _list_tonics_trials(tree, name)
    windows = defaultdict(list)
    for stem, role in _trial_roles(tree, list(recordings)).items():
        for label, start, end in read_windows(Path(tree.path(stem + LABELS_SUFFIX))):
            windows[role].append((Window(tree.path(recordings[stem]), start, end), label - 1))
    count = max([len(GESTURES), *(label + 1 for part in windows.values() for _, label in part)])
    sizes = np.array([tree.sizes[file] for file in recordings.values()])
    return Listing(name, settle_roles(windows, []), [str(n + 1) for n in range(count)], tree.stamp, sizes, [])


def _list_tonics_trials(tree: Tree, name: str) -> Listing | None:
    """Here a folder is a trial, and a file's name is its label."""
    parts, sizes = defaultdict(list), []
    for file, size in tree.sizes.items():
        if match := TONIC_GESTURE.fullmatch(tree.path(file)):
            parts[match[1].lower()].append((match[0], int(match[2])))
            sizes.append(size)
    return (
        Listing(name, settle_roles(parts, []), GESTURES, tree.stamp, np.array(sizes), []) if parts else None
    )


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
