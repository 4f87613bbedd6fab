"""A network for small sets of spike trains, on which a hidden layer that learns would overfit."""

import math

import torch
from torch import nn

from spikeproof.models.blueprint import Blueprint
from spikeproof.models.classifier import PerStep

# The inputs of each neuron, and the range of their summed weights, in thresholds. The range is wide, so that
# faint and strong samples both find neurons between silence and full rate.
FAN_IN, LEAST_GAIN, MOST_GAIN = 3, 2, 32


def fixed(plan: Blueprint) -> dict[str, nn.Module]:
    """A linear head on 1,024 neurons that never learn, each excited by three random inputs."""
    inputs, hidden = math.prod(plan.shape), plan.channels(1024)
    chosen = torch.rand(hidden, inputs).argsort(1) < FAN_IN
    gains = torch.logspace(math.log10(LEAST_GAIN), math.log10(MOST_GAIN), hidden)[:, None]
    shares = (1 - torch.rand(hidden, inputs)) * chosen
    stem, head = nn.Linear(inputs, hidden, bias=False), nn.Linear(hidden, plan.classes)
    stem.weight.requires_grad_(False).copy_(gains * shares / shares.sum(1, keepdim=True))
    nn.init.zeros_(head.weight)
    return {"stem": nn.Sequential(PerStep(nn.Flatten(), stem), plan.activation()), "head": PerStep(head)}
