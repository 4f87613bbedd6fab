"""Calling a user's function or class that builds a model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from spikeproof.errors import InputError


def call_factory(factory: Callable, name: str, arguments: Mapping[str, Any], advice: str) -> nn.Module:
    """`advice` tells the user how the factory gets its arguments."""
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise InputError(f"Cannot call {name}{inspect.signature(factory)}: {error}. {advice}") from None
    try:
        model = factory(**arguments)
    except (Exception, SystemExit) as error:
        raise InputError(f"Calling {name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}. Expected a torch.nn.Module.")
    return model
