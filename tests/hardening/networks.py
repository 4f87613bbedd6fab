"""Small networks as users write them, for 8×8 images in three classes."""

import torch
from torch import nn

from tests.adapters.hand_made import Stateful


def hand_made(hidden=16):
    """One step per call, and nothing in it clears its membranes."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, hidden), nn.BatchNorm1d(hidden), Stateful(), nn.Linear(hidden, 3)
    )


def spikingjelly():
    from spikingjelly.activation_based import layer, neuron

    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16)),
        *(neuron.LIFNode(), layer.Dropout(0.1), nn.Linear(16, 3)),
    )


class WithOurNeurons(nn.Module):
    def __init__(self):
        from spikeproof.nn import LIF

        super().__init__()
        self.hidden, self.norm = nn.Linear(64, 16), nn.BatchNorm1d(16)
        self.neurons, self.head = LIF(2.0, reset="hard"), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.neurons(self.norm(self.hidden(x.flatten(1))).expand(3, -1, -1))).mean(0)


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


BY_STEP = {"loop": "audit", "steps": 3}
