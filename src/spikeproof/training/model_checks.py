"""What a user's own model must do before it is trained."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import seeded_draws

RESET = "Reset its neurons at the start of forward()."


def check_own_model(model: nn.Module, defenses: Mapping[str, Defense], x: Tensor, classes: int) -> None:
    """x: two samples."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("The model has no parameters to train. Give it some, or audit it as it is.")
    x = x.to(parameters[0].device)
    _check_stateless(model, x, _checked_logits(model, x, classes))
    for name, defense in defenses.items():
        with _repeatable(model, x, gradients=True):
            defense.check_users_model(name, model, x)


@contextmanager
def _repeatable(model: nn.Module, x: Tensor, gradients: bool = False) -> Iterator[None]:
    with (
        evaluating(model),
        seeded_draws(model, 0),
        seeds.global_seed(device=x.device),
        torch.set_grad_enabled(gradients),
    ):
        yield


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    with _repeatable(model, x):
        return model(x)


def _checked_logits(model: nn.Module, x: Tensor, classes: int) -> Tensor:
    try:
        logits = _logits(model, x)
    except Exception as error:
        raise InputError(
            f"The model failed on a batch of {list(x.shape)} with {type(error).__name__}: {error}. "
            "It must take the data as `spikeproof data` describes it, in float32."
        ) from error
    if not isinstance(logits, Tensor) or logits.shape != (len(x), classes):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must return logits of [{len(x)}, {classes}], and returned {found}.")
    return logits


def _check_stateless(model: nn.Module, x: Tensor, first: Tensor) -> None:
    # An untrained network is often silent, so that its state shows only when the batch size changes.
    try:
        _logits(model, x[[0, 1, 0]])
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]  # TorchScript puts its whole traceback first.
        raise InputError(
            f"The model took 2 samples and then failed on 3 ({type(error).__name__}: {cause}). It keeps state "
            f"between calls, or has a fixed batch size. {RESET}"
        ) from error
    if not torch.allclose(first, _logits(model, x), atol=1e-5):
        raise InputError(f"The model keeps state between calls. {RESET}")
