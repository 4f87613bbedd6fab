"""Interval bound propagation (Gowal et al., 2018), through bounds on cumulative spike counts."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, PrivateAttr
from torch import Tensor, nn

from spikeproof import progress
from spikeproof.attacks.threat import Threat
from spikeproof.data.sampling import spread
from spikeproof.defenses.base import Descend, Preparation, Step
from spikeproof.defenses.sparsity import SparseWeights
from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, walk
from spikeproof.graph.bounds.inputs import require_bounded
from spikeproof.graph.bounds.margins import Margins
from spikeproof.graph.bounds.rescaling import recentre, step_shares
from spikeproof.graph.bounds.sharpening import can_sharpen, sharpen
from spikeproof.graph.bounds.training import training_margins
from spikeproof.nn.modes import batch_norms
from spikeproof.records.settings import LARGEST, Number

MEASURED_BATCHES, MEASURED_SAMPLES = 64, 128


class IntervalTraining(SparseWeights):
    """Trains on the worst logits that the bounds allow within ε, so that the network can be certified.

    It takes the place of the forward pass. The bounds are tight for neurons with no leak and a soft reset,
    which it makes the default. Others need `sharpen`.
    """

    relative_eps: Number = Field(1.0, ge=0, le=LARGEST)
    """The budget to train with, as a share of the recipe's ε."""
    warmup: float = Field(0.4, ge=0, le=1)
    """The fraction of the run over which that budget grows from zero."""
    rates: float = Field(0.0, ge=0, le=1)
    """The first fraction of a run on images, in which firing rates stand in for spikes. A batch then costs one
    time step. Event frames are always bounded as spikes, since their timing matters.
    """
    sharpen: Number = Field(0.0, ge=0, le=LARGEST)
    """For neurons with a leak or a hard reset, on images. Above 1, the whole run takes one time step, and after it
    the hidden currents grow by this factor, so that a neuron fires at every step or never. It needs a bias before each.
    """
    rescale: bool | None = None
    """Whether hidden currents on images start at their thresholds, and steps fit each layer's neurons and width."""
    leniency: float = Field(0.0, ge=0, le=1)
    """The loss is (1 − pᵠ) / q for this q and the worst-case probability p (Zhang and Sabuncu, 2018). At 0 it is
    cross-entropy. Above that it spends less on samples that are far from a proof.
    """
    central: float = Field(0.0, ge=0, le=LARGEST)
    """The weight of a cross-entropy at the centre of the bounds. It raises clean accuracy with no second pass."""
    l1: float = Field(0.0, ge=0, le=LARGEST)
    """The weight of a penalty on the weights' absolute values. It narrows the bounds, and curbs overfitting."""
    proportional: bool = False
    """Whether the hidden layers' small weights take small steps. The bounds then narrow in fewer epochs."""

    _walked: tuple[nn.Module, Graph] | None = PrivateAttr(None)
    _sharpens: bool = PrivateAttr(False)
    _shares: dict[Tensor, float] = PrivateAttr(default_factory=dict)
    _before: dict[Tensor, Tensor] = PrivateAttr(default_factory=dict)

    replayable_steps: ClassVar[bool] = True
    recipe_defaults: ClassVar[dict[str, Any]] = {
        "neuron": {"tau": "none", "initial": 0.5},
        "loss": "mean",
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 0.0,
    }
    conflicts: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("at", "rat", "sr", "hire", "trades", "rounding", "distill", "clearance"),
            "it works on the forward pass, which ibp replaces by bounds",
        ),
        **dict.fromkeys(("dlif", "hosnn", "feel", "stog"), "there are no bounds for its neuron"),
        **dict.fromkeys(
            ("ctrw", "pni", "adv-bnn", "learn2perturb", "dither"), "a random model has no certificate"
        ),
    }

    def rules_out(self) -> dict[str, str]:
        stretched = {"ema": "it would average weights that ibp.sharpen has stretched with others"}
        return self.conflicts | (stretched if self.sharpen > 1 else {})

    def phase(self, step: Step) -> Hashable:
        # Other threats read their budget as a number, and these two settings act on the weights around each step.
        moves_weights = self.sharpen > 1 or self.rescale
        return None if step.threat.norm != "linf" or moves_weights else step.progress < self.rates

    def check_threat(self, name: str, threat: Threat) -> None:
        require_bounded(threat)

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        graph = self._graph(model, next(preparation.batches())[0])
        if self.rescale and graph.nodes[0].steps == 1:
            x = torch.cat([x for x, _ in islice(preparation.batches(), MEASURED_BATCHES)])
            recentre(graph, x[spread(len(x), MEASURED_SAMPLES)], self._sharpens)
        if self.sharpen > 1 and not self._sharpens:
            progress.say(
                "Nothing is sharpened: that is for leaky or hard-reset neurons on images, each with a bias."
            )

    def update(self, step: Step, descend: Descend) -> None:
        ramp = step.share_of(self.warmup) ** 1.5
        walked = self._graph(step.model, step.x)
        # Between epochs the model is sharp, so that what is validated and stored is what the run is making.
        if self._sharpens and step.progress and _begins_an_epoch(step):
            sharpen(walked.current(), 1 / self.sharpen)
        self._before = {tensor: tensor.detach().clone() for tensor in self._shares}
        rates = self._sharpens or (step.progress < self.rates and walked.nodes[0].steps == 1)
        threat = replace(step.threat, eps=step.threat.eps * self.relative_eps * ramp)
        descend(
            _BoundedStep.of(
                step, threat=threat, walked=walked, rates=rates, sharp=self._sharpens, settings=self
            )
        )

    def after_update(self, step: Step) -> None:
        for number, (tensor, before) in enumerate(self._before.items()):
            # A learnt leak or threshold moves the band, and a resumed run must keep the shares that it began with.
            undone = step.memory.setdefault(f"ibp.undone{number}", torch.tensor(1 - self._shares[tensor]))
            tensor.lerp_(before, float(undone))
        if self._sharpens and _begins_an_epoch(step, ahead=1):
            sharpen(self._graph(step.model, step.x).current(), self.sharpen)

    def _graph(self, model: nn.Module, x: Tensor) -> Graph:
        if self._walked is None or self._walked[0] is not model:
            try:
                self._walked = model, walk(model, x)
            except NotUnderstood as reason:
                raise InputError(f"ibp needs bounds for every layer. {reason} Use another model.") from None
            self._sharpens = self.sharpen > 1 and can_sharpen(self._walked[1])
            self._shares = step_shares(self._walked[1], self._sharpens) if self.rescale else {}
        return self._walked[1]


def _begins_an_epoch(step: Step, ahead: int = 0) -> bool:
    return (round(step.progress * step.count) + ahead) % (step.count // step.epochs) == 0


@dataclass(kw_only=True)
class _BoundedStep(Step):
    """A step whose logits are the worst that any allowed input could give."""

    walked: Graph
    rates: bool
    sharp: bool
    settings: IntervalTraining

    @cached_property
    def margins(self) -> Margins:
        return self._margins_on(self.x)

    def logits_on(self, x: Tensor) -> Tensor:
        return -self.scaled((self.margins if x is self.x else self._margins_on(x)).lowest[None])

    def task_loss(self, logits: Tensor) -> Tensor:
        worst, central = (
            F.cross_entropy(each, self.y, reduction="none", label_smoothing=self.smoothing)
            for each in (logits.mean(0), -self.scaled(self.margins.central))
        )
        if leniency := self.settings.leniency:
            worst = -torch.expm1(-leniency * worst) / leniency
        return worst.mean() + self.settings.central * central.mean()

    def _margins_on(self, x: Tensor) -> Margins:
        fixed = not any(norm.training for norm in batch_norms(self.model))
        return training_margins(self.walked.current(), x, self.y, self.threat, self.rates, fixed, self.sharp)
