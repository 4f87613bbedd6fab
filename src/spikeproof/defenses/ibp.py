"""Interval bound propagation (Gowal et al., 2018), through bounds on cumulative spike counts."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr
from torch import Tensor, nn

from spikeproof.attacks.threat import Threat
from spikeproof.bounds.inputs import require_bounded
from spikeproof.bounds.training import training_margins
from spikeproof.defenses.base import Defense, Descend, Preparation, Step
from spikeproof.errors import InputError
from spikeproof.models.graph import Graph, NotUnderstood, layers, walk
from spikeproof.nn.modes import batch_norms
from spikeproof.records.settings import LARGEST, Number


class IntervalTraining(Defense):
    """Trains on the worst logits that the bounds allow within ε, so that the network can be certified.

    It takes the place of the forward pass. The bounds are tight for neurons with no leak and a soft reset,
    which it makes the default, and far looser for others.
    """

    relative_eps: Number = Field(1.0, ge=0, le=LARGEST)
    """The budget to train with, as a share of the recipe's ε."""
    warmup: float = Field(0.4, ge=0, le=1)
    """The fraction of the run over which that budget grows from zero."""
    rates: float = Field(0.0, ge=0, le=1)
    """The first fraction of a run on images, in which firing rates stand in for spikes. A batch then costs one
    time step. Event frames are always bounded as spikes, since their timing matters.
    """
    l1: float = Field(0.0, ge=0, le=LARGEST)
    """The weight of a penalty on the absolute values of the weights, which narrows the bounds."""

    _walked: tuple[nn.Module, Graph] | None = PrivateAttr(None)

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

    def check_threat(self, name: str, threat: Threat) -> None:
        require_bounded(threat)

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        self._graph(model, next(preparation.batches())[0])

    def update(self, step: Step, descend: Descend) -> None:
        ramp = min(1.0, step.progress / self.warmup) ** 1.5 if self.warmup else 1.0
        walked = self._graph(step.model, step.x)
        rates = step.progress < self.rates and walked.nodes[0].steps == 1
        given = {field.name: getattr(step, field.name) for field in fields(Step)}
        given["threat"] = replace(step.threat, eps=step.threat.eps * self.relative_eps * ramp)
        descend(_BoundedStep(**given, walked=walked, rates=rates))

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        if not self.l1:
            return loss
        assert isinstance(step, _BoundedStep)
        weighted = (
            node.layer for node in step.graph.nodes if isinstance(node.layer, layers.Conv | layers.Linear)
        )
        return loss + self.l1 * sum(layer.weight.abs().sum() for layer in weighted)

    def _graph(self, model: nn.Module, x: Tensor) -> Graph:
        if self._walked is None or self._walked[0] is not model:
            try:
                self._walked = model, walk(model, x)
            except NotUnderstood as reason:
                raise InputError(f"ibp needs bounds for every layer. {reason} Use another model.") from None
        return self._walked[1]


@dataclass(kw_only=True)
class _BoundedStep(Step):
    """A step whose logits are the worst that any allowed input could give."""

    walked: Graph
    rates: bool

    @cached_property
    def graph(self) -> Graph:
        return self.walked.current()

    def logits_on(self, x: Tensor) -> Tensor:
        fixed = not any(norm.training for norm in batch_norms(self.model))
        return -training_margins(self.graph, x, self.y, self.threat, self.rates, fixed)[None].float()
