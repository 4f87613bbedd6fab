"""`spikeproof.Bounds`: the worst logits, for a training loop of the user's."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from spikeproof.adapters.driving import Driven, first_samples
from spikeproof.attacks.threat import Budget, Threat
from spikeproof.errors import InputError
from spikeproof.graph import Graph, NotUnderstood, walk
from spikeproof.graph.bounds.inputs import require_bounded
from spikeproof.graph.bounds.training import training_margins
from spikeproof.hardening.batches import driven_for, labels_for, one_threat
from spikeproof.records.flags import Flags


class Bounds:
    """Bounds `model` as its weights change. It inspects the model once, on the batch `x`.

    A model that `certify` would refuse raises `InputError`. `flags` are those of `audit`.
    """

    def __init__(self, model: nn.Module, x: Any, *, norm: str = "linf", **flags: Unpack[Flags]) -> None:
        self._driven, self._norm = driven_for(model, x, norm, flags), norm
        self._walk()

    def _walk(self) -> None:
        self._weights = list(self._driven.adapter.model.parameters())
        try:
            self._graph = bounded_graph(self._driven, one_threat(self._driven.spec, self._norm, 0))
        except NotUnderstood as reason:
            raise InputError(f"This model has no bounds. {reason} Use spikeproof.Adversary.") from None

    def __call__(self, x: Any, y: Any, eps: Budget, *, rates: bool = False) -> Tensor:
        """[N, classes]: the most by which each logit can lead that of `y` within `eps`. It has the weights' gradient.

        The bounds are of the model in eval mode, whatever mode it is in, and move no state or statistics. With
        `rates`, firing rates stand in for the spikes of a still input: that costs one time step, and is no bound.
        """
        adapter, threat = self._driven.adapter, one_threat(self._driven.spec, self._norm, eps)
        if set(map(id, adapter.model.parameters())) != set(map(id, self._weights)):  # A layer was replaced.
            self._walk()
        x = self._driven.inputs(x).to(adapter.device, adapter.dtype)
        y = labels_for(x, y, self._graph.nodes[-1].shape[0]).to(adapter.device)
        rates = rates and self._graph.nodes[0].steps == 1
        return -training_margins(self._graph.current(), x, y, threat, rates, fixed_statistics=True).lowest


def bounded_graph(driven: Driven, threat: Threat) -> Graph:
    """The model's graph, once bounds have been pushed through it. Raises `NotUnderstood` where they cannot be."""
    require_bounded(threat)
    x = first_samples(driven.dataset, 3).to(driven.adapter.device, driven.adapter.dtype)
    with torch.inference_mode(False), driven.adapter.runnable():
        graph = walk(driven.module(), x, frames=True if threat.norm == "shift" else None)
        with torch.no_grad():
            training_margins(graph, x, x.new_zeros(len(x), dtype=torch.long), threat, fixed_statistics=True)
    return graph
