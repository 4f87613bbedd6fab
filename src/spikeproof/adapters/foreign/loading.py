"""Building a user's model from its factory, and loading its weights."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from spikeproof import seeds, usercode
from spikeproof.adapters.foreign.backends import built_without_cupy
from spikeproof.adapters.foreign.libraries import state_keys
from spikeproof.adapters.modules import require_module
from spikeproof.errors import InputError
from spikeproof.models.factory import call_factory
from spikeproof.records.flags import Driving
from spikeproof.records.torch_files import Checkpoint, guarding
from spikeproof.records.weights import load_weights

COMPILED = "_orig_mod."
NO_WEIGHTS = "No --weights was given. Unless the model's own code loads them, its weights are untrained."


class Loaded(NamedTuple):
    model: nn.Module
    notes: list[str]  # Reasons to doubt that these are the weights that the user means.


def load_model(reference: str, weights: Path | None = None, options: Driving | None = None) -> Loaded:
    """The module that `file.py:factory` or `package.module:factory` builds, with `weights` in it."""
    options = options or Driving()
    checkpoint = None if weights is None else Checkpoint(weights)
    # Seeded, so that whatever the weights leave out is the same when an audit resumes.
    with seeds.global_seed(0), guarding(weights):
        model = unwrapped(built_without_cupy(partial(_build, reference, options.arguments)))
    if checkpoint is None:
        return Loaded(model, [NO_WEIGHTS] if list(model.parameters()) else [])
    return Loaded(model, load_checkpoint(model, checkpoint, options.weights_key))


def load_checkpoint(model: nn.Module, checkpoint: Checkpoint, weights_key: str | None) -> list[str]:
    """Put the weights in `model`, and give any reasons to doubt that they are those that the user means."""
    sets, fitted = _sets(model, checkpoint), partial(_fitted, model, checkpoint)
    choose = f"It holds weights for this model under {', '.join(sets)}; --weights-key chooses among them."
    try:
        key, stored = weights_for(model, checkpoint, weights_key)
        load_weights(model, stored, checkpoint.path, optional=_optional_keys(model))
    except InputError as error:
        # What lies beside the model's weights may be a loss's, or a normalization that the model lacks.
        if len(sets) == 1 and fitted(sets[0])[2]:
            raise InputError(
                f"{error} If the model needs none of the others, give --weights-key {sets[0]}."
            ) from None
        raise InputError(f"{error} {choose}") if len(sets) > 1 else error from None
    rivals = [name for name in sets if not f"{name}.".startswith(f"{key}.")]
    chosen = f"The weights are those under {key} in {checkpoint.path.name}."
    return [f"{chosen} {choose}"] if rivals and key else []


def weights_for(
    model: nn.Module, checkpoint: Checkpoint, weights_key: str | None
) -> tuple[str, dict[str, Tensor]]:
    """The key of the weights in the checkpoint, and its own tensors under the model's names."""
    key, stored, fits = _fitted(model, checkpoint, weights_key)
    if not fits and len(sets := _sets(model, checkpoint)) == 1:
        inner_key, inner, inner_fits = _fitted(model, checkpoint, sets[0])
        if inner_fits and len(inner) == len(stored):  # The names only have a longer prefix.
            return inner_key, inner
    return key, stored


def _sets(model: nn.Module, checkpoint: Checkpoint) -> list[str]:
    found = checkpoint.sets_for([tuple(weight.shape) for weight in model.parameters()])
    return [_outermost(name, partial(_fitted, model, checkpoint)) for name in found]


def _fitted(model: nn.Module, checkpoint: Checkpoint, key: str | None) -> tuple[str, dict[str, Tensor], bool]:
    (place, stored), state = checkpoint.weights(key), tuple(state_keys(model))
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith(state)}
    aligned = _aligned(stored, model, _optional_keys(model))
    return place, aligned or stored, aligned is not None


def _optional_keys(model: nn.Module) -> list[str]:
    # PyTorch itself accepts files from before batch norm counted its batches.
    counters = [name for name in model.state_dict() if name.endswith("num_batches_tracked")]
    return [*counters, *state_keys(model)]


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
        model = call_factory(factory, reference, arguments, "Give each argument as --arg KEY=VALUE.")
    require_module(model)
    return model


def _outermost(key: str, fitted: Callable[[str], tuple[str, object, bool]]) -> str:
    """The shortest start of `key` under which the model's weights lie, with nothing else. Failing that, `key`."""
    for start in accumulate(key.split("."), "{}.{}".format):
        with suppress(InputError):
            if (found := fitted(start))[2] and f"{key}.".startswith(f"{found[0]}."):
                return found[0]
    return key


def _aligned(stored: dict[str, Tensor], model: nn.Module, optional: list[str]) -> dict[str, Tensor] | None:
    """Drop or add one prefix, such as Lightning's `model.`, if every key then fits. Compiling renames none."""
    expected = {key.replace(COMPILED, ""): key for key in model.state_dict()}
    required = {plain for plain, key in expected.items() if key not in optional}
    stored = {key.replace(COMPILED, ""): tensor for key, tensor in stored.items()}
    theirs, ours = (next(iter(keys), "").partition(".")[0] + "." for keys in (stored, expected))
    shorter = {key.removeprefix(theirs): tensor for key, tensor in stored.items() if key.startswith(theirs)}
    longer = {ours + key: tensor for key, tensor in stored.items()}
    for weights in (stored, shorter, longer):
        if required <= weights.keys() <= expected.keys() and len(weights) == len(stored):
            return {expected[key]: tensor for key, tensor in weights.items()}
    return None
