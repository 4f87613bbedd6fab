"""Training and auditing one cell."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

from spikeproof import progress
from spikeproof.auditing.case import make_plan
from spikeproof.auditing.options import split_options
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.runs import audit_run
from spikeproof.errors import InputError
from spikeproof.nn.neuron import LIF
from spikeproof.records.folders import HoldsOtherWork
from spikeproof.records.run import is_run
from spikeproof.records.settings import flattened
from spikeproof.records.study import Measured
from spikeproof.studies.definition import Study
from spikeproof.studies.grid import Cell
from spikeproof.studies.store import Store
from spikeproof.training.api import train_request
from spikeproof.training.assembly import make_defenses
from spikeproof.training.recipe import for_inference
from spikeproof.training.run import Run
from spikeproof.usercode import is_reference

SPIKE_SAMPLES = 32
OUTSIDE_THE_PLAN = ("eps", "set", "code", "split")


def measure(study: Study, cell: Cell, store: Store, device: torch.device) -> Measured:
    check_audit(cell, store)
    options = dict(cell.audit)
    settings, weights = flattened(options.pop("set", {})), options.pop("weights", None)
    if cell.substitute:
        request = store.request(cell, cell.substitute)
        options["source"] = train_request(
            request, store.run_folder(request), device, home_of=store.run_folder
        ).folder
    run, code = None, options.pop("code", [])
    if cell.target is None:
        request = store.request(cell, cell.train)
        run = train_request(request, store.run_folder(request), device, home_of=store.run_folder)
        code = request.code.pieces
    audit = partial(
        audit_run,
        run.folder if run else str(cell.target),
        store.audit_folder(cell),
        **{"seed": cell.seed, **options},
        data=cell.location,
        weights=Path(weights) if weights else None,
        settings=settings,
        code=code,
        device=str(device),
    )
    try:
        result = audit()
    except HoldsOtherWork:
        progress.say(f"{cell}: its model, data or attacks have changed, so it is audited again.")
        result = audit(overwrite=True)
    measured = _scores(study, result)
    if run:
        measured.model = _describe(run)
        measured.gtc = [epoch.gtc for epoch in run.metrics if epoch.gtc is not None]
        measured.training_seconds = round(sum(epoch.seconds for epoch in run.metrics), 1)
        measured.spikes = _spikes_per_image(run.load(code, **settings), result)
    return measured


def check_audit(cell: Cell, store: Store) -> None:
    """Refuse a misspelt attack or option before anything is trained for it."""
    if cell.target is None:
        options = {key: value for key, value in cell.audit.items() if key not in OUTSIDE_THE_PLAN}
        request = store.request(cell, cell.train)
        make_plan(split_options(options)[0], cell.audit.get("eps"), request.dataset.test.take([0]))
        make_defenses(for_inference(request.recipe, cell.audit.get("set", {}), "audit.set"), request.code)
    elif not (is_run(Path(cell.target)) or is_reference(cell.target)):
        raise InputError(
            f"The target {cell.target} is neither a run folder nor a factory such as model.py:build."
        )


def _scores(study: Study, result: AuditResult) -> Measured:
    record = result.record
    named = {
        attack.name: attack.accuracy
        for attack in (*record.attacks, *record.unbounded)
        if attack.role == "named" and attack.accuracy is not None
    }
    return Measured(
        columns=[
            named[column.attack] if column.attack else record.clean.accuracy for column in study.columns
        ],
        clean=record.clean,
        audited=record.robust,
        trusted=record.trusted,
        samples=record.samples,
        classes=len(record.subject.classes),
        data=record.subject.data or "",
        split_hash=record.subject.split_hash,
        level=record.level,
        device=record.device,
        audit_seconds=round(record.seconds, 1),
    )


def _describe(run: Run) -> str:
    recipe = run.recipe
    epochs = "1 epoch" if recipe.epochs == 1 else f"{recipe.epochs} epochs"
    if recipe.init:
        return f"{recipe.model} at width {recipe.width:g}, {epochs} from {Path(recipe.init).name}"
    return f"{recipe.model} at width {recipe.width:g}, {epochs} on {run.facts.train_samples:,} samples"


@torch.no_grad()
def _spikes_per_image(model: nn.Module, result: AuditResult) -> float | None:
    counts: list[float] = []
    for neuron in model.modules():
        if isinstance(neuron, LIF):
            neuron.register_forward_hook(
                lambda layer, inputs, _: counts.append(float(layer.trace(inputs[0]).spikes.sum()))
            )
    clean = torch.as_tensor(result.adversarial.x_clean[:SPIKE_SAMPLES])
    for x in clean.split(4):
        model(x)
    return sum(counts) / len(clean) if counts else None
