"""`spikeproof.Adversary`: adversarial inputs for a training loop of the user's."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.adapters.driving import first_samples
from spikeproof.attacks.losses import cross_entropy
from spikeproof.attacks.pgd import ascend, training_step
from spikeproof.attacks.route import Route
from spikeproof.attacks.spec import TARGETS, parse_attack
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Budget, Threat
from spikeproof.auditing.setup.preflight import inspect_model
from spikeproof.errors import InputError
from spikeproof.hardening.batches import driven_for, labels_for, one_threat
from spikeproof.nn.gradients import ARCTAN
from spikeproof.records.flags import Flags

INSPECTED_SAMPLES, TUNING_SAMPLES = 16, 64
CALLS_BETWEEN_TUNINGS = 200
FIRST_GRADIENT, FACTOR, MOST_MOVES = ARCTAN(6.0), 2.5, 6


class Adversary:
    """Attacks `model` as its weights change. It inspects the model once, on the batch `x`.

    `attack` is any that `--attacks` takes. Unless it names a spike gradient, the best of the model's own and an
    arctan of any sharpness is found by trial, and again every 200 calls. `flags` are those of `audit`.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Any,
        eps: Budget | None = None,
        attack: str = "pgd(steps=5)",
        *,
        norm: str = "linf",
        seed: int = 0,
        **flags: Unpack[Flags],
    ) -> None:
        self._driven, self._seed, self._calls = driven_for(model, x, norm, flags), seed, 0
        self._threat, spec = one_threat(self._driven.spec, norm, eps), parse_attack(attack, norm)
        if not spec.attack.bounded or spec.source or spec.protocol != "averaged":
            raise InputError(
                f"Adversary needs an attack on the model itself that keeps to ε, and {attack} is none."
            )
        if spec.name == "pgd" and spec.settings.keys() <= {"steps"}:
            spec = replace(spec, attack=replace(spec.attack, function=_with_falling_steps))
        adapter = self._driven.adapter
        few = first_samples(self._driven.dataset, TUNING_SAMPLES).to(adapter.device)
        with self._driven.prepared():
            y = adapter.logits(few).argmax(1)
            findings = inspect_model(adapter, few[:INSPECTED_SAMPLES], y[:INSPECTED_SAMPLES])
            if refusal := adapter.refusal_of(spec.route.spike_gradient):
                raise InputError(refusal)
        if unreached := findings.layers.unreached:
            warnings.warn(f"The attack cannot reach these spikes: {'; '.join(unreached[:5])}.", stacklevel=2)
        through = spec.route.straight_through or findings.routes[-1].straight_through
        self._spec, self._route = spec, spec.route._replace(straight_through=through)
        self._classes = findings.classes
        self._adapter, self._draws = (
            adapter.repaired(findings.unsquash),
            findings.randomized * (spec.draws or 1),
        )
        self._tunes = bool(findings.layers.swapped) and not (
            spec.attack.queries or spec.route.gradient or "gradient" in attack
        )
        self._arctan = self._route._replace(gradient=FIRST_GRADIENT)
        self._tune(few, y, self._threat)

    @property
    def gradient(self) -> str:
        """The spike gradient in use."""
        return str(self._route)

    def __call__(self, x: Any, y: Any, eps: Budget | None = None) -> Tensor:
        """Adversarial inputs for the batch, within `eps` or else the first ε. They have x's axes and no gradient.

        The attack sees the model in eval mode. Its mode, state, statistics and gradients stay as they were.
        """
        threat = self._threat if eps is None else one_threat(self._driven.spec, self._threat.norm, eps)
        with torch.inference_mode(False):
            given = self._driven.inputs(x)
            x, y = (
                given.to(self._adapter.device, copy=True),
                labels_for(given, y, self._classes).to(self._adapter.device),
            )
            self._calls += 1
            if self._calls % CALLS_BETWEEN_TUNINGS == 0:
                self._tune(x[:TUNING_SAMPLES], y[:TUNING_SAMPLES], threat)
            found = self._attacked(x, y, threat, self._route)
            return self._driven.as_given(found).to(given.device, self._adapter.dtype).contiguous()

    def _attacked(self, x: Tensor, y: Tensor, threat: Threat, route: Route) -> Tensor:
        seed = seeds.derive(self._seed, self._calls)
        # The attack has no reason to stop at the first wrong answer, which `transfer` says.
        access = Access(route, draws=self._draws, transfer=True, batch_size=len(x))
        kind = TARGETS.get(route.gradient, Target)
        with self._adapter.resumed(seed), self._adapter.hurried():
            target = kind(self._adapter, x, y, threat, access, range(seed, seed + len(x)))
            found = self._spec.attack.function(target, x, y, threat, **self._spec.settings)
        return threat.project(found.detach(), x)

    def _tune(self, x: Tensor, y: Tensor, threat: Threat) -> None:
        if not (self._tunes and threat.eps):
            return
        merits: dict[Route, float] = {}

        def merit(route: Route) -> float:
            if route not in merits:
                found = self._attacked(x, y, threat, route)
                with self._adapter.resumed(self._seed), torch.no_grad():
                    merits[route] = float(cross_entropy(self._adapter.forward(found).float(), y).mean())
            return merits[route]

        for _ in range(MOST_MOVES):
            here = self._arctan
            self._arctan = max((here, here.sharpened(FACTOR), here.sharpened(1 / FACTOR)), key=merit)
            if self._arctan == here:
                break
        cut = self._arctan._replace(detach_reset=True)
        self._route = max((self._arctan, cut, self._arctan._replace(gradient=None)), key=merit)


def _with_falling_steps(target: Target, x: Tensor, y: Tensor, threat: Threat, *, steps: int = 10) -> Tensor:
    """PGD from a random start. Within a few steps it gets further if they shrink toward the end."""
    found = threat.random_start(x)
    for left in range(steps, 0, -1):
        size = min(training_step(1), 2 * training_step(steps) * left / steps) * threat.eps
        found = ascend(
            lambda at: target.gradient(at, partial(cross_entropy, y=y)).gradient, found, x, threat, 1, size
        )
    return found
