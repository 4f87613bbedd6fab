"""Seeded families of small trained spiking networks, each with its data and its threat.

A seed draws the classes' prototypes, the samples and the weights. The search was tuned on `TUNING_SEEDS` alone.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.nn import LIF

CLASSES, SAMPLES, TRAINING_SAMPLES, UPDATES = 4, 60, 2000, 200
TUNING_SEEDS, REPORTED_SEEDS = (0,), (100,)


@dataclass(frozen=True)
class Design:
    """Under linf a sample is `inputs` numbers, shown at every step. Otherwise it has that many in each frame."""

    norm: Literal["linf", "l0", "shift"]
    eps: float
    inputs: int
    steps: int
    hidden: tuple[int, ...] = (32,)
    reset: Literal["soft", "hard"] = "hard"
    encoder: Literal["sigma-delta", "leaky", "latency"] | None = None
    readout: Literal["membranes", "counts", "first spikes"] = "membranes"
    adversarial: bool = False
    most: int = 1  # The largest count in a frame's entry, or under shift the events of a sample.


_ONE_STEP = Design("linf", 0.06, 16, 1)
_DIRECT = Design("linf", 0.06, 12, 4, (16,))
_ENCODED = Design("linf", 0.05, 10, 8, encoder="sigma-delta")
_SPARSE = Design("l0", 2, 18, 4, (32, 32))
_TIMED = Design("shift", 1, 12, 8, most=10)

FAMILIES = {
    "one-step": _ONE_STEP,
    "one-step-trained": replace(_ONE_STEP, eps=0.08, adversarial=True),
    "one-step-deep": replace(_ONE_STEP, eps=0.05, inputs=12, hidden=(20, 12)),
    "direct-hard": _DIRECT,
    "direct-soft-trained": replace(_DIRECT, eps=0.08, reset="soft", adversarial=True),
    "direct-counts": replace(_DIRECT, eps=0.05, reset="soft", readout="counts"),
    "sigma-delta": _ENCODED,
    "sigma-delta-counts": replace(_ENCODED, eps=0.04, reset="soft", readout="counts"),
    "leaky-encoder-trained": replace(
        _ENCODED, eps=0.06, steps=5, encoder="leaky", hidden=(32, 32), adversarial=True
    ),
    "latency": replace(_ENCODED, inputs=14, encoder="latency", reset="soft", readout="first spikes"),
    "flips": _SPARSE,
    "flips-counts": replace(_SPARSE, eps=3, readout="counts"),
    "flips-trained": replace(_SPARSE, eps=3, reset="soft", adversarial=True),
    "flips-first-spikes": replace(_SPARSE, inputs=40, steps=6, hidden=(32,), readout="first spikes"),
    "event-counts": replace(_SPARSE, inputs=16, hidden=(32,), reset="soft", most=3),
    "timing": _TIMED,
    "timing-counts": replace(_TIMED, hidden=(32, 32), reset="soft", readout="counts"),
    "timing-first-spikes": replace(_TIMED, readout="first spikes", adversarial=True, most=9),
}


class Network(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, widths = design, (design.inputs, *design.hidden, CLASSES)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.neuron = LIF(tau=2.0 if design.reset == "hard" else 4.0, reset=design.reset)
        self.encoder = LIF(tau=None) if design.encoder == "sigma-delta" else LIF(tau=3.0, threshold=0.7)

    def encode(self, x: Tensor) -> Tensor:
        """What the first weights get: [T, N, inputs]."""
        design = self.design
        if design.norm != "linf":
            return x.transpose(0, 1)
        if design.encoder == "latency":
            frames = torch.arange(design.steps)[:, None, None]
            return 3.0 * (((1 - x) * (design.steps - 1)).round() == frames)
        x = x.expand(design.steps, -1, -1)
        return self.encoder(x) - 0.5 if design.encoder else 2 * x - 1

    def current(self, layer: int, x: Tensor) -> Tensor:
        return 2 * self.layers[layer](x) + 0.5

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        for layer in range(len(self.design.hidden)):
            x = self.neuron(self.current(layer, x))
        if self.design.readout == "membranes":
            return self.current(-1, x).mean(0)
        spikes = self.neuron(self.current(-1, x))
        # The steps since the first spike, so that the neuron which fires first wins.
        return spikes.sum(0) if self.design.readout == "counts" else (1 - (1 - spikes).cumprod(0)).sum(0)


class Task(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor
    options: dict  # The audit's: the threat, and how to drive the model.


def draw(design: Design, seed: int, weights: dict[str, Tensor] | None = None) -> Task:
    """A network with its test samples. Without `weights` it is trained."""
    with seeds.global_seed("family", repr(design), seed):
        x, y = _samples(design, SAMPLES + TRAINING_SAMPLES)
        model = Network(design)
        if weights:
            model.load_state_dict(weights)
        else:
            _train(model, x[SAMPLES:], y[SAMPLES:])
    high = 1 if design.norm == "linf" else design.most
    options = {"eps": design.eps, "norm": design.norm, "range": (0, high)}
    return Task(model.eval().requires_grad_(False), x[:SAMPLES], y[:SAMPLES], options)


def _samples(design: Design, count: int) -> tuple[Tensor, Tensor]:
    y = torch.arange(count) % CLASSES
    if design.norm == "linf":
        prototypes = 0.2 + 0.6 * torch.rand(CLASSES, 2, design.inputs)
        noise = 0.08 * torch.randn(count, design.inputs)
        return (prototypes[y, torch.randint(2, (count,))] + noise).clamp(0, 1), y
    rates = torch.rand(CLASSES, design.steps, design.inputs)
    if design.norm == "l0":
        chances = (6 * rates[y] - 4).sigmoid()
        return (torch.rand(design.most, *chances.shape) < chances).sum(0).float(), y
    places = torch.multinomial(rates[y].flatten(1) ** 12, design.most)
    return torch.zeros_like(rates[y]).flatten(1).scatter(1, places, 1).view(count, design.steps, -1), y


@torch.enable_grad()
def _train(model: Network, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(UPDATES):
        rows = torch.randint(len(x), (64,))
        inputs = _attacked(model, x[rows], y[rows]) if model.design.adversarial else x[rows]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), y[rows]).backward()
        optimizer.step()


def _attacked(model: Network, x: Tensor, y: Tensor) -> Tensor:
    """The allowed input that raises the loss most to first order."""
    design, leaf = model.design, x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(leaf), y), leaf)
    if design.norm == "linf":
        return (x + design.eps * gradient.sign()).clamp(0, 1)
    if design.norm == "l0":
        flips = (gradient * (1 - 2 * x)).flatten(1).topk(int(design.eps)).indices
        return (x - torch.zeros_like(x).flatten(1).scatter(1, flips, 1).view_as(x)).abs()
    reach = int(design.eps)
    frames = F.max_pool1d(gradient.transpose(1, 2), 2 * reach + 1, 1, reach, return_indices=True)[1]
    return torch.zeros_like(x).scatter_add(1, frames.transpose(1, 2), x)
