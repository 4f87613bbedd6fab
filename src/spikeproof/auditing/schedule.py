"""What runs at one ε, in order: named attacks, the literature's, the level's own, and the checks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.auditing.cascade import draws, tuning
from spikeproof.auditing.cascade.levels import Stage
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks import convergence, fallback, masking
from spikeproof.auditing.setup.case import Plan
from spikeproof.records.audit import Check

LITERATURE = ("fgsm", "pgd7")

Task = Callable[[Cascade], object]


def literature(plan: Plan) -> list[AttackSpec]:
    """The attacks of the papers' tables: with the model's own gradient and, if it is randomized, on one draw."""
    specs = [replace(built_in(name), protocol="redraw") for name in LITERATURE if plan.level]
    return [spec for spec in specs if plan.options.norm in spec.attack.norms]


def schedule(plan: Plan, cascade: Cascade) -> Iterator[Task]:
    everyone, level = cascade.worst.everyone, cascade.level
    for spec in plan.named:
        yield partial(Cascade.run, spec=spec, rows=everyone, role="named")
    for spec in literature(plan):
        yield partial(Cascade.run, spec=spec, rows=everyone, role="literature")
    if not plan.level:
        yield _checking(convergence.check_named_attacks)
        return
    sparse = cascade.threat.norm == "l0"
    if sparse:
        yield tuning.use_sparse_routes
        yield from _stages(level.sparse_stages)
    elif cascade.findings.randomized:
        yield from (draws.run_protocols, tuning.tune, _checking(draws.climb_ladder))
        yield from _stages(level.random_stages)
    else:
        yield from (tuning.tune, *_stages(level.stages), tuning.refine, *_stages(level.long_stages))
    yield _checking(convergence.check_gradients)
    if not (sparse or cascade.findings.randomized):
        yield _checking(convergence.check_convergence)
    yield from map(
        _checking, (masking.check_larger_budget, masking.check_unbounded, masking.check_random_sampling)
    )
    if not sparse:
        yield from map(_checking, (masking.check_single_step, masking.check_black_box))
    yield fallback.fall_back


def _stages(stages: Sequence[Stage]) -> list[Task]:
    return [partial(Cascade.run_stage, stage=stage) for stage in stages]


def _checking(check: Callable[[Cascade], Check]) -> Task:
    return lambda cascade: cascade.add_check(check(cascade))
