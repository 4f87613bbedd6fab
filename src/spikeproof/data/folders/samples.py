"""Listing the labelled samples in a tree that has one file per sample."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from spikeproof.data.folders.class_folders import Folders, Named, class_folders, class_names
from spikeproof.data.folders.label_tables import from_label_tables
from spikeproof.data.folders.split_names import role_of, settle
from spikeproof.data.folders.tree import Tree
from spikeproof.data.formats.kinds import kind_of
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError

SUFFIXES = {
    "image": "jpg jpeg jpe jfif png bmp tif tiff webp gif ppm pgm pbm",
    "recording": "aedat aedat4 bin npy npz",
    "other": "txt md csv tsv json xml yaml yml toml html pdf py ipynb m mat zip tar gz xz bz2 tgz",
}
MEDIUM_OF_SUFFIX = {suffix: medium for medium, suffixes in SUFFIXES.items() for suffix in suffixes.split()}


def medium_of(tree: Tree, name: str) -> str:
    """The suffix says what is meant as a sample, so that a damaged one is reported rather than passed over."""
    if medium := MEDIUM_OF_SUFFIX.get(name.rpartition(".")[2].lower()):
        return medium
    return {"image": "image", "aedat": "recording"}.get(kind_of(Path(tree.path(name))), "other")


def list_samples(tree: Tree, name: str, options: DataOptions) -> tuple[Listing, str] | None:
    """The labelled samples and whether they are "image" or "recording"; None if the tree has neither."""
    folders: Folders = defaultdict(list)
    media = {file: medium_of(tree, file) for file in tree.sizes}
    for file, medium in media.items():
        if medium != "other":
            folders[tuple(file.split("/")[:-1])].append(file)
    if not folders:
        return None
    notes: list[str] = []
    folders.update({tuple(empty.split("/")): [] for empty in tree.empty_folders})
    named, classes = _find_classes(tree, dict(folders), notes, options)
    files = [file for part in named.values() for members in part.values() for file in members]
    examples = {media[file]: file for file in files}
    if len(examples) > 1:
        raise InputError(
            f"{tree.origin} mixes images ({examples['image']}) with files taken for event recordings "
            f"({examples['recording']}). Move one kind out."
        )
    _note_unread(files, media, notes)
    number = {label: place for place, label in enumerate(classes)}
    parts = {
        role: [(tree.path(file), number[label]) for label in classes for file in part.get(label, ())]
        for role, part in named.items()
    }
    sizes = np.array([tree.sizes[file] for file in files])
    return Listing.of(name, parts, classes, tree.stamp, sizes, notes), next(iter(examples))


def _find_classes(
    tree: Tree, folders: Folders, notes: list[str], options: DataOptions
) -> tuple[Named, list[str]]:
    files = [file for members in folders.values() for file in members]
    in_folders = class_folders(folders, tree.origin)
    has_no_classes = all(len(part) < 2 or all(map(role_of, part)) for part in in_folders.values())
    if has_no_classes and (tabled := from_label_tables(tree, files, notes, guess=options.readers == 1)):
        return tabled
    # Folders named train and test that hold the files themselves are splits without labels, not classes.
    if all(len(part) > 1 and all(map(role_of, part)) for part in in_folders.values()):
        raise InputError(
            f"{tree.origin} has samples but no labels. Put each class's files in a folder named after it "
            "(train/cat/1.png), or add a CSV with the columns file and label."
        )
    used = {file for part in in_folders.values() for members in part.values() for file in members}
    if strays := [file for file in files if file not in used]:
        notes.append(f"Left out {len(strays):,} file(s) outside the class folders, such as {strays[0]}.")
    named = settle(in_folders, notes)
    return named, class_names(named, tree.origin, notes)


def _note_unread(files: list[str], media: dict[str, str], notes: list[str]) -> None:
    homes = {file.rpartition("/")[0] for file in files}
    unread = [
        file for file, medium in media.items() if medium == "other" and file.rpartition("/")[0] in homes
    ]
    if unread := [file for file in unread if not file.lower().endswith((".csv", ".tsv"))]:
        notes.append(f"Left out {len(unread):,} file(s) in no format of samples, such as {unread[0]}.")
