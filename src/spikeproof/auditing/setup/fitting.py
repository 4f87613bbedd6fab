"""Asking a user's model what their data leaves open: the axes of a sample, and the output of each class."""

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.data.arrays import GIVE_RANGE
from spikeproof.data.classes import numbers
from spikeproof.data.dataset import Dataset
from spikeproof.errors import InputError


def fitted_to(adapter: Adapter, dataset: Dataset, batch_size: int) -> Dataset:
    """`dataset` with the axes that the model takes, and with labels that index its outputs."""
    dataset = _shaped_for(adapter, dataset, batch_size)
    if dataset.classes == numbers(len(dataset.classes)):
        return dataset
    # Classes that have names are numbered in their order, which is the model's only if none is missing.
    # A model that fails here fails again when it is prepared, and then with advice.
    logits = _tried(adapter, dataset, batch_size)
    return dataset if logits is None else dataset.for_outputs(logits.shape[1])


def _shaped_for(adapter: Adapter, images: Dataset, batch_size: int) -> Dataset:
    """Samples of two axes were given a channel. It stays if the model needs it, or answers alike without it."""
    if (given := images.as_given()) is None:
        return images
    plain, pictured = (_tried(adapter, dataset, batch_size) for dataset in (given, images))
    is_square = len(set(given.shape)) == 1
    if plain is None:
        # If the model takes neither, its error should speak of the likelier shape.
        return images if pictured is not None or is_square or images.form.scaled else given
    if pictured is not None and pictured.shape == plain.shape and torch.allclose(pictured, plain, atol=1e-5):
        return images
    if given.form.scaled and not is_square:
        raise InputError(
            f"The model takes the bytes of {given.name} without a channel, so they may be no pixels. If they are, "
            f"divide them by 255 and give floats. {GIVE_RANGE}"
        )
    return given


def _tried(adapter: Adapter, dataset: Dataset, batch_size: int) -> Tensor | None:
    x = dataset.test.take(slice(3)).to(adapter.device)
    try:
        return adapter.first_logits(x, batch_size, len(dataset.classes))
    except InputError:
        return None
