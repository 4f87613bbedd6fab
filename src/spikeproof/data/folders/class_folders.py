"""Listing a tree that has one file per sample: which folders are wrappers, which splits and which classes."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from spikeproof.data.folders.label_tables import from_label_tables
from spikeproof.data.folders.split_names import is_only_a_role, role_of, settle_roles
from spikeproof.data.folders.tree import Tree, normal
from spikeproof.data.formats.signatures import format_of
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError

# Each folder, as the names that lead to it, with the sample files directly in it.
Folders = dict[tuple[str, ...], list[str]]
# For each role, the files of each class.
Named = dict[str, dict[str, list[str]]]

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
    return {"image": "image", "aedat": "recording", "prophesee": "recording"}.get(
        format_of(Path(tree.path(name))), "other"
    )


def list_samples(tree: Tree, name: str, options: DataOptions) -> tuple[Listing, str] | None:
    """The labelled samples and whether they are "image" or "recording"; None if the tree has neither."""
    folders: Folders = defaultdict(list)
    media = {file: medium_of(tree, file) for file in tree.sizes}
    # These suffixes have other uses, so a file without the signature counts only beside one that has it.
    shared = tuple({file[-4:] for file in media if media[file] == "recording"} & {".raw", ".dat"})
    media |= {file: "recording" for file in media if file.endswith(shared)}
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
    return Listing(name, parts, classes, tree.stamp, sizes, notes), next(iter(examples))


def _find_classes(
    tree: Tree, folders: Folders, notes: list[str], options: DataOptions
) -> tuple[Named, list[str]]:
    files = [file for members in folders.values() for file in members]
    in_folders = _class_folders(folders, tree.origin)
    has_no_classes = all(len(part) < 2 or all(map(role_of, part)) for part in in_folders.values())
    if has_no_classes and (
        tabled := from_label_tables(tree, files, notes, guess=options.edition.guesses_labels)
    ):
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
    named = settle_roles(in_folders, notes)
    return named, _class_names(named, tree.origin, notes)


def _note_unread(files: list[str], media: dict[str, str], notes: list[str]) -> None:
    homes = {file.rpartition("/")[0] for file in files}
    unread = [
        file for file, medium in media.items() if medium == "other" and file.rpartition("/")[0] in homes
    ]
    if unread := [file for file in unread if not file.lower().endswith((".csv", ".tsv"))]:
        notes.append(f"Left out {len(unread):,} file(s) in no format of samples, such as {unread[0]}.")


def _class_folders(folders: Folders, origin: str) -> Named:
    """The roles that have files in class folders."""
    parts = _by_role(_unwrap(folders), origin)
    if "train" in parts and _unwrap(parts["train"]) is not parts["train"]:
        parts = {role: _unwrap(part) for role, part in parts.items()}
    named = {role: _by_class(part) for role, part in parts.items() if _tops(part)}
    for role in set(named) - {"train"}:
        if "train" in named and not _loose(named[role]) & _loose(named["train"]):
            if len(named[role]) > 1:
                raise InputError(
                    f"{origin}: no {role} class ({', '.join(list(named[role])[:3])}) is a training class "
                    f"({', '.join(list(named['train'])[:3])}). Name the class folders alike."
                )
            del named[role]  # A lone folder such as test/unknown holds unlabelled files.
    return named


def _class_names(named: Named, origin: str, notes: list[str]) -> list[str]:
    """Sorted as text over all splits, as torchvision sorts them, so that a missing class renumbers nothing.

    Without a training set an empty folder counts too, since nothing else could keep its number free.
    """
    found = (item for part in named.values() for item in part.items())
    classes = sorted({label for label, files in found if files or "train" not in named})
    trained = {_fold(label): label for label in named.get("train", ())}
    for label in classes:
        if (twin := trained.get(_fold(label))) and label not in named["train"]:
            raise InputError(
                f"{origin} has the class {twin!r} in training but {label!r} in test. Rename one."
            )
    if all(label.isdecimal() for label in classes) and classes != sorted(classes, key=int):
        notes.append(f"Classes are numbered in text order, as torchvision does: {', '.join(classes[:4])}, …")
    return classes


def _fold(label: str) -> str:
    return label.strip().casefold()


def _loose(classes: dict[str, list[str]]) -> set[str]:
    return set(map(_fold, classes))


def _tops(folders: Folders, depth: int = 1) -> list[str]:
    """The top folders that lead to files at least `depth` folders down."""
    return sorted({path[0] for path, files in folders.items() if files and len(path) >= depth})


def _inside(folders: Folders, top: str) -> Folders:
    return {path[1:]: files for path, files in folders.items() if path[:1] == (top,)}


def _unwrap(folders: Folders) -> Folders:
    """Step into lone folders, such as the one that an archive is packed in, but not into a lone split."""
    while len(tops := _tops(folders)) == 1 and _tops(folders, 2):
        inner = _inside(folders, tops[0])
        if is_only_a_role(tops[0]) and not any(map(role_of, _tops(inner, 2))):
            break
        folders = inner
    return folders


def _by_role(folders: Folders, origin: str) -> dict[str, Folders]:
    """A split has class folders in it. A folder named train that holds pictures of trains is a class."""
    splits: dict[str, str] = {}
    for top in _tops(folders, 2):
        if (role := role_of(top)) and splits.setdefault(role, top) != top:
            raise InputError(f"{origin} has both {splits[role]} and {top} as its {role} set. Keep one.")
    if not splits:
        return _splits_within_classes(folders, origin)
    if len(splits) == 1 and (others := [top for top in _tops(folders) if not role_of(top)]):
        raise InputError(
            f"{origin} has the split folder {next(iter(splits.values()))} beside {others[0]}, which may be a "
            "split or a class. Name the splits train and test, or keep only class folders."
        )
    return {role: _skip_repeat(_inside(folders, top), role) for role, top in splits.items()}


def _splits_within_classes(folders: Folders, origin: str) -> dict[str, Folders]:
    """cat/train and cat/test say the same as train/cat and test/cat."""
    filled = [path for path, files in folders.items() if path and files]
    split = [path for path in filled if len(path) > 1 and is_only_a_role(path[1]) and role_of(path[1])]
    if not split:
        return {"all": folders}
    if len(split) < len(filled):
        other = "/".join(min(set(filled) - set(split)))
        raise InputError(
            f"{origin} has a split in {split[0][0]} but none in {other}. Give the data set's own folder."
        )
    parts: dict[str, Folders] = defaultdict(dict)
    for path in split:
        parts[role_of(path[1]) or "all"][path] = folders[path]
    return parts


def _skip_repeat(folders: Folders, role: str) -> Folders:
    """Unzipping train.zip into a folder of its own gives train/train."""
    tops = _tops(folders)
    return _inside(folders, tops[0]) if len(tops) == 1 and role_of(tops[0]) == role else folders


def _by_class(folders: Folders) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = defaultdict(list)
    for path, files in folders.items():
        if path:
            classes[normal(path[0])] += files
    return classes
