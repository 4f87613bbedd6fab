"""Building a user's model from its factory, and loading its weights."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from spikeproof import seeds, usercode
from spikeproof.adapters.foreign.backends import built_without_cupy
from spikeproof.adapters.foreign.libraries import state_keys
from spikeproof.errors import InputError
from spikeproof.models.factory import call_factory
from spikeproof.records.flags import Driving
from spikeproof.records.torch_files import Checkpoint
from spikeproof.records.weights import load_weights

NO_WEIGHTS = "No --weights was given. Unless the model's own code loads them, its weights are untrained."


class Loaded(NamedTuple):
    model: nn.Module
    notes: list[str]  # Reasons to doubt that these are the weights that the user means.


def load_model(reference: str, weights: Path | None = None, options: Driving | None = None) -> Loaded:
    """The module that `file.py:factory` or `package.module:factory` builds, with `weights` in it."""
    options = options or Driving()
    checkpoint = None if weights is None else Checkpoint(weights)
    # Seeded, so that whatever the weights leave out is the same when an audit resumes.
    with seeds.global_seed(0):
        model = unwrapped(built_without_cupy(partial(_build, reference, options.arguments)))
    if checkpoint is None:
        return Loaded(model, [NO_WEIGHTS] if list(model.parameters()) else [])
    sets = checkpoint.sets_for([tuple(weight.shape) for weight in model.parameters()])
    choose = f"It holds weights for this model under {', '.join(sets)}; --weights-key chooses among them."
    try:
        key, stored = checkpoint.weights(options.weights_key)
        # PyTorch itself accepts files from before batch norm counted its batches.
        counters = [name for name in model.state_dict() if name.endswith("num_batches_tracked")]
        state = tuple(state_keys(model))
        stored = {key: tensor for key, tensor in stored.items() if not key.endswith(state)}
        optional = [*counters, *state]
        load_weights(model, _aligned(stored, model, optional), weights, optional=optional)
    except InputError as error:
        if sets:
            raise InputError(f"{error} {choose}") from None
        raise
    rivals = [name for name in sets if not f"{name}.".startswith(f"{key}.")]
    chosen = f"The weights are those under {key} in {checkpoint.path.name}."
    return Loaded(model, [f"{chosen} {choose}"] if rivals and key else [])


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers that spread it over devices or compile it."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def _build(reference: str, arguments: Mapping[str, Any]) -> nn.Module:
    factory = usercode.resolve(reference)
    if isinstance(factory, nn.Module) and not arguments:
        return factory
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{reference} is a {type(factory).__name__}. Expected a function or class that builds the model."
        )
    with usercode.search_path(reference):
        return call_factory(factory, reference, arguments, "Give each argument as --arg KEY=VALUE.")


def _aligned(stored: dict[str, Tensor], model: nn.Module, optional: list[str]) -> dict[str, Tensor]:
    """Drop or add one prefix, such as Lightning's `model.`, if every key then fits."""
    expected = set(model.state_dict())
    theirs, ours = (next(iter(keys), "").partition(".")[0] + "." for keys in (stored, expected))
    shorter = {key.removeprefix(theirs): tensor for key, tensor in stored.items()}
    longer = {ours + key: tensor for key, tensor in stored.items()}
    fitting = (
        keys for keys in (stored, shorter, longer) if expected - set(optional) <= set(keys) <= expected
    )
    return next((keys for keys in fitting if len(keys) == len(stored)), stored)
