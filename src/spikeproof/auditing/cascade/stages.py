"""Running a level's stages: which attack each means on this model, and which survivors it takes."""

from dataclasses import replace

import torch

from spikeproof.attacks.breed import FAMILY, STEPS
from spikeproof.attacks.route import Route
from spikeproof.attacks.spec import AttackSpec
from spikeproof.attacks.threat import COUNTED, FLOAT_SLACK
from spikeproof.auditing.cascade.levels import BREED, EVOLVE, RACE, SMALL, SOLVE, Stage, Tuned
from spikeproof.auditing.cascade.probes import samples_to_rule_out
from spikeproof.auditing.cascade.state import Cascade, FarTrial
from spikeproof.auditing.cascade.tuning import FIRST_SURROGATE
from spikeproof.auditing.running.runner import Outcome
from spikeproof.nn.gradients import ARCTAN, ASSG

SHARPENING = {Tuned.BEST: 1.0, Tuned.SHARPER: 1.3, Tuned.SOFTER: 1 / 1.3, Tuned.SHARPEST: 3.0}
GRADIENT_WORK = 2.5  # In forward passes.
# A population that could not have this many rounds or queries is left out.
SHORTEST = {"rounds": 2, "queries": 640}
# A contending run has about this share of all steps so far, so with an equal gradient it leads about as often.
FAIR_SHARE = 1 / 3


def run_stage(cascade: Cascade, stage: Stage) -> None:
    if not (spec := _spec_of(cascade, stage)):
        return
    worst = cascade.worst
    for _ in range(1 + stage.again):
        near, everyone = worst.survivors(stage.near), worst.survivors()
        far = everyone[~torch.isin(everyone, near)] if stage.checked else near[:0]
        controls = worst.some(far, samples_to_rule_out(cascade.level.far_share))
        outcome = cascade.run(spec, torch.cat([near, controls]), "cascade")
        if len(controls):
            fell = int((outcome.correct[len(near) :] == 0).sum())
            rest = far[~torch.isin(far, controls)] if fell else far[:0]
            more = cascade.run(spec, rest, "escalation").fell
            cascade.far_trials.append(FarTrial(len(far), len(controls), fell, more))
        if stage.if_better and _outdoes(outcome):
            cascade.routes = (spec.route, *cascade.routes[1:])
            run_stage(cascade, stage.if_better)
        if not outcome.fell:
            return


def _outdoes(outcome: Outcome) -> bool:
    """Whether a run got further than all before it on more than its fair share of the samples."""
    further = outcome.danger > outcome.danger_before + FLOAT_SLACK
    return int(further.sum()) > FAIR_SHARE * len(further)


def _spec_of(cascade: Cascade, stage: Stage) -> AttackSpec | None:
    """None for a stage that does not apply to this model."""
    findings, interior = cascade.findings, cascade.interior
    route = Route(findings.routes[0].gradient) if stage.source else _route_of(cascade, stage)
    discrete = cascade.threat.norm in COUNTED or bool(interior.encoder)
    kinds = {None: True, "spikeless": not findings.layers.swapped, "large": interior.work >= SMALL}
    suited = (kinds | {"discrete": discrete, "continuous": not discrete, "driven": bool(interior.driven)})[
        stage.only
    ]
    if route is None or not suited or (stage.source and stage.source not in cascade.sources):
        return None
    # One stage keeps to the plain gradient, in case what was made of the model's inside misleads.
    plain = bool(stage.source) or stage.gradient not in (*SHARPENING, Tuned.FIXED, Tuned.OTHER_RESET)
    spec = cascade.own_attack(stage.attack, route, plain, **stage.settings)
    if cascade.threat.norm not in spec.attack.norms:
        return None
    draws = stage.draws
    if draws and stage.attack == RACE:
        draws = max(draws, draws * cascade.draws // cascade.level.ladder[-1])
    crowd = cascade.crowd if stage.attack in (BREED, EVOLVE, SOLVE) else None
    spec = replace(spec, source=stage.source, draws=draws, batch_size=crowd)
    spec = replace(spec, start="worst", remark="from the worst so far") if stage.warm else spec
    return _afforded(cascade, spec) if stage.attack in (BREED, EVOLVE) else spec


def _afforded(cascade: Cascade, spec: AttackSpec) -> AttackSpec | None:
    """A population, cut to the work that the level allows."""
    passes = cascade.level.population_work / cascade.interior.work
    key, each = (
        ("rounds", GRADIENT_WORK * STEPS * FAMILY * spec.settings["families"])
        if spec.name == BREED
        else ("queries", 1)
    )
    length = min(spec.settings[key], int(passes / each))
    if length < SHORTEST[key]:
        return None
    return replace(spec, settings={**spec.settings, key: length})


def _route_of(cascade: Cascade, stage: Stage) -> Route | None:
    best, wanted, spiking = cascade.routes[0], stage.gradient, cascade.findings.layers.swapped
    if stage.attack == BREED and spiking:  # Its runs sharpen an arctan.
        return next(
            (route for route in cascade.routes if route.rule is ARCTAN),
            best._replace(gradient=FIRST_SURROGATE),
        )
    if wanted is Tuned.FIXED:
        return min(cascade.routes[:2], key=lambda route: route.rule is ASSG)
    if wanted is Tuned.SECOND:
        return cascade.routes[1] if len(cascade.routes) > 1 else None
    if wanted is Tuned.OTHER_RESET:
        choice = spiking and cascade.model.may_detach_resets()
        return best._replace(detach_reset=not best.detach_reset) if choice else None
    if wanted is Tuned.SHARPEST and not spiking:
        return None
    if isinstance(wanted, Tuned):
        return best.sharpened(SHARPENING[wanted])
    route = best._replace(gradient=wanted)
    usable = spiking and route != best
    return route if usable and not cascade.model.refusal_of(route.spike_gradient) else None
