"""Keeping the samples that a model was trained on out of its test."""

import hashlib
import math
from dataclasses import replace

import numpy as np
import torch

from spikeproof.data.collection import UNSPLIT
from spikeproof.data.dataset import Dataset, Split
from spikeproof.records.input import DataSplit

REMEDY = (
    "Give only samples that training never saw. Data that is marked as a test set, by a folder test/ or by the "
    "keys x_test and y_test, is taken for one."
)


def fingerprints(split: Split) -> np.ndarray:
    """uint64 [N], equal for samples whose every value is. Images that are decoded anew for each batch have none."""
    if split.streamed:
        return np.zeros(0, np.uint64)
    return np.concatenate([fingerprints_of(x) for x in split.inputs()])


def fingerprints_of(x: torch.Tensor) -> np.ndarray:
    digests = (hashlib.sha256(sample.data).digest()[:8] for sample in x.cpu().contiguous().numpy())
    return np.frombuffer(b"".join(digests), np.uint64)


def suspected(dataset: Dataset, trained: DataSplit | None) -> Dataset:
    """For a model whose training samples are not known one by one. Data without a split may hold them."""
    if trained is None or dataset.split_name != UNSPLIT:
        return without_training_samples(dataset)
    is_namesake = trained.seed is not None and dataset.name == trained.data
    if not (is_namesake or 2 * len(dataset.test) > (trained.samples or math.inf)):
        return dataset
    leak = f"{dataset.name} has no split, and by its name or size it may hold the training samples of {trained.data}."
    return replace(dataset, leak=dataset.leak or leak)


def without_training_samples(
    dataset: Dataset, seen: np.ndarray | None = None, also: np.ndarray | None = None
) -> Dataset:
    """`seen` has the fingerprints of the model's training samples. By default those are the data's own, and `also`.

    A few copies are left out of the test set. One that consists mostly of them is no test set, and gets its `leak`.
    """
    if seen is None:
        seen = fingerprints(dataset.train) if dataset.train else np.zeros(0, np.uint64)
        seen = seen if also is None else np.concatenate([seen, also])
    if not len(seen):
        return dataset
    # NumPy 2.0's other kind overflows on hashes.
    is_seen = torch.from_numpy(np.isin(fingerprints(dataset.test), seen, kind="sort"))
    if not (count := int(is_seen.sum())):
        return dataset
    found = f"{count:,} of the {len(is_seen):,} test samples of {dataset.name} are exact copies of training samples"
    if 2 * count > len(is_seen):
        return replace(dataset, leak=f"{found}.")
    test = dataset.test.subset((~is_seen).nonzero()[:, 0])
    return replace(
        dataset, test=test, left_out=is_seen, notes=(*dataset.notes, f"{found}, and are left out.")
    )
