"""What runs at one ε, in order: named attacks, the literature's, the proof, the level's attacks, and the checks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.auditing.cascade import certificates, draws, listing, orders, tuning
from spikeproof.auditing.cascade.levels import Stage
from spikeproof.auditing.cascade.stages import run_stage
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks import convergence, fallback, masking
from spikeproof.auditing.setup.case import Plan
from spikeproof.records.audit import Check, Role

LITERATURE = ("fgsm", "pgd7")


Task = Callable[[Cascade], object]


def literature(plan: Plan) -> list[AttackSpec]:
    """The attacks of the papers' tables: with the model's own gradient and, if it is randomized, on one draw."""
    specs = [replace(built_in(name), protocol="redraw") for name in LITERATURE if plan.level]
    return [spec for spec in specs if plan.options.norm in spec.attack.norms]


def schedule(plan: Plan, cascade: Cascade, earlier: Cascade | None) -> Iterator[Task]:
    """`earlier` is the cascade at the ε before."""
    level, randomized = cascade.level, cascade.findings.randomized
    if cascade.model.reorders:
        yield orders.reorder
    first: dict[Role, Sequence[AttackSpec]] = {"named": plan.named, "literature": literature(plan)}
    for role, specs in first.items():
        for spec in specs:
            yield partial(Cascade.run, spec=spec, rows=cascade.worst.everyone, role=role)
    yield partial(certificates.take_out_certified, earlier=earlier)
    if cascade.model.reorders and not cascade.threat.eps:
        yield _checking(orders.check_random_orders)
        return
    if not plan.level:
        yield _checking(convergence.check_named_attacks)
        return
    yield listing.try_every_input
    yield tuning.tune
    if randomized:
        yield from _stages(level.random_stages)
        yield draws.run_protocols
        yield _checking(draws.climb_ladder)
        yield from _stages(level.late_random_stages)
    else:
        yield from _stages(level.stages[:1])
        yield tuning.tune_again
        yield from _stages(level.stages[1:])
    yield _checking(convergence.check_gradients)
    if not randomized:
        yield _checking(convergence.check_far_survivors)
        yield _checking(convergence.check_convergence)
    yield _checking(masking.check_larger_budget)
    yield _checking(masking.check_unbounded)
    yield _checking(masking.check_random_sampling)
    if literature(plan):
        yield _checking(masking.check_single_step)
    yield _checking(masking.check_black_box)
    yield fallback.fall_back
    if cascade.model.reorders:
        yield _checking(orders.check_random_orders)


def _stages(stages: Sequence[Stage]) -> list[Task]:
    return [partial(run_stage, stage=stage) for stage in stages]


def _checking(check: Callable[[Cascade], Check]) -> Task:
    return lambda cascade: cascade.add_check(check(cascade))
