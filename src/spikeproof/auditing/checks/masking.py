"""The five signs of masked gradients (Athalye et al., 2018; the STOD paper's Table 5), each one measured."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks.verdicts import make_check, negligible, notable
from spikeproof.auditing.running.runner import Outcome
from spikeproof.records.audit import Check

BUDGET_SAMPLES, BUDGET_STEPS, BUDGET_FACTOR = 8, 10, 4
RANDOM_QUERIES = 50
# A survivor falls by chance now and then where the loss is rough, as it is with spikes.
NEAR = 0.3
# Queries outdo the gradients on a sample if they add these shares of the gradients' gain and of its clean margin.
OF_THE_GAIN, OF_THE_MARGIN = 0.25, 0.05
# A frugal level goes on from these first queries only if they get this share of the gradients' gain.
FIRST_QUERIES, PACE = 200, 0.8
MASKED = "Gradients mislead on this model. Remove the step that hides them, or attack it with --source."


def check_single_step(cascade: Cascade) -> Check:
    """(1) One step must not do better than many."""
    (_, single), *others = cascade.history
    iterative = cascade.worst.clean.correct.clone()
    for spec, outcome in others:
        if spec.follows_own_gradients:
            iterative = iterative.minimum(cascade.alone(outcome))
    # The cascade skipped the samples that one step broke, so the iterative attacks have yet to show it.
    unproven = (iterative - cascade.alone(single) > 0.5).nonzero()[:, 0]
    if len(unproven):
        again = cascade.run(replace(cascade.climb(30), title="sa-pgd where fgsm won"), unproven, "probe")
        iterative = iterative.minimum(cascade.alone(again))
    one, many = float(cascade.alone(single).sum()), float(iterative.sum())
    detail = f"FGSM leaves {one:.0f} samples and the iterative attacks leave {many:.0f}."
    return make_check("single-step", many - one <= negligible(cascade), detail, MASKED)


def check_black_box(cascade: Cascade) -> Check:
    """(2) Queries and transfer must not break much that the gradient attacks left, nor come much nearer to it."""
    transferred = sum(outcome.fell for spec, outcome in cascade.history if spec.source)
    cut = 4 if cascade.findings.randomized else 1
    first, queries = FIRST_QUERIES // cut, cascade.level.probe_queries // cut
    fell, detail, before = 0, "", cascade.worst.danger.clone()
    if cascade.level.frugal and queries > first:
        fell, detail = _probe(cascade, built_in("square", queries=first), "Square")
    if not detail or fell or _keeps_pace(*_gains(cascade, before)):
        more, said = _probe(cascade, built_in("square", queries=queries), "Square")
        fell, detail = fell + more, f"{detail} {said}".strip()
    if any(spec.source for spec, _ in cascade.history):
        detail += f" Transfer broke {transferred}."
    nearer, probed = (0, 0) if cascade.findings.randomized else _outdone(*_gains(cascade, before))
    if outdone := nearer > max(1, probed / 2):
        detail += f" Square came clearly nearer than the gradient attacks to breaking {nearer} of {probed}."
    return make_check("black-box", fell + transferred <= notable(cascade) and not outdone, detail, MASKED)


def _gains(cascade: Cascade, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For the samples of Square's last probe: the clean danger, and what the attacks `before` and Square added."""
    probes = [
        entry.outcome for entry in cascade.entries if (entry.spec.name, entry.role) == ("square", "probe")
    ]
    if not probes:
        return before[:0], before[:0], before[:0]
    clean = cascade.worst.clean.danger[probes[-1].rows]
    return clean, before[probes[-1].rows] - clean, probes[-1].danger - clean


def _keeps_pace(_: Tensor, earlier: Tensor, square: Tensor) -> bool:
    """Whether more queries might outdo the gradients: Square is close on most samples, or ahead on two."""
    return int((square >= PACE * earlier).sum()) > len(square) / 2 or int((square > earlier).sum()) > 1


def _outdone(clean: Tensor, earlier: Tensor, square: Tensor) -> tuple[int, int]:
    """On how many of the samples that it probed Square raised the loss clearly above the earlier attacks'.

    Queries are too weak to break most of what a misleading gradient leaves, but their loss gives it away.
    """
    needed = (OF_THE_GAIN * earlier).maximum(OF_THE_MARGIN * clean.abs())
    return int((square - earlier > needed).sum()), len(square)


def check_random_sampling(cascade: Cascade) -> Check:
    """(5) Random inputs must not break what the gradient attacks left."""
    fell, detail = _probe(cascade, built_in("random", queries=RANDOM_QUERIES), "Random sampling")
    return make_check("random-sampling", fell <= negligible(cascade), detail, MASKED)


def check_larger_budget(cascade: Cascade) -> Check:
    """(3) The same attack must get further with a larger ε."""
    threat = cascade.threat
    larger = replace(threat, eps=max(BUDGET_FACTOR * threat.eps, _whole_range(cascade, threat.norm).eps / 16))
    spec = cascade.short_attack(BUDGET_STEPS)
    small, large = (_trial(cascade, spec, budget) for budget in (threat, larger))
    passed = (
        large.correct.sum() < small.correct.sum().clamp_min(0.5) or large.danger.sum() > small.danger.sum()
    )
    detail = (
        f"Of {len(small.rows)} samples, a short attack leaves {small.correct.sum():.0f} at ε = {threat.eps:.3g} "
        f"and {large.correct.sum():.0f} at {larger.eps:.3g}; its loss {'rises' if passed else 'does not rise'}."
    )
    return make_check("larger-budget", bool(passed) or not len(small.rows), detail, MASKED)


def check_unbounded(cascade: Cascade) -> Check:
    """(4) With the whole input range to move in, the attack must break every sample."""
    threat = _whole_range(cascade, "linf")
    outcome = _trial(cascade, cascade.climb(BUDGET_STEPS, threat), threat)
    left = outcome.rows[outcome.correct > 0.5]
    for toward in range(min(cascade.findings.classes, 4)):
        again = _trial(cascade, cascade.climb(50, threat, toward=toward), threat, left)
        left = left[again.correct > 0.5]
    broken = len(outcome.rows) - len(left)
    detail = f"With no bound but the input range, the attack breaks {broken} of {len(outcome.rows)} samples."
    remedy = f"Check that the model does not give one class for nearly any input. Otherwise: {MASKED}"
    return make_check("unbounded", not len(left), detail, remedy)


def _probe(cascade: Cascade, spec: AttackSpec, title: str) -> tuple[int, str]:
    """Attack a few survivors; if any fall, those near to falling; and if many do, the rest."""
    worst, spec = cascade.worst, replace(spec, default_draws=2)
    tried = worst.sure_survivors(cascade.level.probe_samples)
    fell = first = cascade.run(spec, tried, "probe").fell
    if first and not cascade.findings.randomized:
        rows = worst.survivors(NEAR)
        rows = rows[~torch.isin(rows, tried)]
        fell, tried = fell + cascade.run(spec, rows, "escalation").fell, torch.cat([tried, rows])
    if first > 1 or fell > negligible(cascade):
        rows = worst.sure_survivors()
        rows = rows[~torch.isin(rows, tried)]
        fell, tried = fell + cascade.run(spec, rows, "escalation").fell, torch.cat([tried, rows])
    return fell, f"{title}, with {spec.settings['queries']} queries, broke {fell} of {len(tried)} survivors."


def _trial(cascade: Cascade, spec: AttackSpec, threat: Threat, rows: Tensor | None = None) -> Outcome:
    """An attack under another budget. It starts at the clean input, so that only the gradient gets credit."""
    worst = cascade.worst
    if rows is None:
        rows = worst.sure_survivors(BUDGET_SAMPLES)
        rows = rows if len(rows) else worst.some((worst.clean.correct > 0.5).nonzero()[:, 0], BUDGET_SAMPLES)
    spec = spec if threat.norm == "l0" else replace(spec, start="clean")
    return cascade.run_aside(spec, rows, threat)


def _whole_range(cascade: Cascade, norm: str) -> Threat:
    x, threat = cascade.samples.x, cascade.threat
    high = threat.high if math.isfinite(threat.high) else max(float(x.max()), threat.low + 1, 1.0)
    span = high - (threat.low if math.isfinite(threat.low) else min(float(x.min()), high - 1))
    eps = {"linf": span, "l2": span * math.sqrt(x[0].numel()), "l0": 16, "shift": 16}[norm]
    return replace(threat.whole_range(), norm=norm, eps=eps)
