"""Checks of what a training loop hands to `Adversary` and `Bounds`."""

from typing import Any

from torch import Tensor, nn

from spikeproof.adapters.driving import Driven, drive, require_time_axis
from spikeproof.attacks.threat import Budget, Threat, threats_for
from spikeproof.data.arrays import as_labels
from spikeproof.errors import InputError
from spikeproof.records.flags import Flags
from spikeproof.records.input import InputSpec


def one_threat(spec: InputSpec, norm: str, eps: Budget | None) -> Threat:
    threat, *others = threats_for(spec, norm, eps)
    if others:
        raise InputError(
            f"Training takes one ε, and got {1 + len(others)}. Give channels their own as '0.1:0.2'."
        )
    return threat


def driven_for(model: nn.Module, x: Any, norm: str, flags: Flags) -> Driven:
    driven = drive(model, x, **flags)
    if norm == "shift":
        require_time_axis(driven.adapter, driven.dataset)
    return driven


def labels_for(x: Tensor, y: Any, classes: int) -> Tensor:
    labels = as_labels(y)
    if len(labels) != len(x):
        raise InputError(f"x has {len(x)} samples and y has {len(labels)} labels. Give one label each.")
    if (largest := int(labels.max())) >= classes:
        raise InputError(
            f"y holds the label {largest}, and the model has {classes} classes. Number them from 0."
        )
    return labels
