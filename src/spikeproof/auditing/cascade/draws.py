"""Attacking a randomized model under each protocol, and with ever more draws per gradient."""

from dataclasses import replace

from spikeproof.attacks.spec import built_in
from spikeproof.attacks.threat import COUNTED
from spikeproof.auditing.cascade.state import MAIN_ATTACKS, Cascade
from spikeproof.auditing.checks.verdicts import AT_CHANCE
from spikeproof.auditing.running.scoring import with_interval
from spikeproof.records.audit import Check, DrawsPoint, Role

DRAWS_FACTOR, MOST_EXTRA_RUNGS = 4, 2
# The error from n draws falls about as 1/n, so after a drop this small about a third of it is left.
CONVERGED_DROP = 0.03
# The ladder takes only these survivors. The chance of the others is settled.
NEAR = 0.2


def run_protocols(cascade: Cascade) -> None:
    """PGD-20, as the CTRW paper runs it. One held draw gives both "known" and "redraw"."""
    norm = cascade.threat.norm
    spec = built_in(MAIN_ATTACKS[norm], steps=20) if norm in COUNTED else built_in("pgd20")
    everyone = cascade.worst.everyone
    if cascade.findings.holdable:
        held = cascade.run(replace(spec, protocol="redraw"), everyone, "literature")
        cascade.protocols["known"] = with_interval(held.known)
        cascade.protocols["redraw"] = with_interval(held.correct)
    fresh = cascade.run(replace(spec, protocol="fresh"), everyone, "protocol")
    cascade.protocols["fresh"] = with_interval(fresh.correct)


def climb_ladder(cascade: Cascade) -> Check:
    """The same attack with more and more draws. If it still gains at the top, later stages get more too."""
    rungs = [draws for draws in cascade.level.ladder if 2 * draws <= cascade.draws] + [cascade.draws]
    worst, points = cascade.worst, cascade.ladder
    standing = worst.survivors(NEAR)
    settled = float(worst.correct.index_fill(0, standing, 0).sum())

    def climb(draws: int, role: Role) -> None:
        """A sample that a lower rung made wrong on every draw stays counted as wrong."""
        nonlocal standing
        spec = replace(cascade.search(cascade.level.ladder_steps), draws=draws)
        correct = cascade.run(spec, standing, role).correct
        points.append(
            DrawsPoint(draws=draws, accuracy=(settled + float(correct.sum())) / len(worst.everyone))
        )
        standing = standing[correct > 0]

    for draws in rungs:
        climb(draws, "cascade")
    detail = _describe(points)
    if _converged(points):
        return Check(name="draws", passed=True, detail=detail)
    extra_rungs = 0 if cascade.findings.at_chance else MOST_EXTRA_RUNGS
    while not _converged(points) and len(points) < len(rungs) + extra_rungs:
        climb(DRAWS_FACTOR * points[-1].draws, "escalation")
    cascade.use_draws(points[-1].draws)
    return Check(
        name="draws",
        passed=False,
        detail=detail,
        escalation=f"Averaged over more draws. {_describe(points)}" if extra_rungs else AT_CHANCE,
        resolved=_converged(points),
        remedy=f"Run the audit again with --draws {DRAWS_FACTOR * points[-1].draws}.",
    )


def _converged(points: list[DrawsPoint]) -> bool:
    if points[-1].accuracy <= CONVERGED_DROP / 3:
        return True
    return len(points) > 1 and points[-2].accuracy - points[-1].accuracy <= CONVERGED_DROP


def _describe(points: list[DrawsPoint]) -> str:
    return (
        "Accuracy by draws per gradient: " + ", ".join(f"{p.accuracy:.1%} at {p.draws}" for p in points) + "."
    )
