"""Data sets from arrays."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from spikeproof.data.arrays import as_labels, checked_samples, form_of
from spikeproof.data.collection import Collection, whole
from spikeproof.data.dataset import TensorStore
from spikeproof.data.folders.split_names import role_of, settle_roles
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.hashing import digest

SIDES = {"x": 0, "images": 0, "data": 0, "frames": 0, "y": 1, "labels": 1, "targets": 1}


def from_arrays(arrays: Mapping[str, Any], name: str, options: DataOptions) -> Collection:
    """From x_train, y_train, x_test and y_test, or from x and y, with optional class names in `classes`."""
    keys = find_keys(arrays, name)
    if not keys or any(len(pair) < 2 for pair in keys.values()) or ("all" in keys and len(keys) > 1):
        raise InputError(
            f"{name} holds {', '.join(arrays) or 'nothing'}. "
            "Expected x_train, y_train, x_test and y_test, or just x and y."
        )
    pairs = {role: (arrays[pair[0]], arrays[pair[1]]) for role, pair in keys.items()}
    collection = from_pairs(pairs, name, options)
    if "classes" in arrays:
        collection.classes = _texts(arrays["classes"]).tolist()
    return collection


def find_keys(arrays: Mapping[str, Any], name: str) -> dict[str, dict[int, str]]:
    """For each role, the key of its inputs (0) and of its labels (1). X_val and train_images count too."""
    keys: dict[str, dict[int, str]] = {}
    for key in arrays:
        words = [word for word in re.split(r"[\W_]+", key.lower()) if not role_of(word)]
        if len(words) == 1 and words[0] in SIDES:
            twin = keys.setdefault(role_of(key) or "all", {}).setdefault(SIDES[words[0]], key)
            if twin != key:
                raise InputError(f"{name} holds both {twin} and {key}, which stand for the same. Keep one.")
    return keys


def from_pairs(pairs: Mapping[str, tuple[Any, ...]], name: str, options: DataOptions) -> Collection:
    """From each role's (x, y). Labels that are text become classes in sorted order."""
    notes: list[str] = []
    pairs = settle_roles(pairs, notes)
    are_named = all(_is_text(y) for _, y in pairs.values())
    classes = np.unique(np.concatenate([_texts(y) for _, y in pairs.values()])) if are_named else None
    stored, seen = {}, []
    for role, (inputs, labels) in pairs.items():
        suffix = "" if role == "all" else f"_{role}"
        x, values = checked_samples(inputs, f"{name}: x{suffix}", options)
        y = as_labels(
            labels if classes is None else classes.searchsorted(_texts(labels)), f"{name}: y{suffix}"
        )
        if len(x) != len(y):
            raise InputError(
                f"{name}: x{suffix} has {len(x):,} samples but y{suffix} has {len(y):,} labels. "
                "Give one label per sample, with the samples on the first axis."
            )
        stored[role] = x, y
        seen.append(values)
    form = form_of(tuple(x.shape[1:]), seen, options, f"{name}: x", notes)
    parts = {role: whole(TensorStore(x, form.scaled), y) for role, (x, y) in stored.items()}
    content_hash = digest(*(tensor for pair in stored.values() for tensor in pair))
    return Collection(
        name, parts, content_hash, form, None if classes is None else classes.tolist(), notes=notes
    )


def _is_text(labels: Any) -> bool:
    if isinstance(labels, np.ndarray):
        return labels.dtype.kind in "US"
    return isinstance(labels, list | tuple) and all(isinstance(label, str) for label in labels)


def _texts(labels: Any) -> np.ndarray:
    array = np.asarray(labels).ravel()
    return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array.astype(str)
