"""Certifying samples of a `ChipNetwork`, for every order of events."""

import math

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat
from spikeproof.graph import NotUnderstood
from spikeproof.graph.bounds.activity import Activity
from spikeproof.graph.bounds.checking import points_around
from spikeproof.graph.bounds.inputs import require_counts, require_labels
from spikeproof.graph.bounds.interval import earlier
from spikeproof.graph.bounds.proof import BATCH_ENTRIES, Proof
from spikeproof.graph.chip.network import ChipNetwork
from spikeproof.graph.chip.proof import count_bounds, keeps_class

ASSUMPTIONS = (
    "The certificate holds for every order of events in every layer, and for any delay, as long as no spike overtakes "
    "one from an earlier frame and none is dropped. It follows Sinabs' description of the chip, and no chip has run it."
)


@torch.no_grad()
def prove_any_order(network: ChipNetwork, x: Tensor, y: Tensor, threat: Threat) -> Proof:
    """For event counts x [N, T, ...], each of which may also move by the frames that `threat` allows."""
    x, y, cores = x.cpu(), y.cpu(), network.cores
    largest = x.shape[1] * max(math.prod(shape) for core in cores for shape in (core.inputs, core.neurons))
    size = max(1, BATCH_ENTRIES // largest)
    try:
        require_counts(x)
        require_labels(y, math.prod(cores[-1].neurons))
        parts = [
            _certify(network, *batch, threat) for batch in zip(x.split(size), y.split(size), strict=True)
        ]
    except NotUnderstood as reason:
        return Proof(None, str(reason))
    certified, *activity = map(torch.cat, zip(*parts, strict=True))
    return Proof(certified, note=ASSUMPTIONS, activity=Activity(*activity).most_of(certified))


def _certify(network: ChipNetwork, x: Tensor, y: Tensor, threat: Threat) -> tuple[Tensor, ...]:
    bounds = count_bounds(network.cores, x.reshape(*x.shape[:2], *network.cores[0].inputs), threat.reach)
    counts, activity = next(bounds), Activity.of_none(len(x))
    for core, spikes in zip(network.cores, bounds, strict=True):
        most, fewest = core.operations(counts.most), core.operations(counts.fewest)
        activity = activity.with_operations(torch.cat([most[-1:], most - earlier(fewest)]))
        inputs, counts, activity = counts, spikes, activity.with_spikes(spikes.most[-1])
    certified = keeps_class(network.cores[-1], inputs, counts, y)
    for allowed in (x, points_around(x, threat)):
        outputs = network(allowed)
        outside = (outputs < counts.fewest[-1].flatten(1)) | (outputs > counts.most[-1].flatten(1))
        if outside[counts.sound].any() or (outputs.argmax(1) != y)[certified].any():
            raise NotUnderstood("The proof is void: run event by event, the network left its bounds.")
    return certified, *activity
