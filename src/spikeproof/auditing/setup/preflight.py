"""What can be learned about a model from clean passes, before any attack. Nothing here changes the model."""

import warnings
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import differ
from spikeproof.adapters.squashing import Unsquash, before_squashing, last_squashing, logarithm
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.checks.batches import check_batches
from spikeproof.auditing.checks.predictions import (
    all_logits,
    chance_notes,
    check_classes,
    check_scale,
    class_notes,
    refuse_missing_outputs,
    tie_notes,
    tied,
)
from spikeproof.auditing.checks.state import check_state
from spikeproof.auditing.setup.case import Case
from spikeproof.data import leaks
from spikeproof.data.sampling import spread
from spikeproof.nn.gradients import ASSG
from spikeproof.records.audit import Check, SpikingLayers, Ties
from spikeproof.records.checks import TRAINING_SAMPLES

DEFAULT_GRADIENT = ASSG()
SCALE_SAMPLES = 64


@dataclass(frozen=True)
class Findings:
    classes: int
    randomized: bool
    holdable: bool  # Whether seeding fixes the model's draw.
    unsquash: Unsquash | None  # The repair for outputs that are not logits.
    layers: SpikingLayers
    routes: list[Route]  # The plain route, and then straight-through if that changes the gradient.
    dead_share: float  # Of clean inputs without a gradient on the plain route.
    checks: list[Check]
    batch_size: int = 0  # The largest that has been checked, and that the audit may use.
    room: int = 0  # How many samples a GPU's memory allows in one pass, or 0 on another device.
    notes: list[str] = field(default_factory=list)  # Signs that the user may have meant another audit.
    at_chance: bool = False
    ties: float = 0.0  # The share of clean inputs on which several outputs are the largest.


def inspect_model(model: Adapter, x: Tensor, y: Tensor) -> Findings:
    """x, y: a few samples."""
    logits = model.logits(x)
    state, repeatable = check_state(model, x, logits)
    randomized = not repeatable or any(differ(logits, model.logits(x, seed)) for seed in (1, 2, 3))
    outputs, unsquash = _check_outputs(model, x, logits, repeatable)
    classes, layers = logits.shape[1], model.spiking_layers()
    routes, dead = _find_routes(model.repaired(unsquash), x, y.clamp_max(classes - 1), randomized, repeatable)
    checks = [state, outputs, _check_layers(layers)]
    return Findings(classes, randomized, repeatable, unsquash, layers, routes, dead, checks)


def inspect_predictions(case: Case, found: Findings, batch_size: int) -> Findings:
    """Add what shows only on all the samples."""
    model, (x, y, _), classes = case.adapter, case.samples, len(case.subject.classes)
    refuse_missing_outputs(y, found.classes, classes)
    batch_size = min(batch_size, model.fixed_batch or batch_size)
    batch = x[spread(len(x), batch_size)].to(model.device)
    batches = check_batches(model, batch, len(x) % batch_size or len(batch), found.randomized, found.holdable)
    logits = all_logits(model, x, batch_size)
    few = spread(len(x), SCALE_SAMPLES)
    checks = [*found.checks, batches, *check_classes(logits, y, classes)]
    if case.subject.scaled and model.foreign:
        checks += check_scale(model, x[few], y[few], logits[few], batch_size)
    if case.leak:
        checks.append(Check(name=TRAINING_SAMPLES, passed=False, detail=case.leak, remedy=leaks.REMEDY))
    for warning in (chance := list(chance_notes(logits, y))):
        warnings.warn(warning, stacklevel=2)
    return replace(
        found,
        batch_size=batch_size,
        at_chance=bool(chance),
        checks=checks,
        notes=[*chance, *class_notes(found.classes, classes), *tie_notes(logits, y, "clean")],
        ties=float(tied(logits).double().mean()),
    )


def attacked_ties(model: Adapter, found: Findings, worst: Tensor, y: Tensor) -> tuple[Ties, list[str]]:
    """The shares of ties for the record, and a note if a sample survives its worst input only by one."""
    logits = all_logits(model, worst, found.batch_size)
    matters = (tied(logits) & (logits.argmax(1) == y)).any()
    ties = Ties(clean=found.ties, attacked=float(tied(logits).double().mean()))
    return ties, list(tie_notes(logits, y, "attacked")) if matters else []


@torch.no_grad()
def _check_outputs(
    model: Adapter, x: Tensor, output: Tensor, repeatable: bool
) -> tuple[Check, Unsquash | None]:
    """The check, and the repair if the outputs are not logits."""
    probabilities = bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-2).all())
    with model.draw(0):
        before, after = last_squashing(model.deployed, x)
    # The squashing decides alone only if the output rises with it over all samples and classes.
    rises = output.flatten()[after.flatten().argsort()].diff() >= -1e-6 * output.abs().max()
    if repeatable and rises.all() and differ(before.float(), after.float()):
        repair, escalation = before_squashing, "Attacked the values before the model's last squashing."
    elif probabilities:
        repair, escalation = logarithm, "Attacked their logarithms."
    else:
        return Check(
            name="logits", passed=True, detail="The outputs are not probabilities, nor squashed."
        ), None
    detail = "The outputs are probabilities, not logits." if probabilities else "The outputs are squashed."
    remedy = "Return the logits, and leave softmax to the caller."
    check = Check(
        name="logits", passed=False, detail=detail, escalation=escalation, resolved=True, remedy=remedy
    )
    return check, repair


def _find_routes(
    model: Adapter, x: Tensor, y: Tensor, randomized: bool, repeatable: bool
) -> tuple[list[Route], float]:
    rule = DEFAULT_GRADIENT if model.spiking_layers().swapped else None
    gradients, dead = [], []
    for through in (False, True):
        target = Target(
            model, x, y, Threat("linf", 0), Access(Route(rule, through), int(randomized), held=True)
        )
        gradients.append(target.gradient(x, partial(margin, y=y)).gradient)
        dead.append(float(target.trace.dead_share().mean()))
    matters = differ(*gradients) if repeatable else dead[1] < dead[0]
    return [Route(rule), Route(rule, True)][: 1 + matters], dead[0]


def _check_layers(layers: SpikingLayers) -> Check:
    detail = f"Found {layers.found} spiking layers and swapped the backward pass of {layers.swapped}."
    if layers.swapped >= layers.found and not layers.unreached:
        return Check(name="spiking-layers", passed=True, detail=detail)
    where = f" Steps out of reach: {'; '.join(layers.unreached[:5])}." if layers.unreached else ""
    remedy = (
        "Name the step that takes the membrane with --spike, so that its backward pass can be swapped. If a whole "
        "neuron is one Function or is compiled, write its time loop in plain PyTorch."
    )
    return Check(name="spiking-layers", passed=False, detail=detail + where, remedy=remedy)
