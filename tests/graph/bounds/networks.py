"""Tiny networks, and every input that a threat allows around a sample."""

import itertools

import torch
from torch import nn

from spikeproof.attacks.threat import Threat
from spikeproof.graph import walk
from spikeproof.graph.bounds.arithmetic import FLOAT32
from spikeproof.graph.bounds.inputs import allowed_inputs
from spikeproof.graph.bounds.margins import bound_margins
from spikeproof.models.classifier import PerStep
from spikeproof.nn import LIF

NEURONS = {
    "counting": {"tau": None, "initial": 0.5},
    "counting-scaled": {"tau": None, "threshold": 0.3, "initial": -0.1},
    "leaky": {"tau": 2.0, "threshold": 0.5},
    "hard": {"tau": None, "threshold": 0.7, "reset": "hard"},
    "leaky-hard": {"tau": 3.0, "threshold": 0.4, "reset": "hard", "initial": 0.2},
}


class Stack(nn.Module):
    """`layers` on [T, N, ...]. Without `steps` the input is frames [N, T, ...]."""

    def __init__(self, *layers, steps=None):
        super().__init__()
        self.steps = steps
        self.layers = nn.Sequential(
            *(layer if isinstance(layer, LIF) else PerStep(layer) for layer in layers)
        )

    def forward(self, x):
        return self.layers(x.expand(self.steps, *x.shape) if self.steps else x.transpose(0, 1)).mean(0)


def dense(inputs, neuron, seed, steps=None, hidden=(6, 5)):
    torch.manual_seed(seed)
    layers = []
    for before, after in itertools.pairwise((inputs, *hidden)):
        layers += [nn.Linear(before, after), LIF(**NEURONS[neuron])]
        nn.init.normal_(layers[-2].weight, std=0.5)
    return Stack(*layers, nn.Linear(hidden[-1], 3), steps=steps).eval()


def margins(model, x, y):
    with torch.no_grad():
        logits = model(x).double()
    return logits.gather(1, y.expand(len(x))[:, None]) - logits


@torch.no_grad()
def bounds(model, x, y, threat, arithmetic=FLOAT32):
    graph = walk(model, x, frames=True if threat.norm == "shift" else None).map(torch.Tensor.double)
    return bound_margins(graph, allowed_inputs(graph, x.double(), threat), y, arithmetic).lowest


def grid(x, eps, points):
    """A regular grid over the box around one sample, corners included."""
    axes = [torch.linspace(max(0, v - eps), min(1, v + eps), points) for v in x.flatten().tolist()]
    return torch.cartesian_prod(*axes).view(-1, *x.shape), Threat("linf", eps + 1e-7)


def sparse_changes(x, budget, high):
    """Every input with whole values up to `high` that differs from the sample in at most `budget` entries."""
    found = []
    for places in itertools.combinations(range(x.numel()), budget):
        for values in itertools.product(range(high + 1), repeat=budget):
            found.append(x.flatten().index_put((torch.tensor(places),), torch.tensor(values).float()))
    return torch.stack(found).view(-1, *x.shape), Threat("l0", budget, 0, high)


def retimings(x, reach):
    """Every way to move each event of frames [T, F] by at most `reach` frames."""
    events = [(t, f) for t, f in x.nonzero().tolist() for _ in range(int(x[t, f]))]
    options = [range(max(0, t - reach), min(len(x), t + reach + 1)) for t, _ in events]
    times = torch.tensor(list(itertools.product(*options)))
    places = times * x.shape[1] + torch.tensor([f for _, f in events])
    moved = torch.zeros(len(times), x.numel()).scatter_add(1, places, torch.ones(places.shape))
    return moved.view(-1, *x.shape), Threat("shift", reach, 0, float("inf"))
