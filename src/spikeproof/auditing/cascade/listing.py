"""Settling a sample by trying every input that the threat allows, where that is cheap. It is attack and proof."""

from dataclasses import replace

from spikeproof import progress
from spikeproof.attacks.catalog import Attack
from spikeproof.attacks.exhaust import exhaust, few_enough, is_complete
from spikeproof.attacks.spec import AttackSpec
from spikeproof.attacks.threat import COUNTED
from spikeproof.auditing.cascade.certificates import NEEDED_CHECKS
from spikeproof.auditing.cascade.state import Cascade

EVERY_INPUT = AttackSpec("every allowed input", Attack(exhaust, tuple(COUNTED), queries=True), untouched=True)


def try_every_input(cascade: Cascade) -> None:
    findings, threat, rows = cascade.findings, cascade.threat, cascade.worst.survivors()
    if findings.randomized or cascade.model.reorders or threat.norm not in COUNTED:
        return
    rows = rows[
        few_enough(cascade.samples.x[rows], threat, cascade.level.listing_work / cascade.interior.work)
    ]
    outcome = cascade.run(replace(EVERY_INPUT, batch_size=cascade.crowd), rows, "cascade")
    steady = all(check.passed for check in findings.checks if check.name in NEEDED_CHECKS)
    if len(rows) and steady and is_complete(threat):
        cascade.use_listing(proved := rows[outcome.exhausted & (outcome.correct == 1)])
        progress.say(f"  certified {len(proved)} by trying every input")
        cascade.notes.append(
            f"At ε = {threat.eps:g}, {len(proved)} samples are certified because the model itself got every allowed "
            "input right."
        )
