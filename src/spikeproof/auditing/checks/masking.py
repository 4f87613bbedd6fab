"""The five signs of masked gradients (Athalye et al., 2018; the STOD paper's Table 5), each one measured."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.attacks.threat import COUNTED, Threat
from spikeproof.auditing.cascade.levels import EVOLVE, MAIN
from spikeproof.auditing.cascade.probes import ruled_out, samples_to_rule_out
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks.verdicts import make_check, negligible, notable
from spikeproof.auditing.running.runner import Outcome
from spikeproof.records.audit import Check

BUDGET_SAMPLES, BUDGET_STEPS, BUDGET_FACTOR = 8, 10, 4
RANDOM_QUERIES, SPARSE_POPULATION = 50, 8
# Queries outdo the gradients on a sample if they add these shares of the gradients' gain and of its clean margin.
OF_THE_GAIN, OF_THE_MARGIN = 0.25, 0.05
# A probe goes on from these first queries only if they get this share of the gradients' gain.
FIRST_QUERIES, PACE = 200, 0.8
MASKED = "Gradients mislead on this model. Remove the step that hides them, or attack it with --source."


def check_single_step(cascade: Cascade) -> Check:
    """(1) One step must not do better than many."""
    (_, single), *others = cascade.outcomes
    iterative = cascade.worst.clean.correct.clone()
    for spec, outcome in others:
        if spec.follows_own_gradients:
            iterative = iterative.minimum(cascade.alone(outcome))
    # The cascade skipped the samples that one step broke, so the iterative attacks have yet to show it.
    unproven = (iterative - cascade.alone(single) > 0.5).nonzero()[:, 0]
    if len(unproven):
        again = cascade.run(replace(cascade.climb(30), remark="where fgsm won"), unproven, "probe")
        iterative = iterative.minimum(cascade.alone(again))
    one, many = float(cascade.alone(single).sum()), float(iterative.sum())
    detail = f"FGSM leaves {one:.0f} samples and the iterative attacks leave {many:.0f}."
    return make_check("single-step", many - one <= negligible(cascade), detail, MASKED)


def check_black_box(cascade: Cascade) -> Check:
    """(2) Queries and transfer must not break much that the gradient attacks left, nor come much nearer to it."""
    transferred = sum(outcome.fell for spec, outcome in cascade.outcomes if spec.source)
    name, title = ("evolve", "Evolution") if cascade.threat.norm == "l0" else ("square", "Square")
    settings: dict[str, Any] = {"population": SPARSE_POPULATION} if name == "evolve" else {}
    cut = 4 if cascade.findings.randomized else 1
    first, most = FIRST_QUERIES // cut, cascade.level.probe_queries // cut
    # The search's own queries go on while they break samples, so only their last run bears on the verdict.
    searched = [outcome.fell for spec, outcome in cascade.outcomes if spec.name == EVOLVE]
    fell, lines, before = sum(searched[-1:]), list[str](), cascade.worst.danger.clone()
    for queries in sorted({min(first, most), most}):
        probe, more, said = _probe(cascade, built_in(name, queries=queries, **settings), title)
        clean = cascade.worst.clean.danger[probe.rows]
        earlier, queried = before[probe.rows] - clean, probe.danger - clean
        fell, lines = fell + more, [*lines, said]
        # More queries would only repeat a longer search by queries.
        if searched or not (more or _keeps_pace(earlier, queried)):
            break
    if searched:
        lines.append(f"The last evolutionary search broke {searched[-1]}.")
    if any(spec.source for spec, _ in cascade.outcomes):
        lines.append(f"Transfer broke {transferred}.")
    nearer = 0 if cascade.findings.randomized else _outdone(clean, earlier, queried)
    if outdone := nearer > max(1, len(clean) / 2):
        lines.append(
            f"{title} came clearly nearer than the gradient attacks to breaking {nearer} of {len(clean)}."
        )
    passed = fell + transferred <= notable(cascade) and not outdone
    return make_check("black-box", passed, " ".join(lines), MASKED)


def _keeps_pace(earlier: Tensor, queried: Tensor) -> bool:
    """Whether more queries might outdo the gradients' gains: they are close on most samples, or ahead on a tenth."""
    close, ahead = int((queried >= PACE * earlier).sum()), int((queried > earlier).sum())
    return close > len(queried) / 2 or ahead > max(1, len(queried) / 10)


def _outdone(clean: Tensor, earlier: Tensor, queried: Tensor) -> int:
    """On how many samples the queries raised the loss clearly above the earlier attacks'.

    Queries are too weak to break most of what a misleading gradient leaves, but their loss gives it away.
    """
    needed = (OF_THE_GAIN * earlier).maximum(OF_THE_MARGIN * clean.abs())
    return int((queried - earlier > needed).sum())


def check_random_sampling(cascade: Cascade) -> Check:
    """(5) Random inputs must not break what the gradient attacks left."""
    _, fell, detail = _probe(cascade, built_in("random", queries=RANDOM_QUERIES), "Random sampling")
    return make_check("random-sampling", fell <= negligible(cascade), detail, MASKED)


def check_larger_budget(cascade: Cascade) -> Check:
    """(3) The same attack must get further with a larger ε."""
    threat = cascade.threat
    larger = replace(threat, eps=max(BUDGET_FACTOR * threat.eps, _whole_range(cascade, threat.norm).eps / 16))
    spec = cascade.climb(BUDGET_STEPS)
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
    attack = "sa-pgd" if cascade.threat.norm in COUNTED else MAIN
    climb = partial(cascade.own_attack, attack, cascade.routes[0])
    outcome = _trial(cascade, climb(steps=BUDGET_STEPS), threat)
    left = outcome.rows[outcome.correct > 0.5]
    for toward in range(min(cascade.findings.classes, 4)):
        again = _trial(cascade, climb(steps=50, toward=toward), threat, left)
        left = left[again.correct > 0.5]
    broken = len(outcome.rows) - len(left)
    detail = f"With no bound but the input range, the attack breaks {broken} of {len(outcome.rows)} samples."
    remedy = f"Check that the model does not give one class for nearly any input. Otherwise: {MASKED}"
    return make_check("unbounded", not len(left), detail, remedy)


def _probe(cascade: Cascade, spec: AttackSpec, title: str) -> tuple[Outcome, int, str]:
    """Attack some survivors, and if any falls, the rest. Gives the first outcome, and the number that fell in all."""
    worst, spec, level = cascade.worst, replace(spec, default_draws=2), cascade.level
    everyone = worst.sure_survivors()
    tried = worst.some(everyone, samples_to_rule_out(level.probe_share))
    first = cascade.run(spec, tried, "probe")
    said = f"{title}, with {spec.settings['queries']} queries, broke"
    if not first.fell:
        return first, 0, f"{said} 0 of {len(tried)} survivors.{ruled_out(len(tried), len(everyone))}"
    fell = first.fell + cascade.run(spec, everyone[~torch.isin(everyone, tried)], "escalation").fell
    return first, fell, f"{said} {fell} of {len(everyone)} survivors."


def _trial(cascade: Cascade, spec: AttackSpec, threat: Threat, rows: Tensor | None = None) -> Outcome:
    """An attack under another budget. It starts at the clean input, so that only the gradient gets credit."""
    worst = cascade.worst
    if rows is None:
        rows = worst.sure_survivors(BUDGET_SAMPLES)
        rows = rows if len(rows) else worst.some((worst.clean.correct > 0.5).nonzero()[:, 0], BUDGET_SAMPLES)
    return cascade.run_aside(replace(spec, start="clean"), rows, threat)


def _whole_range(cascade: Cascade, norm: str) -> Threat:
    x, threat = cascade.samples.x, cascade.threat
    high = threat.high if math.isfinite(threat.high) else max(float(x.max()), threat.low + 1, 1.0)
    span = high - (threat.low if math.isfinite(threat.low) else min(float(x.min()), high - 1))
    eps = {"linf": span, "l2": span * math.sqrt(x[0].numel()), "l0": 16, "shift": 16}[norm]
    return replace(threat.whole_range(), norm=norm, eps=eps)
