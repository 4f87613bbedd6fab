"""What is hardened: a module in memory, a factory with its checkpoint, or a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spikeproof import progress, usercode
from spikeproof.adapters import adapter_for
from spikeproof.adapters.driving import Driven, settle, split_flags
from spikeproof.adapters.foreign.loading import load_checkpoint
from spikeproof.adapters.modules import require_module
from spikeproof.adapters.nir import is_nir
from spikeproof.auditing.api import audit
from spikeproof.auditing.from_disk import audit_run
from spikeproof.auditing.result import AuditResult
from spikeproof.data import sources
from spikeproof.data.leaks import REMEDY
from spikeproof.data.options import DataOptions
from spikeproof.defenses.base import Defense
from spikeproof.devices import choose_device
from spikeproof.errors import InputError
from spikeproof.opening import open_target
from spikeproof.records.flags import ABOUT_THE_DATA, Driving
from spikeproof.records.hardening import RUN, WEIGHTS
from spikeproof.records.settings import merged, validate
from spikeproof.records.torch_files import Checkpoint
from spikeproof.runs.assembly import defense_class
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import table_name
from spikeproof.runs.run import Run, run_of, unseen_by


@dataclass(frozen=True)
class Subject:
    driven: Driven
    device: torch.device
    # Each takes the audit's folder and options. The second audits what the hardening's folder, its parent, holds.
    audit_before: Callable[..., AuditResult]
    audit_after: Callable[..., AuditResult]
    recipe: dict[str, Any]  # The keys that say what is trained.
    kept_defenses: list[Any] = field(default_factory=list)  # Those of a run that are part of its model.
    run: Run | None = None


@contextmanager
def opened(
    model: nn.Module | str | Path,
    weights: Path | None,
    data: Any,
    reading: Mapping[str, Any],
    code: Any,
    device: str | torch.device | None,
    flags: Mapping[str, Any],
) -> Iterator[Subject]:
    """`reading` is a recipe's [dataset] table. Afterwards a module of the user's is as it was."""
    about_data = {key: flags[key] for key in ABOUT_THE_DATA if flags.get(key) is not None}
    reading, driving = merged(reading, about_data), split_flags(flags)[1]
    if not isinstance(model, nn.Module | str | Path):
        raise InputError(
            f"The model is a {type(model).__name__}. Expected a module, file.py:factory or a run."
        )
    if isinstance(model, nn.Module):
        if weights is not None or device is not None:
            raise InputError(
                "A module is hardened where it is, with the weights that it has. Load and move it first."
            )
        require_module(model)
        with _restored(model):
            yield _in_memory(model, _with_data(model, data, reading, driving))
        return
    if is_nir(model):
        raise InputError(
            f"{model} is a NIR file, which has no checkpoint. Harden the model that it came from."
        )
    found, where = open_target(model, weights, driving, {}, code), choose_device(device)
    on_disk: Callable[..., AuditResult] = partial(
        audit_run, code=code, device=str(where), **driving.model_dump(exclude_defaults=True)
    )
    if found.run:
        yield _from_run(found.run, found.model.to(where), data, reading, code, driving, on_disk)
        return
    with usercode.search_path(str(model)):
        driven = _with_data(found.model.to(where), data, reading, driving)

        def after(out: Path, **options: Any) -> AuditResult:
            return on_disk(model, out, data=driven.dataset, weights=out.parent / WEIGHTS, **options)

        before = partial(on_disk, model, data=driven.dataset, weights=weights)
        yield Subject(driven, where, before, after, _recipe_of(driven))


def _with_data(model: nn.Module, data: Any, reading: Mapping[str, Any], driving: Driving) -> Driven:
    if data is None:
        raise InputError("Hardening needs data to train on. Give it with --data.")
    # Once for both audits, so that they are of the same samples.
    dataset = unseen_by(run_of(model), sources.load(data, validate(DataOptions, reading, "Data options")))
    if dataset.split_seed is not None:
        leak = f"{dataset.name} has no test set, and the model may have been trained on what was held out as one."
        progress.say(f"{leak} Neither audit will be trusted. {REMEDY}")
        dataset = replace(dataset, leak=leak)
    return settle(model, dataset, driving)


def _recipe_of(driven: Driven) -> dict[str, Any]:
    return {"model": driven.adapter.model, "driving": _calling(driven.driving) or None}


def _calling(driving: Driving) -> dict[str, Any]:
    """The flags, but for those that built the model."""
    return driving.model_dump(exclude_defaults=True, exclude={"arguments", "weights_key"})


def _in_memory(model: nn.Module, driven: Driven) -> Subject:
    def before(out: Path, **options: Any) -> AuditResult:
        return audit(model, driven.dataset, out=out, **options, **_calling(driven.driving))

    def after(out: Path, **options: Any) -> AuditResult:
        load_checkpoint(model, Checkpoint(out.parent / WEIGHTS), None)
        return before(out, **options)

    return Subject(driven, driven.adapter.device, before, after, _recipe_of(driven))


def _from_run(
    run: Run,
    model: nn.Module,
    data: Any,
    reading: Mapping[str, Any],
    code: Any,
    driving: Driving,
    on_disk: Callable[..., AuditResult],
) -> Subject:
    if reading or driving.given:
        raise InputError(
            f"{run.folder} is a run, and knows how it is driven and reads data. Leave those flags out."
        )
    recipe, own = run.recipe, UserCode.gather(code)
    dataset, driving = run.dataset(data), recipe.driving or driving
    classes = {name: defense_class(name, own) for name in recipe.defense}
    kept = [name for name, defense in classes.items() if defense.modify is not Defense.modify]
    keys = recipe.model_settings() | {
        "model": own.model or recipe.model,
        "init": run.folder,
        "bits": recipe.bits,
        "driving": recipe.driving and recipe.driving.model_dump(exclude_defaults=True),
        "dataset": recipe.dataset.model_dump(exclude_none=True),
        "validation": recipe.validation,
        "train_samples": recipe.train_samples,
        **{table_name(name): recipe.defense_settings[table_name(name)] for name in kept},
    }

    def after(out: Path, **options: Any) -> AuditResult:
        return on_disk(out.parent / RUN, out, data=dataset, **options)

    driven = Driven(adapter_for(model, driving, dataset.spec), dataset, driving)
    defenses = [own.defenses.get(table_name(name), name) for name in kept]
    before = partial(on_disk, run.folder, data=dataset)
    return Subject(driven, driven.adapter.device, before, after, keys, defenses, run)


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """It is trained in place, since many spiking models cannot be copied."""
    tensors = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    attributes, buffers = set(vars(model)), [(part, dict(part._buffers)) for part in model.modules()]
    try:
        yield
    finally:
        for tensor, values in tensors:
            tensor.data.copy_(values)
        for part, held in buffers:  # A forward pass may put a new tensor in a buffer's place.
            part._buffers.update(held)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for name in vars(model).keys() - attributes:
            del vars(model)[name]
