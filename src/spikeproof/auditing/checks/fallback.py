"""What the audit does when a check shows that gradients mislead."""

from dataclasses import replace

from spikeproof.attacks.route import Method, Route
from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.auditing.cascade.state import MAIN_ATTACKS, Cascade
from spikeproof.auditing.checks.verdicts import AT_CHANCE

ESTIMATED_STEPS, ESTIMATED_RIVALS = 20, 3


def fall_back(cascade: Cascade) -> None:
    """Answer the failures that nothing has answered yet with attacks that need no backward pass.

    Those attacks are weak, so they settle the doubt only by leaving no survivor.
    """
    unanswered = [check for check in cascade.checks if not (check.passed or check.escalation)]
    if not unanswered:
        return
    before = len(cascade.worst.sure_survivors())
    if cascade.findings.at_chance:
        after, done = before, AT_CHANCE
    else:
        first, further = _without_gradients(cascade)
        # The further attacks are the first once more, toward each class. They do no good where it did none.
        if _run(cascade, first):
            _run(cascade, further)
        after = len(cascade.worst.sure_survivors())
        done = f"Attacks that need no gradient of the model broke {before - after} of {before} survivors."
    for check in unanswered:
        cascade.add_check(check.model_copy(update={"escalation": done, "resolved": not after}))


def _run(cascade: Cascade, specs: list[AttackSpec]) -> int:
    """The number of samples that fell."""
    survivors = cascade.worst.sure_survivors
    return sum(cascade.run(replace(spec, default_draws=1), survivors(), "escalation").fell for spec in specs)


def _without_gradients(cascade: Cascade) -> tuple[list[AttackSpec], list[AttackSpec]]:
    estimate, queries = Route(Method.ESTIMATE), cascade.level.fallback_queries
    if cascade.threat.norm == "l0":
        return [built_in("sda", estimate, queries=queries), built_in("evolve", queries=queries)], []
    untargeted, *targeted = (
        built_in(MAIN_ATTACKS[cascade.threat.norm], estimate, steps=ESTIMATED_STEPS, toward=rank)
        for rank in range(min(cascade.findings.classes - 1, ESTIMATED_RIVALS + 1))
    )
    transfer = [replace(built_in("mi-fgsm"), source=source) for source in cascade.sources]
    transfer = [spec for spec in transfer if cascade.threat.norm in spec.attack.norms]
    return [*transfer, untargeted, built_in("square", queries=queries)], targeted
