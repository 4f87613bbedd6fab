"""`spikeproof.train`: from a request to a finished run folder."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spikeproof import progress, seeds
from spikeproof.data.dataset import Split
from spikeproof.defenses.base import Preparation
from spikeproof.devices import choose_device, repeatable_convolutions
from spikeproof.errors import InputError
from spikeproof.nn.backend import kernel_name
from spikeproof.nn.faster import products_name
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import random_layers
from spikeproof.ranks import joined_ranks, on_first_rank, rank, ranks
from spikeproof.records import run as files
from spikeproof.records.folders import working_in
from spikeproof.runs.assembly import make_defenses
from spikeproof.runs.recipe import kept_and_held
from spikeproof.runs.resolve import Request, loader_for, resolve
from spikeproof.runs.run import RUN_OF, Run
from spikeproof.training.folder import REFERENCES, claim, guard_run_folder
from spikeproof.training.initial_model import starting_model
from spikeproof.training.loop import Loop, smallest_batch
from spikeproof.training.update import precision_on


def train(
    out: str | Path,
    recipe: str | Path | None = None,
    *,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train into the run folder `out`, or resume the run that it holds.

    `recipe` is a built-in recipe's name or a TOML file, and `settings` are recipe keys that win over it:
    `data`, `model`, `defense`, `epochs`, `stod={"patch": 4}` and so on. `data` may also be tensors or a
    `Dataset`, `model` a module or a function that returns one, and `defense` a `spikeproof.Defense`. A model of
    your own takes the flags of `audit`.
    """
    return train_into(Path(out), recipe, settings, device, overwrite)


def train_into(
    out: Path,
    recipe: str | Path | None,
    settings: Mapping[str, Any],
    device: str | torch.device | None,
    overwrite: bool,
) -> Run:
    chosen = choose_device(device)
    with joined_ranks(chosen), torch.inference_mode(False), torch.enable_grad():
        request = resolve(recipe, settings, loader_for(out, overwrite))
        run = train_request(request, out, chosen, overwrite)
    if isinstance(request.code.model, nn.Module):
        RUN_OF[request.code.model] = run
    return run


def train_request(
    request: Request,
    folder: Path,
    device: torch.device,
    overwrite: bool = False,
    home_of: Callable[[Request], Path] | None = None,
    deadline: float = math.inf,
) -> Run:
    """`home_of` gives a shared place for the runs that this one needs; else they go inside its folder.

    Once `time.monotonic` passes `deadline`, the next step ends in a checkpoint and `OutOfTime`.
    """
    recipe = request.recipe
    if recipe.tensorboard and not find_spec("tensorboard"):
        raise InputError("tensorboard = true needs that package. Install it with `pip install tensorboard`.")
    training, validation = training_splits(request)
    defenses = make_defenses(recipe, request.code)
    twin = request.twin()
    init = Path(recipe.init) if recipe.init and not twin else None
    model, called = starting_model(request, defenses, training, init, device)
    facts = _facts(request, model, len(training), len(validation), device)

    def train_beside(name: str, inner: Request) -> Run:
        progress.say(f"Training the {name} network first.")
        home = home_of(inner) if home_of else folder / REFERENCES / name
        return train_request(inner, home, device, deadline=deadline)

    def load_reference(run: str | None, changes: dict[str, Any]) -> nn.Module:
        reference = Run(run) if run else train_beside("reference", request.plain(changes))
        # A copy, since a module that the user passed is the very one in training.
        return reference.load(deepcopy(request.code.pieces), seed=0)

    with repeatable_convolutions(), ExitStack() as stack:
        on_first_rank(lambda: guard_run_folder(folder))
        on_first_rank(lambda: stack.enter_context(working_in(folder)))
        if on_first_rank(lambda: claim(folder, request, facts, overwrite)):
            progress.say(f"{folder} already holds this run, finished.")
            if isinstance(request.code.model, nn.Module):
                Run(folder).load_into(model)
            return Run(folder)
        fresh = not on_first_rank((folder / files.CHECKPOINT).exists)
        if fresh and twin:
            model, called = starting_model(
                request, defenses, training, train_beside("twin", twin).folder, device
            )
        stack.enter_context(evaluating(called))
        training, validation = training.to(device), validation.to(device)
        for layer in random_layers(model):
            layer.rank = rank()
        if fresh:
            preparation = Preparation(training, recipe.batch_size, device, load_reference)
            for name, defense in defenses.items():
                with seeds.global_seed(recipe.seed, "prepare", name, device=device):
                    defense.prepare(called, preparation)
        Loop(
            request, folder, model, called, list(defenses.values()), training, validation, device, deadline
        ).run()
        model.zero_grad()
    return Run(folder)


def training_splits(request: Request) -> tuple[Split, Split]:
    """The samples to train on, and those held out of the training data for validation."""
    recipe, available = request.recipe, request.dataset.train
    if available is None:
        raise InputError(f"{request.dataset.name} has only test samples. Give data with a training split.")
    if request.dataset.form.kind not in ("image", "frames") and any(recipe.augment.model_dump().values()):
        raise InputError(
            f"{request.dataset.name} has flat samples or sequences, which cannot be augmented. Drop [augment]."
        )
    kept, held = kept_and_held(recipe, available)
    if len(available.labels.unique()) < 2 or not len(held):
        raise InputError(
            f"{request.dataset.name} is too small: training needs two classes of two samples each."
        )
    if min(len(kept), recipe.batch_size) < (needed := smallest_batch(recipe.accumulate)):
        raise InputError(
            f"A batch has {min(len(kept), recipe.batch_size)} samples, and {ranks()} process(es) with accumulate = "
            f"{recipe.accumulate} need at least {needed}. Raise batch_size, or lower accumulate."
        )
    for doubt in request.dataset.doubts:
        warnings.warn(doubt, stacklevel=2)
    return kept, held


def _facts(
    request: Request, model: nn.Module, trained: int, held: int, device: torch.device
) -> files.RunFacts:
    dataset = request.dataset
    return files.RunFacts(
        version=version("spikeproof"),
        data=dataset.name,
        data_hash=dataset.content_hash,
        split=dataset.split_name,
        split_hash=dataset.split_hash,
        shape=dataset.shape,
        classes=dataset.classes,
        train_samples=trained,
        validation_samples=held,
        skipped_files=len(dataset.skipped),
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        kernel=kernel_name(model, device),
        device=str(device),
        precision=precision_on(request.recipe, device),
        products=products_name(device),
        ranks=ranks(),
        code_hash=request.code.hash,
        imports_hash=request.code.imports_hash,
        init_hash=request.init_hash,
        input=dataset.spec,
        readers=dataset.options.edition.number,
        has_eps=request.has_eps,
        orientation=dataset.options.orientation,
    )
