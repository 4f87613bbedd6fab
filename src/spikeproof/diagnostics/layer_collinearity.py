"""GTC per layer and overall, under both ways of splitting the gradient over time."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.defenses.base import cross_entropy
from spikeproof.diagnostics.collinearity import (
    by_step,
    cosine_matrix,
    mean_collinearity,
    network_weights,
    step_components,
)
from spikeproof.diagnostics.observing import layer_name
from spikeproof.models.classifier import step_logits
from spikeproof.nn.modes import hooked, modules_of
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import fixed_draws
from spikeproof.records.diagnosis import Collinearity, GradientSplit


def measure_collinearity(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], per_step_loss: bool, seed: int
) -> Collinearity:
    by_logits, by_spikes = [], []
    for number, (x, y) in enumerate(batches):
        draw = seeds.derive(seed, "gtc", number)
        with fixed_draws(model, draw, "diagnosis", device=x.device):
            by_logits.append(_cosines(step_components(model, x, y, per_step_loss)))
        by_spikes.append(_cosines(spike_components(model, x, y, per_step_loss, draw)))
    return Collinearity(batch_size=len(y), by_logits=_averaged(by_logits), by_spikes=_averaged(by_spikes))


def spike_components(
    model: nn.Module, x: Tensor, y: Tensor, per_step_loss: bool = True, draw: int = 0
) -> dict[str, Tensor]:
    """The terms of Eq. 10 for each parameter, as [T, size]. They sum to the gradient.

    G[t] is what reaches a weight from step t of the next spikes above it (or of the logits, if none
    follow). So the graph is cut above every neuron, and each piece is given its true gradient at step t.
    """
    weights = network_weights(model)
    whole = _spikes_and_logits(model, x, draw, cut=False)
    slopes = torch.autograd.grad(cross_entropy(whole[-1], y, per_step_loss), whole, materialize_grads=True)
    pieces = _spikes_and_logits(model, x, draw, cut=True)
    live = [n for n, piece in enumerate(pieces) if piece.requires_grad]
    outputs, upstream = [pieces[n] for n in live], [slopes[n] for n in live]
    return dict(zip(weights, by_step(outputs, upstream, [*weights.values()]), strict=True))


def _spikes_and_logits(model: nn.Module, x: Tensor, draw: int, cut: bool) -> list[Tensor]:
    outputs = []

    def keep(layer: LIF, inputs: tuple, spikes: Tensor) -> Tensor | None:
        if not (cut or spikes.requires_grad):
            spikes.requires_grad_()
        outputs.append(spikes)
        return spikes.detach() if cut else spikes.clone()

    with hooked(modules_of(model, LIF), after=keep), fixed_draws(model, draw, "diagnosis", device=x.device):
        logits = step_logits(model, x)
    return [*outputs, logits]


def _cosines(components: dict[str, Tensor]) -> dict[str | None, Tensor]:
    """[T, T] for each layer, and for all weights under the key None."""
    layers = defaultdict(list)
    for name, component in components.items():
        layers[layer_name(name.rpartition(".")[0])].append(component)
    return {None: cosine_matrix(components.values())} | {name: cosine_matrix(c) for name, c in layers.items()}


def _averaged(batches: list[dict[str | None, Tensor]]) -> GradientSplit:
    means = {key: torch.stack([batch[key] for batch in batches]).mean(0) for key in batches[0]}
    layers = {
        name: mean_collinearity(cosines) if cosines.any() else None for name, cosines in means.items() if name
    }
    return GradientSplit(gtc=mean_collinearity(means[None]), layers=layers, cosines=means[None].tolist())
