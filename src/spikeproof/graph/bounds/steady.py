"""What a neuron does under a constant current, which lets one step stand in for all on still images.

Below some current it never fires, and from another on it fires at every step. Between them lies its *band*.
"""

from functools import lru_cache

import torch
from torch import Tensor

from spikeproof.graph.bounds.neurons import counts_spikes
from spikeproof.nn.step import Neuron, Number, neuron_step, spike_train

GRID = 1024  # Currents that are tried at once, in each of the two rounds of a search.


def band(neuron: Neuron, steps: int, like: Tensor) -> tuple[Number, Number]:
    """The two currents. They follow a learnt leak or threshold, and have its gradient.

    A neuron that counts its spikes, or fires several, gets those that add nothing and one threshold.
    """
    if (counts_spikes(neuron) or neuron.most_spikes > 1) and not neuron.synapse:
        return -neuron.drift / neuron.gain, (neuron.threshold - neuron.drift) / neuron.gain
    if not (tensors := tensors_of(neuron)):
        return _fixed_band(neuron, steps)
    return _band(neuron, steps, like.new_zeros(torch.broadcast_shapes(*(t.shape for t in tensors))))


def onset(neuron: Neuron, steps: int, like: Tensor) -> tuple[Number, Number]:
    """The start of the band, a threshold wide at most. Behind a slow synapse the rest is beyond usual currents."""
    first, last = band(neuron, steps, like)
    width, limit = torch.as_tensor(last - first), torch.as_tensor(neuron.threshold)
    return first, first + torch.where((limit > 0) & (limit < width), limit, width)


def edges(neuron: Neuron, steps: int) -> Tensor:
    """For each count from 1 to `steps`, where it begins, as a share of the band. All neurons must be alike."""
    return _edges(neuron, steps) if tensors_of(neuron) else _fixed_edges(neuron, steps)


def tensors_of(neuron: Neuron) -> list[Tensor]:
    return [number for number in (*neuron, *(neuron.synapse or ())) if isinstance(number, Tensor)]


def _band(neuron: Neuron, steps: int, zeros: Tensor) -> tuple[Tensor, Tensor]:
    """While the spikes are all 0, or all 1, the membrane is linear in the current."""
    neuron = neuron._replace(
        strict=False, most_spikes=1, floor=None, timing="at once" if neuron.hard_reset else neuron.timing
    )
    currents, ends = torch.stack([zeros, zeros + 1]), []
    for fire in (torch.zeros_like, torch.ones_like):
        state, needed = None, []
        for _ in range(steps):
            _, _, distance, _, state = neuron_step(neuron, state, currents, fire=fire)
            needed.append(distance[0] / (distance[0] - distance[1]).clamp(max=-1e-6))
        ends.append(torch.stack(needed))
    first, last = ends[0].amin(0), ends[1].amax(0)
    # With one step or no memory the two are one, and a gradient needs some width.
    widening = (last.abs().clamp(min=1e-3) / 4 - (last - first)).relu() / 2
    return first - widening, last + widening


@torch.no_grad()
def _edges(neuron: Neuron, steps: int) -> Tensor:
    wanted, below, width = torch.arange(1, steps + 1)[:, None], torch.full((1, 1), -1.0), 4.0
    first, last = (float(end) for end in band(neuron, steps, below))
    for _ in range(2):
        width /= GRID
        currents = first + (below + width * torch.arange(1, GRID + 1)) * (last - first)
        counts = spike_train(currents.flatten().expand(steps, -1), neuron).sum(0).view(-1, GRID)
        below = below + width * (counts < wanted).sum(1, keepdim=True)
    return below[:, 0] + width


@lru_cache(64)
def _fixed_band(neuron: Neuron, steps: int) -> tuple[float, float]:
    first, last = _band(neuron, steps, torch.zeros(()))
    return float(first), float(last)


_fixed_edges = lru_cache(64)(_edges)
