"""Small graphs with every kind of neuron and layer, made by hand."""

import math

import torch

from spikeproof.graph import Graph, Node, layers
from spikeproof.graph.run import GraphNetwork
from spikeproof.nn.step import Neuron, integrator

STEPS, IMAGE, CLASSES = 5, (2, 4, 4), 3
BY_CHANNEL = torch.tensor([0.5, 0.75, 1.0]).view(3, 1, 1)
NEURONS = {
    "soft": Neuron(1.0, 1.0, initial=0.5),
    "hard": Neuron(1.0, 1.0, True, initial=0.25),
    "leaky": Neuron(0.75, 1.0, strict=True),
    "late": Neuron(0.9, 1.0, timing="late", strict=True),
    "withheld": Neuron(0.9, 0.5, timing="withheld", strict=True),
    "resting": Neuron(0.5, 0.5, True, -0.25, gain=0.5, drift=-0.125, reset_value=-0.25),
    "by channel": Neuron(BY_CHANNEL, BY_CHANNEL.flip(0), True, gain=BY_CHANNEL),
    "by neuron": Neuron(0.5, 0.5, True, gain=torch.linspace(0.5, 1, 16).view(4, 4)),
    "synapse": Neuron(0.75, 1.0, True, gain=0.5, drift=0.1, synapse=integrator(0.5)),
    "soft synapse": Neuron(0.75, 1.0, synapse=integrator(0.5)),
    "several": Neuron(1.0, 0.5, most_spikes=math.inf),
    "floor": Neuron(1.0, 0.5, most_spikes=math.inf, floor=-0.5),
    "leaky several": Neuron(0.75, 0.5, most_spikes=math.inf),
}


class Builder:
    """Each call adds a layer after the last one, or after the nodes `inputs`, and gives its number."""

    def __init__(self, frames, shape=IMAGE):
        self.nodes = [Node("input", layers.Input(frames), (), STEPS if frames else 1, shape)]
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, layer, *inputs):
        inputs = inputs or (len(self.nodes) - 1,)
        out = layer(*(torch.zeros(self.nodes[n].steps, 1, *self.nodes[n].shape) for n in inputs))
        self.nodes.append(Node(f"layer{len(self.nodes)}", layer, inputs, len(out), tuple(out.shape[2:])))
        return len(self.nodes) - 1

    def normal(self, *shape, scale=0.3):
        return torch.randn(shape, generator=self.generator) * scale

    def conv(self, channels, *inputs, kernel=3, padding=(1, 1), groups=1):
        taken = self.nodes[inputs[0] if inputs else -1].shape[0] // groups
        weight, bias = self.normal(channels, taken, kernel, kernel), self.normal(channels) + 0.2
        return self(layers.Conv(weight, bias, (1, 1), padding, (1, 1), groups), *inputs)

    def dense(self, size):
        taken = math.prod(self.nodes[-1].shape)
        self(layers.Reshape((taken,)))
        weight = self.normal(size, taken, scale=2 / taken**0.5)
        return self(layers.Linear(weight - weight.mean(1, keepdim=True), self.normal(size, scale=0.05)))

    def fire(self, neuron=NEURONS["soft"]):
        return self(layers.Fire(neuron, STEPS))

    def done(self, readout=None):
        self(readout or layers.Total(STEPS, mean=True))
        return GraphNetwork(Graph(tuple(self.nodes)))


def with_neuron(name, frames):
    add = Builder(frames)
    add.conv(3)
    add.fire(NEURONS[name])
    add.conv(3)
    add.fire(NEURONS[name])
    add.dense(CLASSES)
    return add.done()


def with_layers(name, frames):
    add, readout = Builder(frames), None
    first = add.conv(4)
    match name:
        case "reshape":
            add(layers.Reshape((64,)))
        case "two convolutions":
            add.conv(4, padding="same")
        case "two matrices":
            add.dense(12)
            add.dense(8)
        case "pooled currents":
            add(layers.AveragePool((2, 2), (2, 2)))
        case "max pooling":
            add(layers.Affine(torch.tensor([1.0, -1, 2, -0.5]).view(4, 1, 1), 0.1))
            add(layers.MaxPool((2, 2), (2, 2), (0, 0), (1, 1), False))
    spikes = add.fire()
    match name:
        case "groups":
            add.conv(4, groups=2)
            add.fire()
        case "residual":
            add(layers.Add(), add.conv(4), first)
            add(layers.Add(), add.fire(), spikes)
        case "concatenation":
            add.conv(2)
            add(layers.Concat(0), spikes, add.fire())
            add.conv(2)
            add.fire()
        case "permutation":
            add(layers.Select(torch.arange(64).view(4, 4, 4).permute(1, 2, 0)))
        case "transposed":
            add(
                layers.TransposedConv(
                    add.normal(4, 1, 3, 2), add.normal(2), (2, 2), (1, 2), (1, 0), 2, (1, 1)
                )
            )
            add.fire()
    add.dense(CLASSES)
    match name:
        case "spiking output":
            add(layers.Affine(1.0, 0.5))
            add.fire()
        case "last membrane":
            add(layers.Integrate(integrator(), STEPS))
            readout = layers.LastStep(STEPS)
        case "peak":
            add(layers.Integrate(integrator(0.75, 0.25), STEPS))
            readout = layers.Peak(STEPS)
    return add.done(readout)


LAYERS = [
    *("reshape", "two convolutions", "two matrices", "pooled currents", "max pooling", "groups", "residual"),
    *("concatenation", "permutation", "transposed", "spiking output", "last membrane", "peak"),
]


def network(name, frames):
    return (with_neuron if name in NEURONS else with_layers)(name, frames)


def samples(frames, count=48):
    """Pixels on the 256 levels, or sparse events."""
    generator = torch.Generator().manual_seed(1)
    if not frames:
        return (torch.rand(count, *IMAGE, generator=generator) * 255).round() / 255
    rates = torch.rand(count, 1, *IMAGE, generator=generator) ** 4
    return torch.poisson(rates.expand(-1, STEPS, -1, -1, -1), generator)
