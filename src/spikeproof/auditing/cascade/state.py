"""The state of the cascade at one ε. Strategies and checks read it, run attacks through it, and add what they find."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spikeproof import progress
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.breed import breed
from spikeproof.attacks.catalog import ATTACKS, Attack
from spikeproof.attacks.race import race
from spikeproof.attacks.recode import recode
from spikeproof.attacks.route import Route
from spikeproof.attacks.solve import solve
from spikeproof.attacks.spec import SOURCES, AttackSpec
from spikeproof.attacks.threat import THREATS, Threat
from spikeproof.auditing.cascade.levels import BREED, EVOLVE, MAIN, RACE, SOLVE, SWAP, Level
from spikeproof.auditing.running.runner import CutShort, Outcome, Runner
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.records.audit import Accuracy, ActivityRecord, Check, DrawsPoint, Role

# What `MAIN` stands for. Each takes a start, `steps`, `relative_step` and `toward`.
MAIN_ATTACKS = {"linf": "sa-pgd", "l2": "sa-pgd", "l0": SWAP, "shift": "retime"}
RECODE = "recode"
# `--attacks` does not offer these.
SEARCHES = {
    RACE: Attack(race, THREATS),
    BREED: Attack(breed, THREATS),
    RECODE: Attack(recode),
    SOLVE: Attack(solve, ("linf",), queries=True),
}


class FarTrial(NamedTuple):
    """A long run took `tried` of the survivors that looked `far`. If any `fell` it took the rest, and broke `more`."""

    far: int
    tried: int
    fell: int
    more: int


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
        self.far_trials: list[FarTrial] = []
        self.interior, self.crowd = runner.worker.interior, runner.worker.crowd
        self.listed: Tensor | None = None  # [N]: every allowed input was tried, and was classified correctly.
        self.activity: ActivityRecord | None = None  # Of the samples that bounds certified.
        self.use_certificate(None)

    @property
    def outcomes(self) -> list[tuple[AttackSpec, Outcome]]:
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

    @property
    def proved(self) -> Tensor | None:
        """[N]: certified by bounds or by listing, or None if neither could be tried."""
        if self.certified is None or self.listed is None:
            return self.listed if self.certified is None else self.certified
        return self.certified | self.listed

    def own_attack(self, name: str, route: Route, plain: bool = False, **settings: Any) -> AttackSpec:
        """An attack of the audit's choosing. Unless `plain`, the searches use what is known of the model's inside."""
        recodes = bool(self.interior.encoder) and name in (MAIN, RACE, BREED) and not plain
        finer = bool(self.interior.counts) and name in (MAIN, RACE, EVOLVE, SWAP) and not plain
        inside = recodes or finer or name in (BREED, SOLVE)
        if name == MAIN:
            name = RECODE if recodes else MAIN_ATTACKS[self.threat.norm]
        attack = SEARCHES.get(name) or ATTACKS[name]
        # A faster form of the model would hide its weights from the taps.
        return AttackSpec(
            name, attack, settings, route, approximate=not inside, inside=inside, recodes=recodes
        )

    def climb(self, steps: int, **settings: Any) -> AttackSpec:
        """The audit's main attack, on the best route."""
        return self.own_attack(MAIN, self.routes[0], steps=steps, **settings)

    def search(self, steps: int) -> AttackSpec:
        """One run for each sample, of the kind that the level's long stages are."""
        return self.own_attack(RACE, self.routes[0], steps=steps)

    def alone(self, outcome: Outcome, known: bool = False) -> Tensor:
        """[N]: each sample's correctness had this been the only attack."""
        return self.worst.clean.correct.index_copy(
            0, outcome.rows, outcome.known if known else outcome.correct
        )

    def run(self, spec: AttackSpec, rows: Tensor, role: Role | None) -> Outcome:
        """Run an attack whose results count. Without a role it is a trial, which `enter_trials` enters."""
        if role not in ("literature", "named"):
            own = [entry.spec for entry in self.entries if entry.role != "named"]
            runs = sum(replace(earlier, repeat=1).label == spec.label for earlier in own)
            spec = replace(spec, stream=1 + len(own), repeat=1 + runs)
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

    def enter_trials(self, spec: AttackSpec, trials: Sequence[Outcome]) -> None:
        """One entry for several runs on the same rows."""
        costs = ("rejected", "forward", "backward", "seconds")
        sums: dict[str, Any] = {name: sum(getattr(trial, name) for trial in trials) for name in costs}
        correct = torch.stack([trial.correct for trial in trials]).amin(0)
        self._enter(spec, replace(trials[0], correct=correct, **sums), "cascade", plain=False)

    def use_certificate(self, certified: Tensor | None) -> None:
        """From now on the samples that are `certified` [N] count as no survivors. None means no certificate."""
        self.certified = certified
        self.worst.certified[:] = False if self.proved is None else self.proved

    def use_listing(self, rows: Tensor) -> None:
        """The samples `rows` were right on every allowed input."""
        self.listed = torch.zeros_like(self.worst.certified).index_fill(0, rows, True)
        self.use_certificate(self.certified)

    def use_draws(self, draws: int) -> None:
        self._runner.use_draws(draws)

    def add_check(self, check: Check) -> None:
        """A check that was added before under the same name gives way."""
        self.checks = list({known.name: known for known in (*self.checks, check)}.values())

    def _enter(self, spec: AttackSpec, outcome: Outcome, role: Role, plain: bool = True) -> None:
        broken = (self.worst.clean.correct[outcome.rows] > 0.5) & (outcome.correct <= 0.5)
        self.entries.append(CountedAttack(spec, outcome, role, broken, plain))
        if note := spec.attack.note and spec.attack.note(self.findings.classes):
            self.notes.append(note)
        if rejected := int(outcome.rejected.sum()):
            self.notes.append(f"{spec.label}: {rejected} inputs broke the budget or range and did not count.")
        left = mean(self.worst.correct)
        progress.say(f"  {spec.label}: broke {int(broken.sum())} of {len(broken)}, {left:.1%} left")
