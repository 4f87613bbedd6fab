"""What the audit does when a check shows that gradients mislead."""

from dataclasses import replace

from spikeproof.attacks.route import Method, Route
from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.auditing.cascade.levels import main_attack
from spikeproof.auditing.cascade.state import Cascade

ESTIMATED_STEPS, ESTIMATED_RIVALS = 20, 3


def fall_back(cascade: Cascade) -> None:
    """Answer the failures that nothing has answered yet with attacks that need no backward pass.

    Those attacks are weak, so they settle the doubt only by leaving no survivor.
    """
    unanswered = [check for check in cascade.checks if not (check.passed or check.escalation)]
    if not unanswered:
        return
    before = len(cascade.worst.sure_survivors())
    for spec in _without_gradients(cascade):
        cascade.run(replace(spec, default_draws=1), cascade.worst.sure_survivors(), "escalation")
    after = len(cascade.worst.sure_survivors())
    done = f"Attacks that need no gradient of the model broke {before - after} of {before} survivors."
    for check in unanswered:
        cascade.add_check(check.model_copy(update={"escalation": done, "resolved": not after}))


def _without_gradients(cascade: Cascade) -> list[AttackSpec]:
    estimate, queries = Route(Method.ESTIMATE), cascade.level.fallback_queries
    if cascade.threat.norm == "l0":
        return [built_in("sda", estimate, queries=queries), built_in("random", queries=queries)]
    rivals = range(min(cascade.findings.classes - 1, ESTIMATED_RIVALS + 1))
    return [
        *(replace(built_in("mi-fgsm"), source=source) for source in cascade.sources),
        *(
            built_in(main_attack(cascade.threat), estimate, steps=ESTIMATED_STEPS, toward=rank)
            for rank in rivals
        ),
        built_in("square", queries=queries),
    ]
