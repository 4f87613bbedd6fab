"""Training and auditing one cell."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.auditing.from_disk import audit_run
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.setup.case import make_plan
from spikeproof.auditing.setup.options import AuditOptions, split_options
from spikeproof.conditions.catalog import parse_condition
from spikeproof.devices import repeatable_convolutions
from spikeproof.errors import InputError
from spikeproof.hashing import digest
from spikeproof.nn.neuron import LIF
from spikeproof.records.atomic import write_json
from spikeproof.records.audit import AUDIT, AuditRecord, is_audit, read_audit
from spikeproof.records.folders import HoldsOtherWork
from spikeproof.records.run import is_run
from spikeproof.records.settings import flattened
from spikeproof.records.stress import STRESS, StressRecord, is_stress, read_stress
from spikeproof.records.study import FORMAT, Measured
from spikeproof.records.text import parse_record, read_text
from spikeproof.runs.assembly import make_defenses
from spikeproof.runs.recipe import for_inference
from spikeproof.runs.run import Run
from spikeproof.stressing.api import stress_options, stress_target
from spikeproof.studies.clipping import clipped_accuracies
from spikeproof.studies.definition import ColumnDefinition, StudyDefinition
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import StudyCell
from spikeproof.training.api import train_request
from spikeproof.training.loop import OutOfTime
from spikeproof.usercode import is_reference

# Spikes are counted on this many of the audited samples, spread evenly, since those may be sorted by class.
SPIKE_SAMPLES = 32
CLIPPED = "clipped.json"
OUTSIDE_THE_PLAN = ("eps", "set", "code", "split")
ONLY_FOR_AUDITS = ("eps", "source", "adversarial", "label", "overwrite")


def measure(
    study: StudyDefinition,
    cell: StudyCell,
    home: StudyFolder,
    device: torch.device,
    deadline: float = math.inf,
) -> Measured:
    """Train what the cell needs and audit it, or read back whatever of that is finished."""

    def trained(recipe: Mapping[str, Any]) -> Run:
        request = home.request(cell, recipe)
        return train_request(request, home.run_folder(request), device, False, home.run_folder, deadline)

    check_audit(cell, home)
    options = {"seed": cell.audit_seed, **cell.audit, "data": cell.location, "device": str(device)}
    settings = options["settings"] = flattened(options.pop("set", {}))
    if weights := options.get("weights"):
        options["weights"] = Path(weights)
    if cell.substitute:
        options["source"] = trained(cell.substitute).folder
    if cell.target is None:
        options["code"] = home.request(cell, cell.train).code.pieces
    target, folder = cell.target or trained(cell.train).folder, home.audit_folder(cell)
    try:
        result = _audit(target, folder, options, deadline)
    except HoldsOtherWork:
        result = _audit(target, folder, options | {"overwrite": True}, deadline)
    measured = _scores(study, result, _stressed(study, target, folder, options, deadline))
    if is_run(Path(target)):
        run = Run(target)
        measured.model = _describe(run)
        measured.gtc = [epoch.gtc for epoch in run.metrics if epoch.gtc is not None]
        measured.training_seconds = round(sum(epoch.seconds for epoch in run.metrics), 1)
        model = run.load(options.get("code", ()), **settings).to(device)
        x, y = torch.as_tensor(result.adversarial.x_clean), torch.as_tensor(result.adversarial.y)
        with repeatable_convolutions(full_precision=True):
            if study.authors_clipping:
                measured.clipped = _clipped(model, x.to(device), y.to(device), result.record, folder)
            measured.spikes = spikes_per_image(model, x[:: math.ceil(len(x) / SPIKE_SAMPLES)].to(device))
    return measured


def _audit(target: str | Path, folder: Path, options: dict[str, Any], deadline: float) -> AuditResult:
    """Past the deadline, an audit is only read back. One that the deadline cuts short gives no figure."""
    minutes = (deadline - time.monotonic()) / 60
    if minutes <= 0 and (options.get("overwrite") or not is_audited(folder)):
        raise OutOfTime
    result = audit_run(target, folder, **options, minutes=minutes if 0 < minutes < math.inf else None)
    if not result.record.complete:
        raise OutOfTime
    return result


def _stressed(
    study: StudyDefinition, target: str | Path, audit: Path, options: Mapping[str, Any], deadline: float
) -> StressRecord | None:
    """The stress test of the columns' conditions, on the audit's samples. It is kept until the audit is made anew."""
    columns = sorted({column.condition for column in study.columns if column.condition})
    if not columns:
        return None
    folder = audit / f"stress-{digest(columns)[:8]}"
    if not (is_stress(folder) and (folder / STRESS).stat().st_mtime >= (audit / AUDIT).stat().st_mtime):
        if time.monotonic() >= deadline:
            raise OutOfTime
        chosen = stress_options(
            conditions=columns, insist=False, **{k: options.get(k) for k in ("samples", "seed", "batch_size")}
        )
        opening = {
            k: v for k, v in options.items() if k not in (*AuditOptions.model_fields, *ONLY_FOR_AUDITS)
        }
        stress_target(target, folder, chosen, overwrite=True, **opening)
    return read_stress(folder)


def is_audited(folder: Path) -> bool:
    return is_audit(folder) and read_audit(folder).complete


def check_audit(cell: StudyCell, home: StudyFolder) -> None:
    """Refuse a misspelt attack or option before anything is trained for it."""
    if cell.target is None:
        options = {key: value for key, value in cell.audit.items() if key not in OUTSIDE_THE_PLAN}
        request = home.request(cell, cell.train)
        dataset, recipe = request.dataset, request.recipe
        chosen = split_options({"norm": recipe.norm} | options)[0]
        eps = cell.audit.get("eps", [recipe.eps] if chosen.norm == recipe.norm and request.has_eps else None)
        make_plan(chosen, eps, dataset.test.take([0]), dataset.spec)
        make_defenses(for_inference(request.recipe, cell.audit.get("set", {}), "audit.set"), request.code)
    elif not (is_run(Path(cell.target)) or is_reference(cell.target)):
        raise InputError(
            f"The target {cell.target} is neither a run folder nor a factory such as model.py:build."
        )


def _scores(study: StudyDefinition, result: AuditResult, stressed: StressRecord | None) -> Measured:
    record = result.record
    named = {
        attack.name: attack.accuracy
        for attack in (*record.attacks, *record.unbounded)
        if attack.role == "named" and attack.accuracy is not None
    }

    def score(column: ColumnDefinition) -> float | None:
        if not (column.condition and stressed):
            return named[column.attack] if column.attack else record.clean.accuracy
        name, (strength,) = parse_condition(column.condition)
        point = stressed.conditions[name].at(strength) if name in stressed.conditions else None
        return point.accuracy if point else None

    return Measured(
        columns=[score(column) for column in study.columns],
        left_out=stressed.left_out if stressed else {},
        clean=record.clean,
        audited=record.robust,
        certified=record.certified,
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


def _clipped(model: nn.Module, x: Tensor, y: Tensor, audit: AuditRecord, folder: Path) -> dict[str, float]:
    """Kept beside the audit whose samples they share, so that resuming a study does not attack again."""
    path, subject = folder / CLIPPED, [audit.fingerprint, audit.subject.model_hash]
    stored = parse_record(read_text(path), FORMAT, path) if path.exists() else {}
    if stored.get("subject") != subject:
        accuracies = clipped_accuracies(model, x, y, audit.threat.eps, audit.seed)
        write_json(path, stored := {"format": FORMAT, "subject": subject, "accuracies": accuracies})
    return stored["accuracies"]


@torch.no_grad()
def spikes_per_image(model: nn.Module, x: Tensor) -> float | None:
    counts: list[float] = []
    for neuron in model.modules():
        if isinstance(neuron, LIF):
            neuron.register_forward_hook(
                lambda layer, inputs, _: counts.append(float(layer.trace(inputs[0]).spikes.sum()))
            )
    for batch in x.split(4):
        model(batch)
    return sum(counts) / len(x) if counts else None
