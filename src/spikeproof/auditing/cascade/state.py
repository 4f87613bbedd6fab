"""The state of the cascade at one ε. Strategies and checks read it, and change it only through its methods."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spikeproof import progress
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.catalog import Attack
from spikeproof.attacks.race import race
from spikeproof.attacks.route import Route
from spikeproof.attacks.spec import SOURCES, AttackSpec, built_in
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.cascade.levels import MAIN, RACE, Level, Stage, Tuned, main_attack
from spikeproof.auditing.running.runner import CutShort, Outcome, Runner
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.nn.gradients import ASSG
from spikeproof.records.audit import Accuracy, Check, DrawsPoint, Role

SHARPENING = {Tuned.BEST: 1.0, Tuned.SHARPER: 1.3, Tuned.SOFTER: 1 / 1.3, Tuned.SHARPEST: 3.0}


class CountedAttack(NamedTuple):
    """An attack that counted. It is `plain` unless it stands for several trials, or was cut short."""

    spec: AttackSpec
    outcome: Outcome
    role: Role
    broken: Tensor  # [n]: right without an attack, and wrong under this one.
    plain: bool


class Cascade:
    """Starts from the survivors of the ε before. `routes` are the ways to a gradient, best first."""

    def __init__(self, runner: Runner, threat: Threat, level: Level, findings: Findings) -> None:
        self._runner, self.threat, self.level, self.findings = runner, threat, level, findings
        self.worst, self.samples = runner.worst, runner.worker.samples
        self.sources = tuple(name for name in SOURCES if name in runner.worker.sources)
        self.routes = tuple(findings.routes[::-1])
        self.entries: list[CountedAttack] = []
        self.checks: list[Check] = []
        self.notes: list[str] = []
        self.protocols: dict[str, Accuracy] = {}
        self.ladder: list[DrawsPoint] = []
        self.use_certificate(None)

    @property
    def history(self) -> list[tuple[AttackSpec, Outcome]]:
        """The level's own attacks so far, without the tuning."""
        return [
            (entry.spec, entry.outcome) for entry in self.entries if entry.plain and entry.role != "named"
        ]

    @property
    def draws(self) -> int:
        return self._runner.worker.draws.attack

    @property
    def model(self) -> Adapter:
        return self._runner.worker.model

    def climb(self, steps: int, threat: Threat | None = None, **settings: object) -> AttackSpec:
        """The audit's main attack, on the best route. `threat` is for a trial under another one."""
        return built_in(main_attack(threat or self.threat), self.routes[0], steps=steps, **settings)

    def search(self, steps: int) -> AttackSpec:
        """One run for each sample, of the kind that the level's long stages are."""
        spec = _own(RACE, self.routes[0], steps=steps) if self.level.frugal else self.climb(steps)
        return replace(spec, approximate=True)

    def short_attack(self, steps: int) -> AttackSpec:
        if self.threat.norm == "l0":
            return built_in("sda", self.routes[0], queries=10 * steps)
        return self.climb(steps)

    def alone(self, outcome: Outcome, known: bool = False) -> Tensor:
        """[N]: each sample's correctness had this been the only attack."""
        return self.worst.clean.correct.index_copy(
            0, outcome.rows, outcome.known if known else outcome.correct
        )

    def run(self, spec: AttackSpec, rows: Tensor, role: Role | None) -> Outcome:
        """Run an attack whose results count. Without a role it is a trial, which `enter_trials` enters."""
        try:
            outcome = self._runner.run(spec, rows, self.threat)
        except CutShort as cut:
            if cut.outcome.forward.any():
                self._enter(
                    replace(spec, title=f"{spec.label}, cut short"),
                    cut.outcome,
                    role or "cascade",
                    plain=False,
                )
            raise
        if role and (len(rows) or role in ("literature", "named")):
            self._enter(spec, outcome, role)
        return outcome

    def run_aside(self, spec: AttackSpec, rows: Tensor, threat: Threat) -> Outcome:
        """Run an attack whose results do not count."""
        return self._runner.run(spec, rows, threat, counts=False)

    def run_stage(self, stage: Stage) -> None:
        if spec := self.spec_of(stage):
            # An attack's random numbers follow from its label, so a second run needs another.
            runs = sum(replace(earlier, repeat=1).label == spec.label for earlier, _ in self.history)
            self.run(replace(spec, repeat=runs + 1), self.worst.survivors(stage.near), "cascade")

    def enter_trials(self, spec: AttackSpec, trials: Sequence[Outcome]) -> None:
        """One entry for several runs on the same rows."""
        stacked = Outcome(*map(torch.stack, zip(*trials, strict=True)))
        sums = {
            name: getattr(stacked, name).sum(0) for name in ("rejected", "forward", "backward", "seconds")
        }
        self._enter(spec, trials[0]._replace(correct=stacked.correct.amin(0), **sums), "cascade", plain=False)

    def use_routes(self, *routes: Route) -> None:
        self.routes = routes

    def use_certificate(self, certified: Tensor | None) -> None:
        """From now on the samples that are `certified` [N] count as no survivors. None means no certificate."""
        self.certified = certified
        self.worst.certified[:] = False if certified is None else certified

    def use_draws(self, draws: int) -> None:
        self._runner.use_draws(draws)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def add_check(self, check: Check) -> None:
        """A check that was added before under the same name gives way."""
        self.checks = list({known.name: known for known in (*self.checks, check)}.values())

    def add_protocol(self, name: str, accuracy: Accuracy) -> None:
        self.protocols[name] = accuracy

    def add_rung(self, point: DrawsPoint) -> None:
        self.ladder.append(point)

    def _enter(self, spec: AttackSpec, outcome: Outcome, role: Role, plain: bool = True) -> None:
        broken = (self.worst.clean.correct[outcome.rows] > 0.5) & (outcome.correct <= 0.5)
        self.entries.append(CountedAttack(spec, outcome, role, broken, plain))
        if note := spec.attack.note and spec.attack.note(self.findings.classes):
            self.note(note)
        if rejected := int(outcome.rejected.sum()):
            self.note(f"{spec.label}: {rejected} inputs broke the budget or range and did not count.")
        if broken.any() or role != "cascade" or not spec.settings.get("toward"):
            left = mean(self.worst.correct)
            progress.say(f"  {spec.label}: broke {int(broken.sum())} of {len(broken)}, {left:.1%} left")

    def spec_of(self, stage: Stage) -> AttackSpec | None:
        """None for a stage that does not apply to this model."""
        findings, toward = self.findings, stage.settings.get("toward", 0)
        route = Route(findings.routes[0].gradient) if stage.source else self._route_of(stage)
        if route is None or (stage.source and stage.source not in self.sources):
            return None
        if toward and (toward >= findings.classes or (findings.classes == 2 and findings.randomized)):
            return None
        spec = _own(
            main_attack(self.threat) if stage.attack == MAIN else stage.attack, route, **stage.settings
        )
        if self.threat.norm not in spec.attack.norms or (stage.spikeless and findings.layers.swapped):
            return None
        draws = stage.draws
        if draws and stage.attack == RACE:
            draws = max(draws, draws * self.draws // self.level.ladder[-1])
        spec = replace(spec, source=stage.source, draws=draws, approximate=True)
        return replace(spec, start="worst", remark="from the worst so far") if stage.warm else spec

    def _route_of(self, stage: Stage) -> Route | None:
        best, wanted = self.routes[0], stage.gradient
        if wanted is Tuned.FIXED:
            return min(self.routes[:2], key=lambda route: route.rule is ASSG)
        if wanted is Tuned.SECOND:
            return self.routes[1] if len(self.routes) > 1 else None
        if wanted is Tuned.SHARPEST and not self.findings.layers.swapped:
            return None
        if isinstance(wanted, Tuned):
            return best.sharpened(SHARPENING[wanted])
        route = best._replace(gradient=wanted)
        usable = self.findings.layers.swapped and route != best
        return route if usable and not self.model.refusal_of(route.spike_gradient) else None


def _own(name: str, route: Route, **settings: Any) -> AttackSpec:
    """`built_in`, which does not know the race, since `--attacks` does not offer it."""
    return (
        AttackSpec(RACE, Attack(race), settings, route) if name == RACE else built_in(name, route, **settings)
    )
