"""Seeded choices of samples that respect their classes."""

import torch
from torch import Tensor

from spikeproof.seeds import generator


def balanced_indices(labels: Tensor, count: int, seed: int) -> Tensor:
    """Sorted indices of `count` samples, as even over the classes as their sizes allow, or of all there are.

    With one seed, a smaller choice is part of every larger one.
    """
    if count >= len(labels):
        return torch.arange(len(labels))
    order, place = _shuffle_within_classes(labels.cpu(), generator(seed, "balanced"))
    return order[place.argsort(stable=True)[:count]].sort().values


def spread(samples: int, count: int) -> Tensor:
    """The places of at most `count` of the samples, evenly spaced."""
    return torch.linspace(0, samples - 1, min(count, samples)).long()


def holdout(labels: Tensor, fraction: float, seed: int) -> tuple[Tensor, Tensor]:
    """Sorted indices (kept, held), with `fraction` of each class held.

    A class with two or more samples is on both sides; a class with one is kept.
    """
    labels = labels.cpu()
    order, place = _shuffle_within_classes(labels, generator(seed, "holdout"))
    sizes = labels.bincount()
    quota = (sizes.double() * fraction).round().long().clamp(min=int(fraction > 0)).minimum(sizes - 1)
    is_held = place < quota[labels[order]]
    return order[~is_held].sort().values, order[is_held].sort().values


def _shuffle_within_classes(labels: Tensor, source: torch.Generator) -> tuple[Tensor, Tensor]:
    """A random order of the samples and, for each in that order, how many of its class precede it."""
    order = torch.randperm(len(labels), generator=source)
    sorted_labels, by_class = labels[order].sort(stable=True)
    place = torch.empty_like(order)
    place[by_class] = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    return order, place
