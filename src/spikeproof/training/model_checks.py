"""What a user's own model must do before it is trained."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from spikeproof.adapters.comparing import checked_logits, differ
from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import fixed_draws

ADVICE = "It must take the data as `spikeproof data` describes it, in float32."
RESET = "Reset its neurons at the start of forward()."


def check_own_model(model: nn.Module, defenses: Mapping[str, Defense], x: Tensor, classes: int) -> None:
    """x: two samples."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("The model has no parameters to train. Give it some, or audit it as it is.")
    x = x.to(parameters[0].device)
    with evaluating(model):
        first = checked_logits(partial(_output, model), x, ADVICE)
        if first.shape[1] != classes:
            raise InputError(
                f"The model must return logits of [{len(x)}, {classes}], and returned {list(first.shape)}."
            )
        _check_stateless(model, x, first)
        for name, defense in defenses.items():
            with fixed_draws(model, 0, device=x.device), torch.enable_grad():
                defense.check_users_model(name, model, x)


@torch.no_grad()
def _output(model: nn.Module, x: Tensor) -> Tensor:
    with fixed_draws(model, 0, device=x.device):
        return model(x)


def _check_stateless(model: nn.Module, x: Tensor, first: Tensor) -> None:
    # An untrained network is often silent, so that its state shows only when the batch size changes.
    try:
        _output(model, x[[0, 1, 0]])
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2]  # TorchScript puts its whole traceback first.
        raise InputError(
            f"The model took 2 samples and then failed on 3 ({type(error).__name__}: {cause}). It keeps state "
            f"between calls, or has a fixed batch size. {RESET}"
        ) from error
    if differ(first, _output(model, x)):
        raise InputError(f"The model keeps state between calls. {RESET}")
