"""What runs at one ε, in order: named attacks, the literature's, the proof, the level's attacks, and the checks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import NamedTuple

from spikeproof.attacks.spec import AttackSpec, built_in
from spikeproof.auditing.cascade import certificates, draws, tuning
from spikeproof.auditing.cascade.levels import RACE, Stage
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks import convergence, fallback, masking
from spikeproof.auditing.running.pace import GRADIENT_WORK, work_of
from spikeproof.auditing.setup.case import Plan
from spikeproof.records.audit import Check, Role

LITERATURE = ("fgsm", "pgd7")


class Task(NamedTuple):
    """The other fields serve only to estimate the time that is left."""

    run: Callable[[Cascade], object]
    passes: float = 0  # The work for each sample, in forward passes.
    near: float | None = None  # It takes only the survivors that are this near to falling.
    most: int | None = None  # Samples.
    everyone: bool = False  # It also takes the samples that have fallen.

    def work(self, cascade: Cascade) -> float:
        count = len(cascade.worst.everyone if self.everyone else cascade.worst.survivors(self.near))
        return self.passes * work_of(min(count, self.most or count), cascade.findings.batch_size)


def literature(plan: Plan) -> list[AttackSpec]:
    """The attacks of the papers' tables: with the model's own gradient and, if it is randomized, on one draw."""
    specs = [replace(built_in(name), protocol="redraw") for name in LITERATURE if plan.level]
    return [spec for spec in specs if plan.options.norm in spec.attack.norms]


def schedule(plan: Plan, cascade: Cascade, earlier: Cascade | None) -> Iterator[Task]:
    """`earlier` is the cascade at the ε before."""
    level, sparse, randomized = cascade.level, cascade.threat.norm == "l0", cascade.findings.randomized
    step = GRADIENT_WORK * max(cascade.draws, 1)
    first: dict[Role, Sequence[AttackSpec]] = {"named": plan.named, "literature": literature(plan)}
    for role, specs in first.items():
        for spec in specs:
            run = partial(Cascade.run, spec=spec, rows=cascade.worst.everyone, role=role)
            yield Task(run, _passes(spec, cascade), everyone=True)
    yield Task(partial(certificates.take_out_certified, earlier=earlier))
    if not plan.level:
        yield Task(_checking(convergence.check_named_attacks), 30 * step, most=convergence.HINT_SAMPLES)
        return
    trial = GRADIENT_WORK * level.tuning_steps * bool(cascade.findings.layers.swapped)
    tune = Task(tuning.tune, trial * (6 + len(level.tuning_gradients)), most=level.tuning_samples)
    if sparse:
        yield Task(tuning.use_sparse_routes)
        yield from _stages(level.sparse_stages, cascade)
    elif randomized:
        yield tune._replace(passes=tune.passes * tuning.trial_draws(cascade))
        yield from _stages(level.random_stages, cascade)
        yield Task(draws.run_protocols, 40 * GRADIENT_WORK, everyone=True)
        near = draws.NEAR if level.frugal else None
        yield Task(_checking(draws.climb_ladder), 1.3 * level.ladder_steps * step, near)
        yield from _stages(level.late_random_stages, cascade)
    else:
        yield tune
        yield from _stages(level.stages[:1], cascade)
        if level.frugal:
            yield Task(tuning.tune_again)
        yield from _stages(level.stages[1:], cascade)
        if level.long_stages:
            yield Task(tuning.refine, 3 * tuning.LONG_RUN * trial, tuning.NEAR, level.tuning_samples)
            yield from _stages(level.long_stages, cascade)
    yield Task(_checking(convergence.check_gradients))
    if not (sparse or randomized):
        yield Task(_checking(convergence.check_convergence), 100 * step, 0.1)
    yield Task(
        _checking(masking.check_larger_budget), 2 * masking.BUDGET_STEPS * step, most=masking.BUDGET_SAMPLES
    )
    yield Task(_checking(masking.check_unbounded))
    yield Task(_checking(masking.check_random_sampling), masking.RANDOM_QUERIES, most=level.probe_samples)
    if literature(plan):
        yield Task(_checking(masking.check_single_step))
    if not sparse:
        queries = masking.FIRST_QUERIES if level.frugal else level.probe_queries
        yield Task(_checking(masking.check_black_box), queries, most=level.probe_samples)
    yield Task(fallback.fall_back)


def _stages(stages: Sequence[Stage], cascade: Cascade) -> Iterator[Task]:
    for stage in stages:
        spec = cascade.spec_of(stage)
        yield Task(partial(Cascade.run_stage, stage=stage), _passes(spec, cascade) if spec else 0, stage.near)


def _passes(spec: AttackSpec, cascade: Cascade) -> float:
    """By the attack's settings and their defaults. A user's attack that names no count is taken for PGD-20."""
    defaults = {
        name: parameter.default for name, parameter in signature(spec.attack.function).parameters.items()
    }
    counts = {
        name: value for name, value in (defaults | dict(spec.settings)).items() if isinstance(value, int)
    }
    averaged = cascade.draws and spec.protocol == "averaged" and not spec.source
    steps = counts.get("steps", 1 if spec.name == "fgsm" else 20)
    if spec.name == RACE:
        # Most of the runs toward other classes are dropped after a few steps.
        steps += 3 * counts["rivals"] + steps * counts["restarts"] // 2
    calls = counts.get("queries") or GRADIENT_WORK * steps
    return calls * ((spec.draws or cascade.draws) if averaged else 1)


def _checking(check: Callable[[Cascade], Check]) -> Callable[[Cascade], None]:
    return lambda cascade: cascade.add_check(check(cascade))
