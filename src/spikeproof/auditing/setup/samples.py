"""Choosing the test samples, and describing them with the model. An audit and a stress test choose the same ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.data.dataset import Dataset
from spikeproof.data.sampling import balanced_indices
from spikeproof.graph.integer.network import IntegerNetwork
from spikeproof.records.audit import Subject


class Samples(NamedTuple):
    """On the CPU. `places` gives each one's place in the test set."""

    x: Tensor
    y: Tensor
    places: Tensor


def choose_samples(dataset: Dataset, count: int, seed: int, batch_size: int) -> Samples:
    test = dataset.test
    chosen = balanced_indices(test.labels, count, seed)
    batches = test.batches(chosen.split(batch_size))
    return Samples(torch.cat([x.cpu() for x, _ in batches]), test.labels[chosen], dataset.test_places[chosen])


def described(subject: Subject, adapter: Adapter, dataset: Dataset) -> Subject:
    spec = dataset.spec
    inputs = {"events": dataset.events, "kind": spec.kind, "scaled": spec.scaled, "input": spec}
    bits = adapter.model.bits if isinstance(adapter.model, IntegerNetwork) else None
    return subject.model_copy(update={**inputs, "bits": bits, "classes": subject.classes or dataset.classes})
