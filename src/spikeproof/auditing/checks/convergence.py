"""Checks on the gradient attacks' own runs: whether they had gradients, and whether they went on long enough."""

from dataclasses import replace

import torch
from torch import Tensor

from spikeproof.auditing.cascade.levels import RACE
from spikeproof.auditing.cascade.probes import ruled_out
from spikeproof.auditing.cascade.state import MAIN_ATTACKS, Cascade
from spikeproof.auditing.checks.verdicts import make_check, negligible
from spikeproof.records.audit import Check

MORE_STEPS = (100, 400, 1000)
# An attack stops when a sample falls, so more steps may reach further than they were seen to.
REACH = 1.5
DEAD = 0.5
HINT_SAMPLES = 16


def check_gradients(cascade: Cascade) -> Check:
    """Zero or non-finite gradients, counted at every step of every attack."""
    findings, worst = cascade.findings, cascade.worst
    dead = torch.full_like(worst.clean.correct, torch.inf)
    for spec, outcome in cascade.outcomes:
        if spec.follows_own_gradients:
            dead[outcome.rows] = dead[outcome.rows].minimum(outcome.dead_share)
    rows = worst.sure_survivors()
    stuck = int((dead[rows].nan_to_num(posinf=0) > DEAD).sum())
    detail = (
        f"The gradient is zero or not finite at {findings.dead_share:.0%} of the clean inputs tried, "
        f"and at most steps of every attack for {stuck} of {len(rows)} survivors."
    )
    remedy = "Look for rounding, detach(), no_grad or NaN between input and logits, or attack with --source."
    if stuck > min(negligible(cascade), len(rows) / 2):
        return make_check("gradients", False, detail, remedy)
    if findings.dead_share <= DEAD:
        return Check(name="gradients", passed=True, detail=detail)
    escalation = f"Took gradients by another route ({cascade.routes[0]}) or from random starts."
    return Check(
        name="gradients", passed=False, detail=detail, escalation=escalation, resolved=True, remedy=remedy
    )


def check_far_survivors(cascade: Cascade) -> Check:
    """The long runs take only the survivors that look near to falling, and a few others to test that judgement."""
    name, trials = "far-survivors", cascade.far_trials
    if not trials:
        return Check(name=name, passed=True, detail="No survivor looked too far from falling for a long run.")
    far, tried, fell, _ = max(reversed(trials), key=lambda trial: trial.fell)
    detail = (
        f"A long run also took {tried} of the {far} survivors that looked far from falling, and broke {fell}."
    )
    if not fell:
        return Check(name=name, passed=True, detail=detail + ruled_out(tried, far))
    escalation = (
        f"Gave the run to all the others too, and it broke {sum(trial.more for trial in trials)} more."
    )
    return Check(name=name, passed=False, detail=detail, escalation=escalation, resolved=True)


def check_convergence(cascade: Cascade) -> Check:
    """Give more steps to the survivors whose loss was still rising, until few more of them fall."""
    lines: list[str] = []
    for steps in MORE_STEPS:
        spec = replace(cascade.search(steps), start="worst", remark="for a rising loss")
        rising = _rising(cascade)
        fell = cascade.run(spec, rising, "escalation" if lines else "probe").fell
        lines.append(
            f"The loss of {len(rising)} survivors might still rise enough; {steps} more steps broke {fell}."
        )
        if settled := fell <= negligible(cascade):
            break
    if len(lines) == 1:
        return Check(name="convergence", passed=True, detail=lines[0])
    remedy = f"Run the thorough level, or add --attacks '{MAIN_ATTACKS[cascade.threat.norm]}(steps=5000)'."
    escalation = " ".join(lines[1:])
    return Check(
        name="convergence",
        passed=False,
        detail=lines[0],
        escalation=escalation,
        resolved=settled,
        remedy=remedy,
    )


def check_named_attacks(cascade: Cascade) -> Check:
    """Attacks that the user chose never stand for an audit. A short, strong one hints at what they missed."""
    rows, spec = cascade.worst.sure_survivors(HINT_SAMPLES), cascade.climb(30)
    fell = cascade.run_aside(spec, rows, cascade.threat).fell
    detail = f"Only the named attacks count. Of {len(rows)} of their survivors, {spec.label} broke {fell}."
    return make_check(
        "named-attacks",
        not len(cascade.worst.survivors()),
        detail,
        "Add --level standard for a figure to rely on.",
    )


def _rising(cascade: Cascade) -> Tensor:
    """The survivors that would fall if their loss rose by as much again as it did lately.

    For a sample whose last run started from its worst input, that rise is the whole gain of that run. For
    any other it is the gain in the last quarter of its last untargeted run. It is then taken to be at least
    the widest margin that such a continued run has closed for another sample, times `REACH`.
    """
    worst = cascade.worst
    gain, continued = torch.zeros_like(worst.danger), torch.zeros_like(worst.danger, dtype=torch.bool)
    widest_fall = 0.0
    for spec, outcome in cascade.outcomes:
        if spec.start == "worst":
            gain[outcome.rows], continued[outcome.rows] = outcome.danger - outcome.danger_before, True
            widest_fall = max([widest_fall, *(-outcome.danger_before[outcome.correct == 0]).tolist()])
        elif spec.name in (RACE, MAIN_ATTACKS[cascade.threat.norm]) and not (
            spec.source or spec.settings.get("toward")
        ):
            gain[outcome.rows] = outcome.late_gain
    gain = torch.where(continued, gain, gain.clamp_min(REACH * widest_fall))
    rows = worst.sure_survivors()
    return rows[(worst.danger + gain > 0)[rows]]
