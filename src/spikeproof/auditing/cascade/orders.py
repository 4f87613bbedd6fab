"""The stages that only a model which runs event by event has."""

from spikeproof.attacks.catalog import Attack
from spikeproof.attacks.spec import AttackSpec
from spikeproof.auditing.cascade.probes import ruled_out, samples_to_rule_out
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks.verdicts import make_check
from spikeproof.graph.chip.network import ChipNetwork
from spikeproof.records.audit import Check

RANDOM_ORDERS = 20
# It proposes the clean input, and scoring then searches for the worst order, as it does for every proposal.
REORDER = AttackSpec("reorder", Attack(lambda target, x, y, threat: x, ("shift",), queries=True))


def reorder(cascade: Cascade) -> None:
    cascade.run(REORDER, cascade.worst.everyone, "named")


def check_random_orders(cascade: Cascade) -> Check:
    network, everyone = cascade.model.model, cascade.worst.survivors()
    assert isinstance(network, ChipNetwork)
    rows = cascade.worst.some(everyone, samples_to_rule_out(cascade.level.probe_share))
    x, y = cascade.samples.x[rows], cascade.samples.y[rows]
    fell = sum(
        bool((network.in_random_orders(one, RANDOM_ORDERS).argmax(1) != label).any())
        for one, label in zip(x, y, strict=True)
    )
    detail = f"{RANDOM_ORDERS} random orders broke {fell} of {len(rows)} survivors."
    detail += "" if fell else ruled_out(len(rows), len(everyone))
    return make_check(
        "random-orders",
        not fell,
        detail,
        "The search misses orders that chance finds. Rely on the certificate.",
    )
