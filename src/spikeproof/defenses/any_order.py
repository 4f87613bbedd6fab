"""Training through the bounds that hold for every order of events (`graph.chip.proof`)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Defense, Descend, MakeOptimizer, Preparation, Step
from spikeproof.defenses.ibp import IntervalTraining
from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.chip.limits import misfit
from spikeproof.graph.chip.reading import cores_of
from spikeproof.graph.chip.training import least_leads
from spikeproof.nn.modes import modules_of
from spikeproof.records.settings import LARGEST


class AnyOrder(Defense):
    """Trains on the worst output spikes that any order of events allows, with ε frames of jitter.

    It takes the place of the forward pass, and keeps every weight within its neuron's threshold. The last
    layer only excites.
    """

    warmup: float = Field(0.5, ge=0, le=1)
    """The fraction of the run over which the disorder and the jitter grow from nothing."""
    temperature: float = Field(12.0, gt=0, le=LARGEST)
    """The number of output spikes that count as one unit of a logit."""
    head_rate: float = Field(0.3, ge=0, le=LARGEST)
    """The last layer's learning rate, as a share of the recipe's."""
    fit_chip: bool = True
    """Refuse a network that Speck's cores cannot hold."""

    _walked: tuple[nn.Module, Graph] | None = PrivateAttr(None)

    recipe_defaults: ClassVar[dict[str, Any]] = {
        "norm": "shift",
        "optimizer": "adamw",
        "learning_rate": 0.02,
        "weight_decay": 0.03,
    }
    conflicts: ClassVar[dict[str, str]] = {**IntervalTraining.conflicts, "ibp": "each has bounds of its own"}

    def check_threat(self, name: str, threat: Threat) -> None:
        if threat.norm != "shift":
            raise InputError(
                f'{name} trains against changes in timing. Set norm = "shift", with an eps of 0 or more.'
            )

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        reason = misfit(cores_of(self._graph(model, next(preparation.batches())[0])))
        if reason and self.fit_chip:
            raise InputError(
                f"This network does not fit on Speck. {reason} Lower width, or give dataset.size a square size. "
                "For another chip, set any-order.fit_chip = false."
            )

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        head = modules_of(model, nn.Conv2d | nn.Linear)[-1]
        optimizer = make(head.parameters())
        optimizer.param_groups[0]["lr"] *= self.head_rate
        return [optimizer]

    def update(self, step: Step, descend: Descend) -> None:
        descend(_DisorderedStep.of(step, walked=self._graph(step.model, step.x), settings=self))

    def after_update(self, step: Step) -> None:
        graph = self._graph(step.model, step.x)
        weights = [node.layer.weight for node in graph.nodes if isinstance(node.layer, layers.Weighted)]
        # The same is taken from every class, so no lead changes, and the last neurons' counts ignore the order.
        weights[-1] -= weights[-1].amin(0)
        for weight, core in zip(weights, cores_of(graph), strict=True):
            size = weight.abs().max()
            limit = core.threshold * size / core.weight.abs().max()  # The core's weights may be scaled.
            weight.copy_(weight.clamp(-limit, limit).where(size > 0, weight))

    def _graph(self, model: nn.Module, x: Tensor) -> Graph:
        if self._walked is None or self._walked[0] is not model:
            try:
                if not cores_of(graph := walk(model, x[:3], frames=True))[-1].dense:
                    raise NotUnderstood("Its last layer must be a linear one.")
            except NotUnderstood as reason:
                raise InputError(f"any-order needs a network that a chip can run. {reason}") from None
            self._walked = model, graph
        return self._walked[1]


@dataclass(kw_only=True)
class _DisorderedStep(Step):
    walked: Graph
    settings: AnyOrder

    def logits_on(self, x: Tensor) -> Tensor:
        settings = self.settings
        slack = self.share_of(settings.warmup)
        cores = cores_of(self.walked.current())
        events = x.reshape(*x.shape[:2], *cores[0].inputs)
        return (
            -least_leads(cores, events, self.y, slack, slack * self.threat.eps)[None].float()
            / settings.temperature
        )
