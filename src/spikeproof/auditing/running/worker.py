"""One piece of an audit's work: an attack on some samples, judged on the model as deployed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.catalog import ATTACKS
from spikeproof.attacks.interior import Interior
from spikeproof.attacks.interior_target import InteriorTarget
from spikeproof.attacks.spec import TARGETS, AttackSpec
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import FLOAT_SLACK, Threat
from spikeproof.auditing.running.pace import AttackInterrupted, Pace
from spikeproof.auditing.running.scoring import Score, score
from spikeproof.auditing.setup.case import Samples
from spikeproof.errors import InputError

# For a randomized source of a model that has no randomness itself.
SOURCE_DRAWS = 8


@dataclass(frozen=True)
class Piece:
    """What an attack did to a few samples. Each tensor is [n] and on the CPU."""

    correct: Tensor
    danger: Tensor
    known: Tensor  # Correct under the draw that the attack saw.
    rejected: Tensor
    dead_share: Tensor
    late_gain: Tensor
    exhausted: Tensor  # Every allowed input was tried, in vain.
    linf: Tensor
    l2: Tensor
    l0: Tensor
    forward: Tensor  # Costs are spread evenly over the samples that shared them.
    backward: Tensor
    seconds: Tensor
    x: Tensor | None = None  # The inputs that it found, which no journal keeps.
    cut: bool = False  # The time ran out, and this is what it had found by then.


class Draws(NamedTuple):
    """How many draws each purpose takes. All are 0 for a model without randomness."""

    attack: int = 0
    choosing: int = 0
    scoring: int = 0


@dataclass(frozen=True)
class Worker:
    """Keeps nothing between calls, so any rank can do any piece, at any time, with the same result."""

    model: Adapter
    sources: Mapping[str, tuple[Adapter, bool]]  # Each model to transfer from, and whether it is randomized.
    samples: Samples
    draws: Draws
    seed: int
    batch_size: int
    itself: Adapter  # `model` without its faster copies and captured passes.
    interior: Interior
    crowd: int  # The batch size for populations.

    def score(self, x: Tensor, rows: Tensor, clean: bool = False) -> Score:
        """Score one batch on draws that no attack and no choice between attacks has seen."""
        seed = seeds.derive(self.seed, "scoring", int(rows[0]))
        return score(self.model, *self.batch(x, rows), self.draws.scoring, seed, clean=clean)

    def attack(self, spec: AttackSpec, threat: Threat, rows: Tensor, worst: Tensor, pace: Pace) -> Piece:
        """`worst` holds every sample's worst input."""
        started = time.perf_counter()
        x, y = self.batch(self.samples.x, rows)
        network, kind = self._reach(spec)
        name = spec.name if spec.name in ATTACKS else ""
        streams = [
            seeds.derive(self.seed, name, spec.stream, index) for index in self.samples.places[rows].tolist()
        ]
        access = replace(self.access(spec), before_pass=pace.before_pass if pace.limited else None)
        cut = False
        target = kind(network, x, y, threat, access, streams)
        start = [x.clone()] if spec.start else []
        if spec.start == "worst":
            start = [_within(threat, worst[rows].to(x), x)]
        if spec.proposals is not None:
            proposal = spec.proposals[rows].to(x.device)
        else:
            try:
                with network.draw(streams[0]):
                    proposal = spec.attack.function(
                        target, x.clone(), y.clone(), threat, *start, **spec.settings
                    )
            except AttackInterrupted:
                proposal, cut = _within(threat, target.fooling, x), True
        x_adv, rejected = _vet(spec, proposal, x, threat)
        seed = seeds.derive(self.seed, "choosing", streams[0])
        batches = zip(x_adv.split(self.batch_size), y.split(self.batch_size), strict=True)
        judged = joined(
            [score(self.model, *batch, self.draws.choosing, seed, spec.approximate) for batch in batches]
        )
        known = judged.correct
        if access.held and not spec.source:
            try:
                itself = Target(self.model.without_copies(), x, y, threat, access, streams)
                known = (itself.logits(x_adv).argmax(1) == y).cpu().double()
            except AttackInterrupted:
                cut = True
        costs = target.trace.forward, target.trace.backward, time.perf_counter() - started
        forward, backward, seconds = (
            torch.full((len(x),), cost / len(x), dtype=torch.float64) for cost in costs
        )
        linf, l2, l0 = (Threat(norm, 0).size(x_adv - x).cpu() for norm in ("linf", "l2", "l0"))
        return Piece(
            *(judged.correct, judged.danger, known, rejected.cpu()),
            *(target.trace.dead_share().cpu(), target.trace.late_gain().cpu(), target.trace.exhausted.cpu()),
            *(linf, l2, l0, forward, backward, seconds),
            x=x_adv.cpu(),
            cut=cut,
        )

    def _reach(self, spec: AttackSpec) -> tuple[Adapter, Callable[..., Target]]:
        """The network that an attack calls, and the kind of target that it calls it through."""
        if spec.untouched:
            return self.itself.repaired(None), Target
        if spec.inside:
            return self.itself, partial(InteriorTarget, self.interior, spec.recodes)
        network = self.sources[spec.source][0] if spec.source else self.model
        return network, TARGETS.get(spec.route.gradient, Target)

    def access(self, spec: AttackSpec) -> Access:
        randomized = self.sources[spec.source][1] if spec.source else bool(self.draws.attack)
        draws = spec.draws or spec.default_draws or self.draws.attack or SOURCE_DRAWS
        return Access(
            spec.route,
            draws=(draws if spec.protocol == "averaged" else 1) * randomized,
            held=spec.held and randomized,
            transfer=bool(spec.source or self.model.unsquash),
            batch_size=spec.batch_size or self.batch_size,
            approximate=spec.approximate,
        )

    def batch(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`x[rows]` and their labels, on the model's device."""
        device = self.model.device
        return x[rows].to(device), self.samples.y[rows].to(device)


def joined(scores: list[Score]) -> Score:
    return Score(*map(torch.cat, zip(*scores, strict=True)))


def _within(threat: Threat, x_adv: Tensor, x: Tensor) -> Tensor:
    """A resumed audit's worst input may come from a larger ε, and an attack's iterate from anywhere."""
    outside = ~threat.contains(x_adv, x)
    if outside.any():
        x_adv[outside] = threat.project(x_adv[outside], x[outside])
    return x_adv


def _vet(spec: AttackSpec, proposal: object, x: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """The proposals, with the clean input in place of each that the threat does not allow; and which those are."""
    if not isinstance(proposal, Tensor) or proposal.shape != x.shape:
        found = list(proposal.shape) if isinstance(proposal, Tensor) else f"a {type(proposal).__name__}"
        raise InputError(
            f"The attack {spec.label} returned {found}. Expected a tensor of shape {list(x.shape)}."
        )
    x_adv = proposal.detach().to(x)
    in_range = threat.clip(x_adv)
    x_adv = torch.where((in_range - x_adv).abs() <= FLOAT_SLACK, in_range, x_adv)
    limits = threat if spec.attack.bounded else threat.whole_range()
    rejected = ~limits.contains(x_adv, x)
    x_adv[rejected] = x[rejected]
    return x_adv, rejected
