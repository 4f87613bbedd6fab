"""Opening what the user names as the model: a run folder, a NIR file, or a factory and its weights."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spikeproof import progress, usercode
from spikeproof.adapters import adapter_for
from spikeproof.adapters.driving import BATCH, Driven, first_samples, read_samples, settle, split_flags
from spikeproof.adapters.foreign.loading import load_model
from spikeproof.adapters.modules import require_module
from spikeproof.adapters.nir import is_nir, split_nir_options
from spikeproof.data import sources
from spikeproof.data.collection import UNSPLIT
from spikeproof.data.dataset import Dataset
from spikeproof.data.leaks import suspected
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError, unknown
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.integer.rounding import InputRange
from spikeproof.graph.nir.network import NirNetwork, load_nir
from spikeproof.hashing import code_hash
from spikeproof.records import hardening
from spikeproof.records.flags import ABOUT_THE_DATA, Driving
from spikeproof.records.input import InputSpec
from spikeproof.records.run import WEIGHTS, is_run
from spikeproof.records.settings import validate
from spikeproof.runs.recipe import Recipe
from spikeproof.runs.run import RUN_OF, Run, run_of, unseen_by

DATA_PREFIX = "dataset."
SPLITS = ("test", "validation")
NO_FLAGS = Driving.model_validate({})


@dataclass(frozen=True)
class Opened:
    model: nn.Module
    label: str
    settings: dict[str, str]
    run: Run | None = None
    notes: Sequence[str] = ()  # Reasons to doubt that this is the model that the user means.
    bits: int | None = None  # of a network that is rounded once it is known how it is driven
    unrounded: nn.Module | None = None  # that network as it is driven, once `model` is its integer form


def open_driven(
    target: str | Path,
    *,
    data: Any = None,
    weights: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Any = (),
    split: str = "test",
    device: torch.device | str = "cpu",
    batch_size: int = BATCH,
    **flags: Any,
) -> tuple[Opened, Driven]:
    """The model with its test data, for any command that takes a TARGET. `flags` are all that the command line gives.

    A user's model may import its helpers only when it runs, so call it within `usercode.search_path(target)`.
    """
    reading, flags = split_nir_options(target, flags)
    settings = {
        **(settings or {}),
        **{DATA_PREFIX + key: flags.pop(key) for key in ABOUT_THE_DATA if key in flags},
    }
    _, driving = split_flags(flags)
    opened = open_target(target, weights, driving, settings, code, **reading)
    model, dataset = opened.model.to(device), open_data(opened, data, settings, split)
    with nullcontext() if opened.run else usercode.search_path(str(target)):
        if opened.run:
            driving = _with_stored(driving, opened.run)
            driven = Driven(adapter_for(model, driving, dataset.spec), dataset, driving)
        else:
            driven = settle(model, dataset, driving, batch_size)
        return _rounded(opened, driven, opened.bits) if opened.bits else (opened, driven)


def _rounded(opened: Opened, driven: Driven, bits: int) -> tuple[Opened, Driven]:
    """The integer network holds the model's time loop, normalization and readout, and so needs no flags."""
    called, device, spec = driven.module(), driven.adapter.device, driven.spec
    x = first_samples(driven.dataset, 3).to(device)
    whole = integer_network(called, spec.shape, bits, InputRange.of(spec), x).to(device)
    label = opened.label if opened.run else f"{opened.label}, bits={bits}"
    rounded = replace(opened, model=whole, unrounded=called, label=label)
    return rounded, Driven(adapter_for(whole), driven.dataset, NO_FLAGS)


def _with_stored(driving: Driving, run: Run) -> Driving:
    """The flags that the run was trained with, where the user gives no others."""
    stored = run.recipe.driving.model_dump(exclude_defaults=True) if run.recipe.driving else {}
    return validate(Driving, stored | driving.model_dump(exclude_defaults=True), "Flags")


def as_called(run: Run, model: nn.Module) -> nn.Module:
    """A run's model as a module from inputs to logits. One of the user's is driven as it was in training."""
    if not usercode.is_reference(run.recipe.model):
        return model
    adapter = adapter_for(model, run.recipe.driving, run.input)
    x = torch.full((2, *run.input.shape), run.input.range[0], device=adapter.device)
    with adapter.prepared(x, classes=len(run.facts.classes)):
        return adapter.called


def open_target(
    target: str | Path,
    weights: Path | None,
    wrapping: Driving,
    settings: Mapping[str, Any],
    code: Any,
    **reading: Any,
) -> Opened:
    """`reading` holds the options of a NIR file."""
    described = {key: str(value) for key, value in settings.items()} | wrapping.given
    if wrapping.weights_key and weights is None:
        raise InputError("--weights-key chooses among the sets of weights in the file that --weights names.")
    if is_nir(target) or (usercode.is_reference(str(target)) and not Path(target).is_dir()):
        if strays := [key for key in settings if key != "bits" and not key.startswith(DATA_PREFIX)]:
            raise InputError(
                f"--set {strays[0]} is for a run folder. For {target} it takes only bits and {DATA_PREFIX}KEY."
            )
        label = str(target).replace("\\", "/").rpartition("/")[2] + (f" ({weights.name})" if weights else "")
        bits = validate(Recipe, {"bits": settings.get("bits")}, "--set").bits
        if is_nir(target):
            return replace(_open_nir(Path(target), weights, described, reading), bits=bits)
        described["code"] = code_hash(str(target))
        model, notes = load_model(str(target), weights, wrapping)
        if weights and (maker := _maker_of(weights)):
            RUN_OF[model] = maker
        return Opened(model, label, described, notes=notes, bits=bits)
    folder = Path(target)
    if not is_run(folder):
        raise InputError(
            f"{target} is neither a run folder, a .nir file nor a factory such as model.py:build. "
            "For a checkpoint of your own, name its factory and give the file with --weights."
        )
    if weights is not None:
        raise InputError(f"{target} is a run folder and has its weights. --weights goes with model.py:build.")
    run = Run(folder)
    # A run that has no defense of its own, as a converted one, keeps that of its start.
    undefended = f"from {Path(run.recipe.init).name}" if run.recipe.init else "no defense"
    label = f"{run.recipe.model}, {'+'.join(run.recipe.defense) or undefended}"
    label += "".join(f", {key}={str(value).lower()}" for key, value in settings.items())
    unfinished = (
        f"The run is unfinished: its weights have had {len(run.metrics)} of {run.recipe.epochs} epochs."
    )
    notes = [] if run.finished else [unfinished]
    if (bits := run.recipe_with(settings).bits) and usercode.is_reference(run.recipe.model):
        return Opened(
            run.load(code or (), **{**settings, "bits": "none"}), label, described, run, notes, bits
        )
    return Opened(run.load(code or (), **settings), label, described, run, notes)


def _maker_of(weights: Path) -> Run | None:
    """The run that made a file of weights, while it lies where training or hardening put it."""
    folder = weights.parent
    if weights.name == hardening.WEIGHTS and (folder / hardening.HARDENING).exists():
        folder = folder / hardening.RUN
    elif weights.name != WEIGHTS:
        return None
    return Run(folder) if is_run(folder) else None


def _open_nir(path: Path, weights: Path | None, described: dict[str, str], reading: dict[str, Any]) -> Opened:
    if weights is not None:
        raise InputError(f"{path} is a NIR file and has its weights. --weights goes with model.py:build.")
    network = load_nir(path, **reading)
    chosen = {
        key: str(value) for key, value in {**reading, "reading": network.reading, "dt": network.dt}.items()
    }
    return Opened(network, f"{path.name}, read as {network.reading}", described | chosen)


def data_for(model: nn.Module, x: Any, y: Any, reading: DataOptions, wanted: int) -> Dataset:
    """The test data of a model in memory. A run's model gets files as its run read them."""
    require_module(model)
    if isinstance(x, str | os.PathLike) and model in RUN_OF:
        given = reading.model_dump(exclude_unset=True)
        return RUN_OF[model].test_data(x, {DATA_PREFIX + key: value for key, value in given.items()})
    return unseen_by(run_of(model), read_samples(x, y, reading, wanted))


def open_data(opened: Opened, data: Any, settings: Mapping[str, Any], split: str = "test") -> Dataset:
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    if split == "validation":
        if opened.run is None:
            raise InputError(
                "Only a run folder has validation samples. Give those of your model with --data."
            )
        for key in (key for key in settings if key.startswith(DATA_PREFIX)):
            raise InputError(f"The validation samples are read as training read them. Leave {key} out.")
        return opened.run.validation(data)
    options = {
        key.removeprefix(DATA_PREFIX): value for key, value in settings.items() if key.startswith(DATA_PREFIX)
    }
    if opened.run is not None:
        dataset, spec = _test_data(opened.run, data, settings), opened.run.input
        is_binned = spec.binning or "binning" in options
    elif data is None:
        raise InputError("A model of your own needs test data. Give it with --data, as in --data test.npz.")
    else:
        reading = validate(DataOptions, options, "--set")
        network = opened.model
        if not (isinstance(network, NirNetwork) and network.is_export):
            return unseen_by(run_of(network), sources.load(data, reading, purpose="test"))
        dataset = _data_for_export(network.inputs, data, reading)
        dataset = dataset.numbered_as(network.usage.classes) if network.usage.classes else dataset
        is_binned = (network.inputs and network.inputs.binning) or "binning" in options
    if dataset.spec.binning and not is_binned:
        raise InputError(
            f"{dataset.name} holds recordings, and {opened.label} does not say how its training frames were made. "
            "Give dataset.binning (count or time) and dataset.frames with --set."
        )
    return dataset


def _data_for_export(spec: InputSpec | None, data: Any, reading: DataOptions) -> Dataset:
    """An export names no sample, so it can tell its training data only as a whole."""
    reading = reading.for_inputs(spec) if spec else reading
    dataset, split = sources.load(data, reading, purpose="test"), spec.split if spec else None
    if spec is None and dataset.split_name == UNSPLIT:
        leak = f"{dataset.name} has no split, and the export does not say what it was trained on. Export it again."
        return replace(dataset, leak=leak)
    if split and split.seed is not None and dataset.content_hash == split.data_hash:
        dataset = sources.load(data, reading.model_copy(update={"split_seed": split.seed}))
    return suspected(dataset.for_standard_order(), split)


def _test_data(run: Run, data: Any, settings: Mapping[str, Any]) -> Dataset:
    """Refuses settings that take other samples of the run's data for the test set than training did."""
    dataset, options = run.test_data(data, settings), run.recipe_with(settings).dataset
    changed = [DATA_PREFIX + key for key, value in options if value != getattr(run.recipe.dataset, key)]
    if not changed:
        return dataset
    as_trained = dataset
    # Data that cannot be read without the settings is not what the run was trained on.
    with suppress(InputError), progress.shown(False):
        as_trained = run.dataset(data)
    if as_trained.content_hash == run.facts.data_hash and as_trained.split_hash != dataset.split_hash:
        raise InputError(
            f"With {', '.join(changed)} changed, the test set holds samples that {run.folder} was trained on. "
            "Leave that setting out, or give other test data with --data."
        )
    return dataset
