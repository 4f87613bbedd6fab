"""A trained `spiking-convnet` (tau 2, hard reset), rebuilt around the neurons of each library."""

import copy

import torch
from torch import nn

from spikeproof.nn import LIF
from tests.adapters.hand_made import bound_at_import, idiom

NEURON = {"tau": 2.0, "reset": "hard"}
STEPS = 4


class Convnet(nn.Module):
    """One step per call, or all of [T, N, ...] if the neurons take that."""

    def __init__(self, ours, neuron):
        super().__init__()
        ours = copy.deepcopy(ours)
        blocks = [module for module in ours.modules() if hasattr(module, "conv")]
        self.register_buffer("mean", ours.layers.normalize.mean)
        self.register_buffer("std", ours.layers.normalize.std)
        self.synapses = nn.ModuleList(nn.Sequential(block.conv, block.norm) for block in blocks)
        self.neurons = nn.ModuleList(neuron() for _ in blocks)
        self.head = ours.layers.head[-1]

    def forward(self, x):
        steps = x.shape[:-3]
        x = ((x - self.mean) / self.std).flatten(0, -4)
        for synapses, neurons in zip(self.synapses, self.neurons, strict=True):
            x = nn.functional.avg_pool2d(neurons(synapses(x).unflatten(0, steps)).flatten(0, -4), 2)
        return self.head(x.flatten(1)).unflatten(0, steps)


class NorseConvnet(Convnet):
    def forward(self, x, state=None):
        x, state = (x - self.mean) / self.std, list(state or [None] * len(self.neurons))
        for layer, synapses in enumerate(self.synapses):
            # The box neuron takes in half of its input.
            spikes, state[layer] = self.neurons[layer](2 * synapses(x), state[layer])
            x = nn.functional.avg_pool2d(spikes, 2)
        return self.head(x.flatten(1)), state


class HandMadeConvnet(Convnet):
    def __init__(self, ours, fire):
        super().__init__(ours, nn.Identity)
        self.fire = fire

    def forward(self, images):
        membranes, logits = [0.0] * len(self.synapses), 0.0
        for _ in range(STEPS):
            x = (images - self.mean) / self.std
            for layer, synapses in enumerate(self.synapses):
                membrane = 0.5 * membranes[layer] + synapses(x)
                spikes = self.fire(membrane)
                membranes[layer] = membrane * (1 - spikes)
                x = nn.functional.avg_pool2d(spikes, 2)
            logits = logits + self.head(x.flatten(1))
        return logits / STEPS


def in_spikingjelly(ours):
    from spikingjelly.activation_based.neuron import LIFNode

    return Convnet(ours, lambda: LIFNode(tau=2.0, decay_input=False, step_mode="m")), {
        "layout": "TN",
        "steps": STEPS,
    }


def in_snntorch(ours):
    from snntorch import Leaky

    model = Convnet(ours, lambda: Leaky(beta=0.5, reset_mechanism="zero", init_hidden=True))
    return model, {"loop": "audit", "steps": STEPS}


def in_norse(ours):
    from norse.torch import LIFBoxCell, LIFBoxParameters

    model = NorseConvnet(ours, lambda: LIFBoxCell(LIFBoxParameters(torch.tensor(0.5)), dt=1.0))
    return model, {"loop": "audit", "steps": STEPS}


def with_detached_reset(ours):
    """Our own model with the backward pass of snnTorch, which has no other. The forward pass is the same."""
    model = copy.deepcopy(ours)
    for layer in model.modules():
        if isinstance(layer, LIF):
            layer.detach_reset = True
    return model


# Each gives the model, and the options that drive it.
PORTS = {
    "spikingjelly": in_spikingjelly,
    "snntorch": in_snntorch,
    "norse": in_norse,
    "function": lambda ours: (HandMadeConvnet(ours, bound_at_import), {}),
    "idiom": lambda ours: (HandMadeConvnet(ours, idiom), {}),
}
