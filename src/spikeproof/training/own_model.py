"""A user's own model as training calls it, and what it must do before it is trained."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from spikeproof.adapters import adapter_for
from spikeproof.adapters.comparing import checked_logits, differ
from spikeproof.adapters.driving import require_time_axis
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.adapters.foreign.trainable import Trainable
from spikeproof.adapters.state import on_copies
from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import fixed_draws
from spikeproof.runs.resolve import Request

ADVICE = "It must take the data as `spikeproof data` describes it, in float32."
RESET = "A model with step_logits must reset its neurons itself."


def as_trained(model: nn.Module, request: Request, defenses: Mapping[str, Defense], x: Tensor) -> nn.Module:
    """The module from inputs to logits that the defenses get. x: a few samples, on the model's device."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("The model has no parameters to train. Give it some, or audit it as it is.")
    called, classes = _driven(model, request, x), len(request.dataset.classes)
    with evaluating(called):
        first = checked_logits(partial(_output, called), x[:2], ADVICE)
        # A trained model may know classes that the data lacks.
        if first.shape[1] < classes:
            raise InputError(
                f"The model must return logits of [2, {classes}], and returned {list(first.shape)}."
            )
        _check_stateless(called, x[:2], first)
        for name, defense in defenses.items():
            with fixed_draws(called, 0, device=x.device), torch.enable_grad():
                defense.check_users_model(name, called, x[:2])
    return called


def _driven(model: nn.Module, request: Request, x: Tensor) -> nn.Module:
    """It is driven as the audit drives it, unless it needs none of that or gives the logits of each step itself."""
    recipe, spec = request.recipe, request.dataset.spec
    adapter = adapter_for(model, recipe.driving, spec)
    if recipe.norm == "shift":
        require_time_axis(adapter, request.dataset, recipe.batch_size)
    as_it_is = not recipe.driving and spec.taken == spec.axes
    if not isinstance(adapter, ForeignAdapter) or (as_it_is and hasattr(model, "step_logits")):
        return model
    try:
        with adapter.prepared(x, recipe.batch_size, len(request.dataset.classes)):
            pass
    except InputError:
        # The audit asks whether a single step is meant. A model that resets itself and gives logits has said so.
        if as_it_is and _is_plain(model, x):
            return model
        raise
    trainable = Trainable(adapter, x)
    return model if trainable.is_needless else trainable


def _is_plain(model: nn.Module, x: Tensor) -> bool:
    with suppress(InputError), on_copies(model), evaluating(model):
        _check_stateless(model, x[:2], checked_logits(partial(_output, model), x[:2], ""))
        return True
    return False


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
