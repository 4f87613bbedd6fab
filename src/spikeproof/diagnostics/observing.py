"""Naming a model's layers, and counting values in bins."""

from types import UnionType
from typing import Any

from torch import Tensor, nn

from spikeproof.records.diagnosis import Histogram

BINS = 40


def layer_name(path: str) -> str:
    """A module's path, without the parts that say nothing about where it is."""
    return path.removeprefix("layers.").partition(".parametrizations")[0] or "model"


def names_of(model: nn.Module, kind: type | UnionType) -> dict[Any, str]:
    """Each layer of that kind, with its name."""
    return {module: layer_name(path) for path, module in model.named_modules() if isinstance(module, kind)}


def bin_counts(values: Tensor, low: float, high: float) -> Tensor:
    places = ((values.flatten() - low) * (BINS / (high - low))).clamp(0, BINS - 1)
    return places.long().bincount(minlength=BINS).cpu()


def as_histogram(counts: Tensor, low: float, high: float) -> Histogram:
    edges = [low + (high - low) * i / BINS for i in range(BINS + 1)]
    return Histogram(edges=edges, shares=(counts.double() / counts.sum()).tolist())


def histogram(values: Tensor, *landmarks: float) -> Histogram:
    """A histogram whose range holds the values and the landmarks. It is widened if they are nearly equal."""
    ends = [float(values.min()), float(values.max()), *landmarks]
    low, high = min(ends), max(ends)
    margin = max(0.0, 0.005 * max(abs(high), 1e-3) - (high - low))
    return as_histogram(bin_counts(values, low - margin, high + margin), low - margin, high + margin)
