"""Recognizing what a path holds, and reading it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from spikeproof.data.collection import Collection
from spikeproof.data.folders.class_folders import MEDIUM_OF_SUFFIX, list_samples, medium_of
from spikeproof.data.folders.split_names import role_of
from spikeproof.data.folders.tree import Tree, normal, scan, unpack
from spikeproof.data.formats.archives import ARCHIVE_SUFFIX
from spikeproof.data.formats.limits import damaged
from spikeproof.data.formats.npy import read_npz
from spikeproof.data.formats.recordings import SUFFIXES_WITH_SIGNATURES, holds_events, is_recording
from spikeproof.data.formats.signatures import format_of
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.array_files import collect_array_files
from spikeproof.data.readers.arrays import SIDES, from_arrays
from spikeproof.data.readers.heidelberg import collect_heidelberg
from spikeproof.data.readers.images import collect_images
from spikeproof.data.readers.packed import collect_cifar, collect_idx, idx_partners, list_parquet
from spikeproof.data.readers.recordings import collect_recordings, list_trials
from spikeproof.errors import InputError
from spikeproof.hashing import digest

SIMULATED_MARKER = "SIMULATED.txt"
# Keyed by the lengths of the 60,000 files, since their pixels depend on the JPEG decoder.
KNOWN_COPIES = {"03909b583dbda693": "CIFAR-10 (JPEG copy)"}
# SpikingJelly keeps a data set three times over. Its folders of frames count only without these.
SPIKINGJELLY_FOLDERS = ("extract", "events_np", "download")
FILES_TO_SNIFF = 32

Reader = Callable[[Tree, str, DataOptions], Collection | None]


class SingleRecordingError(InputError):
    """The path is one event recording, which has no label."""


def collect_path(path: Path, options: DataOptions) -> Collection:
    name = normal(path.resolve().name if path.name in ("", "..") else path.name)
    if path.is_dir():
        return collect_tree(scan(path), name, options)
    kind = format_of(path)
    if kind in ("zip", "tar"):
        return collect_tree(unpack([path], str(path)), name, options)
    if kind == "idx":
        return collect_idx(idx_partners(path), name, options)
    if kind == "parquet":
        return collect_images(list_parquet({name: path.absolute()}, name), options)
    if kind == "hdf5":
        return collect_heidelberg({name: path}, name, options)
    if kind == "npz" and not holds_events(arrays := read_npz(path)):
        return from_arrays(arrays, name, options)
    raise _not_a_data_set(path, kind)


def collect_tree(tree: Tree, name: str, options: DataOptions, read: Reader | None = None) -> Collection:
    """What `read` finds in the tree or, failing that, in the archives that the tree holds."""
    try:
        tree = _one_copy(tree)
        found = (read or _read_any)(tree, name, options)
        if found is None and (archives := [file for file in tree.sizes if ARCHIVE_SUFFIX.search(file)]):
            origin = tree.path(archives[0]) if len(archives) == 1 else str(tree.root)
            inner = unpack([Path(tree.path(file)) for file in archives], origin, tree)
            found = collect_tree(inner, name, options, read)
    except InputError as error:
        raise InputError(tree.translate(str(error))) from None
    if found is None:
        held = f"only files such as {next(iter(tree.sizes))}" if tree.sizes else "no files"
        raise InputError(
            f"{tree.origin} has {held}. Expected class folders of images or event recordings, "
            "idx, parquet or SHD's HDF5 files, or CIFAR's batches."
        )
    found.skipped = [tree.translate(fault) for fault in found.skipped]
    return found


def _one_copy(tree: Tree) -> Tree:
    tops = {file.partition("/")[0] for file in tree.sizes if "/" in file}
    if all(top in SPIKINGJELLY_FOLDERS or top.startswith(("frames_", "duration_")) for top in tops):
        if recordings := [folder for folder in SPIKINGJELLY_FOLDERS if folder in tops]:
            return tree.within(recordings[0])
        if len(tops) > 1 and all(top.startswith(("frames_number_", "duration_")) for top in tops):
            raise InputError(
                f"{tree.origin} holds frames in several forms: {', '.join(sorted(tops))}. Give one."
            )
    return tree


def _read_any(tree: Tree, name: str, options: DataOptions) -> Collection | None:
    if found := collect_cifar(tree, name, options):
        return found
    if idx := _files_in_format(tree, "idx", ("ubyte", "ubyte.gz")):
        return collect_idx(list(idx.values()), name, options)
    if parquet := _files_in_format(tree, "parquet", (".parquet",)):
        return collect_images(list_parquet(parquet, name), options)
    if trials := list_trials(tree, name):
        return collect_recordings(trials, options)
    if found := _read_npz_files(tree, name, options) or _read_class_folders(tree, name, options):
        return found
    hdf5 = _files_in_format(tree, "hdf5", (".h5", ".hdf5", ".h5.gz"))
    return collect_heidelberg(hdf5, name, options) if hdf5 else None


def _read_npz_files(tree: Tree, name: str, options: DataOptions) -> Collection | None:
    """One .npz, or one per split (train.npz and test.npz, each with x and y), and no other samples."""
    files = [file for file in tree.sizes if file.endswith(".npz")]
    roles = [role_of(Path(file).name) for file in files[:4]]
    is_one_per_split = len(files) == len(set(roles) - {None})
    if not files or not (len(files) == 1 or is_one_per_split):
        return None
    if any(medium_of(tree, file) != "other" for file in tree.sizes if file not in files):
        return None
    arrays: dict[str, np.ndarray] = {}
    for file, role in zip(files, roles, strict=True):
        if holds_events(held := read_npz(Path(tree.path(file)))):
            return None
        arrays |= {f"{key}_{role}" if role and key.lower() in SIDES else key: held[key] for key in held}
    return from_arrays(arrays, name, options)


def _read_class_folders(tree: Tree, name: str, options: DataOptions) -> Collection | None:
    if not (listed := list_samples(tree, name, options)):
        return None
    listing, medium = listed
    if medium == "image":
        listing.name = KNOWN_COPIES.get(digest(listing.sizes), name)
        return collect_images(listing, options)
    if any(file.rpartition("/")[2] == SIMULATED_MARKER for file in tree.sizes):
        listing.name = f"{name} (simulated events)"
    ready = _first_ready_sample(listing.sources)
    return collect_array_files(listing, ready, options) if ready else collect_recordings(listing, options)


def _first_ready_sample(files: list[str]) -> Path | None:
    """The first sound file if it holds an array, and None if it holds events."""
    for path in map(Path, files):
        with suppress(InputError):  # Decoding reports or skips a damaged file.
            if (recorded := is_recording(path)) or format_of(path) in ("npy", "npz"):
                return None if recorded else path
    return None


def _files_in_format(tree: Tree, kind: str, endings: tuple[str, ...]) -> dict[str, Path]:
    """The files that are named as such and, in a small tree, those that start as such."""
    is_small = len(tree.sizes) <= FILES_TO_SNIFF

    def is_of_kind(file: str) -> bool:
        may_be_renamed = is_small and Path(file).suffix[1:].lower() not in MEDIUM_OF_SUFFIX.keys() - {"gz"}
        return file.endswith(endings) or (may_be_renamed and format_of(Path(tree.path(file))) == kind)

    return {file: Path(tree.path(file)) for file in filter(is_of_kind, tree.sizes)}


def _not_a_data_set(path: Path, kind: str) -> InputError:
    if kind == "npy" and not is_recording(path):
        return InputError(
            f"{path} is one array with neither labels nor named fields. Save images with "
            "np.savez(path, x=images, y=labels), and events with np.savez(path, x=x, y=y, t=t, p=p)."
        )
    if is_recording(path):
        return SingleRecordingError(
            f"{path} is a single recording, without a label. Give a folder with one subfolder of "
            "recordings per class."
        )
    if kind == "other" and (
        ARCHIVE_SUFFIX.search(path.name) or path.suffix in (".parquet", ".h5", *SUFFIXES_WITH_SIGNATURES)
    ):
        return damaged(path, f"it does not start as a {path.suffix} file does")
    found = "a single image, without a label" if kind == "image" else "in no format that spikeproof reads"
    return InputError(
        f"{path} is {found}. Give a folder of class folders (or of files and their label table), a zip or tar "
        "of one, a .npz, or an idx, parquet or HDF5 file."
    )
