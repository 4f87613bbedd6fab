"""Loading a data set from a name, a path or Python objects."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from spikeproof import progress
from spikeproof.data.collection import Collection, Purpose, assemble
from spikeproof.data.dataset import Dataset
from spikeproof.data.formats.recordings import holds_events
from spikeproof.data.named.sets import NAMES, collect_named, name_fashion_mnist
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.arrays import from_arrays
from spikeproof.data.readers.recognize import collect_path
from spikeproof.data.readers.torch_datasets import from_datasets
from spikeproof.errors import InputError, unknown
from spikeproof.records.settings import validate

__all__ = ["NAMES", "load", "load_data"]


def load_data(source: Any, **options: Any) -> Dataset:
    """Read a data set as training does, from a name, a path, arrays, a `Dataset` or a `DataLoader`.

    `options` are the keys of a recipe's `[dataset]` table. The result has `classes`, `shape` and the splits `train`
    and `test`. A split has `labels`, and `take(indices)` gives its inputs. Data without a split gets a seeded one.
    """
    return load(source, validate(DataOptions, options, "Data options"))


def load(
    source: Any,
    options: DataOptions | None = None,
    *,
    purpose: Purpose = "train",
    download: bool = True,
    wanted: int | None = None,
) -> Dataset:
    """`source` is a name, a path, (x, y), a mapping of x_train and so on, a PyTorch data set, or (train, test).

    Samples that come without a split are split for `purpose="train"`, and are all the test set for "test".
    A named set that is not at hand is downloaded, unless `download` is off or $SPIKEPROOF_OFFLINE is set.
    If only `wanted` samples will be chosen, a stream without a length need not be read to its end.
    """
    if isinstance(source, Dataset):
        return source
    options = options or DataOptions()
    dataset = assemble(_collect(source, options, download, wanted), purpose, options)
    for note in dataset.notes:
        if note not in dataset.doubts:  # Each command has its own way to warn of those.
            progress.say(note)
    return dataset


def _collect(source: Any, options: DataOptions, download: bool, wanted: int | None) -> Collection:
    if isinstance(source, str) and source in NAMES:
        return collect_named(source, options, download)
    if isinstance(source, str | os.PathLike):
        return name_fashion_mnist(collect_path(_existing(source), options))
    if isinstance(source, Mapping):
        return from_arrays(source, "arrays", options)
    if isinstance(source, tuple | list) and len(source) == 2:
        return _collect_pair(source[0], source[1], options)
    if _is_dataset(source) or isinstance(source, list):
        return from_datasets({"all": source}, options, wanted)
    raise InputError(
        f"The data is of type {type(source).__name__}. Expected a name, a path, a pair (x, y), a dictionary "
        "with x_train, y_train, x_test and y_test, a Dataset or DataLoader, or a pair (train, test) of those."
    )


def _existing(source: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on an unknown user.)
    if source and (path.is_dir() or path.is_file()):
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The data {path} does not exist. Check the path, which starts from {Path.cwd()}.")
    raise unknown("data set", str(source), NAMES)


def _collect_pair(first: Any, second: Any, options: DataOptions) -> Collection:
    if _is_dataset(first) and _is_dataset(second):
        return from_datasets({"train": first, "test": second}, options)
    if all(isinstance(part, tuple) and len(part) == 2 for part in (first, second)):
        keys = ("x_train", "y_train", "x_test", "y_test")
        return from_arrays(dict(zip(keys, (*first, *second), strict=True)), "arrays", options)
    if isinstance(first, list | tuple) and first and _is_recording(first[0]) and len(first) == len(second):
        return from_datasets({"all": list(zip(first, second, strict=True))}, options)
    return from_arrays({"x": first, "y": second}, "arrays", options)


def _is_recording(sample: Any) -> bool:
    return holds_events(sample) or (isinstance(sample, np.ndarray) and sample.dtype.names is not None)


def _is_dataset(source: Any) -> bool:
    """tonic's and Hugging Face's data sets do not derive from PyTorch's."""
    is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    is_array = isinstance(source, np.ndarray | Tensor | list | tuple) or hasattr(source, "__array__")
    return isinstance(source, TorchDataset | DataLoader) or (is_indexed and not is_array)
