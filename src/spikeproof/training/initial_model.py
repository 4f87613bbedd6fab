"""The model as it stands before the first step."""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.adapters.foreign.loading import load_checkpoint
from spikeproof.adapters.nir import is_nir
from spikeproof.data.dataset import Split
from spikeproof.defenses.base import Defense
from spikeproof.errors import InputError
from spikeproof.graph.integer.fine_tuning import WeightRounding
from spikeproof.models.catalog import MODELS
from spikeproof.models.classifier import Classifier, Normalize
from spikeproof.models.conversion import converted_weights
from spikeproof.nn.random import reseed
from spikeproof.records.run import FACTS, WEIGHTS, is_run
from spikeproof.records.torch_files import Checkpoint, read_checkpoint
from spikeproof.records.weights import load_weights
from spikeproof.runs.assembly import apply_defenses, bare_model
from spikeproof.runs.resolve import Request
from spikeproof.runs.run import Run
from spikeproof.training.nir_start import take_weights
from spikeproof.training.own_model import as_trained

STATISTICS_PIXELS = 1 << 23
INSPECTED_SAMPLES = 8


class Start(NamedTuple):
    model: nn.Module  # Its weights are the run's.
    called: nn.Module  # From inputs to logits: the model itself, or a user's as it is driven.


def starting_model(
    request: Request, defenses: dict[str, Defense], training: Split, init: Path | None, device: torch.device
) -> Start:
    """The recipe's model with its defenses applied, and with the weights in `init` if there are any."""
    recipe, dataset = request.recipe, request.dataset
    model = bare_model(recipe, dataset.shape, len(dataset.classes), request.code)
    order = torch.randperm(len(training), generator=seeds.generator(recipe.seed, "statistics"))
    sample = training.take(
        order[: max(4, min(512, STATISTICS_PIXELS // torch.Size(dataset.shape).numel()))]
    ).cpu()
    if recipe.model in MODELS and not dataset.spec.timed and recipe.encoder == "direct":
        normalize = model.get_submodule("layers.normalize")
        assert isinstance(normalize, Normalize)
        normalize.fit(sample)

    if init and is_nir(init):
        _compare_classes(init, take_weights(init, model, dataset, sample), dataset.classes)
        init = None
    elif init and recipe.model not in MODELS and not is_run(init):
        for note in load_checkpoint(
            model, Checkpoint(init), recipe.driving.weights_key if recipe.driving else None
        ):
            warnings.warn(note, stacklevel=2)
        init = None
    bare_keys = set(model.state_dict())
    weights = _initial_weights(init, request, model, sample) if init else {}
    # Plain weights go in before the defenses change the layers; a defended run's weights go in after.
    if plain := weights.keys() == bare_keys:
        load_weights(model, weights, init)
    apply_defenses(model, defenses, recipe.seed)
    if init and not plain:
        load_weights(model, weights, init, optional=model.state_dict().keys() - bare_keys)
        reseed(model, recipe.seed)
    if recipe.recompute:
        if not isinstance(model, Classifier):
            raise InputError("recompute works on built-in models. In your own, use torch.utils.checkpoint.")
        model.recompute = True
    model, sample = model.to(device), sample[:INSPECTED_SAMPLES].to(device)
    called = model if recipe.model in MODELS else as_trained(model, request, defenses, sample)
    if recipe.bits:  # The rounding may begin late in the run, and a refusal must not wait for it.
        WeightRounding(called, recipe.bits, dataset.spec).find_weights(sample[:3])
    return Start(model, called)


def _initial_weights(init: Path, request: Request, model: nn.Module, sample: Tensor) -> dict[str, Tensor]:
    recipe, code = request.recipe, request.code
    if not is_run(init):
        return read_checkpoint(init)
    run = Run(init)
    if (init / FACTS).exists():
        _compare_classes(init, run.facts.classes, request.dataset.classes)
    if recipe.calibrate and recipe.model in MODELS and run.recipe.model == MODELS[recipe.model].twin:
        return converted_weights(run.load(code.pieces), model, sample, recipe.copies)
    run.require_weights()
    return read_checkpoint(init / WEIGHTS)


def _compare_classes(init: Path, trained: list[str] | None, classes: list[str]) -> None:
    """Other classes are a new task, but the same in another order are a mistake."""
    if trained and trained != classes and sorted(trained) == sorted(classes):
        warnings.warn(
            f"{init} has the same classes in another order, so its outputs start out mixed up. "
            f"Set dataset.classes to {trained}.",
            stacklevel=2,
        )
