"""Small models whose answers are known, and a way to run one attack on them."""

import inspect

import torch
from torch import nn

import spikeproof
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.catalog import ATTACKS
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.seeds import global_seed

IMAGE, FRAMES = (2, 8, 8), (3, 2, 8, 8)
SHORT = {"steps": 4, "queries": 20, "rounds": 2, "tries": 4, "targets": 2}


def launch(name, model, x, y, threat, access=None, seeds=None, **settings):
    """The attack's proposals, and the target that counted its passes."""
    attack, adapter = ATTACKS[name], Adapter(model)
    target = Target(adapter, x, y, threat, access or Access(batch_size=max(len(x), 64)), seeds)
    with adapter.prepared(x):
        return attack.function(target, x.clone(), y, threat, **settings), target


def run(name, model, x, y, threat, access=None, seeds=None, **settings):
    return launch(name, model, x, y, threat, access, seeds, **settings)[0]


def short(name):
    """Settings that cut an attack down to a few passes."""
    return {
        key: value
        for key, value in SHORT.items()
        if key in inspect.signature(ATTACKS[name].function).parameters
    }


def linear(shape=IMAGE, classes=5, seed=0):
    """Centred on grey, so that every class is predicted now and then."""
    with global_seed(seed):
        layer = nn.Linear(torch.Size(shape).numel(), classes).requires_grad_(False)
    layer.weight *= 8
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return nn.Sequential(nn.Flatten(), layer)


def spiking(shape=IMAGE):
    """Untrained, with batch norm fitted to the inputs so that every layer fires."""
    model = spikeproof.build("spiking-convnet", shape=shape, classes=5, width=0.25, steps=3, seed=1)
    x = inputs(shape, 32)
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                norm.bias.fill_(0.7)
        model.train()(x)
        model.layers.head[1].bias -= model.eval()(x).mean(0)
    return model


def inputs(shape=IMAGE, count=6, seed=0, low=0.0, high=1.0):
    """Images that touch both ends of their range; with four axes, sparse counts of up to 3 events."""
    noise = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))
    if len(shape) == 4:
        return (10 * noise - 6).floor().clamp_min(0)
    return low + (high - low) * (1.2 * noise - 0.1).clamp(0, 1)


def labels(model, x):
    with torch.no_grad():
        return model(x).argmax(1)


def threat_for(norm, shape=IMAGE, eps=None):
    eps = {"linf": 0.05, "l2": 0.5, "l0": 5, "shift": 1}[norm] if eps is None else eps
    return Threat(norm, eps, high=torch.inf if len(shape) == 4 else 1.0)


def distance_to_boundary(model, x, y, norm):
    """[N]: the least change that fools a linear model, if the range does not interfere."""
    weight, logits = model[1].weight, model(x)
    lengths = torch.linalg.vector_norm(weight[y][:, None] - weight, 1 if norm == "linf" else 2, dim=2)
    return ((logits.gather(1, y[:, None]) - logits) / lengths).nan_to_num(torch.inf).amin(1)


def best_lead(model, x, y, threat):
    """[N]: the highest margin within the threat on a linear model; under L2, if the range does not interfere.

    Under l0 each entry may take any value from 0 to 1.
    """
    weight, logits, flat = model[1].weight, model(x), x.flatten(1)[:, None]
    normals = weight - weight[y][:, None]
    if threat.norm == "l2":
        gain = threat.eps * normals.norm(dim=2)
    elif threat.norm == "linf":
        corner = (flat + threat.eps * normals.sign()).clamp(threat.low, threat.high)
        gain = (normals * (corner - flat)).sum(2)
    elif threat.norm == "shift":
        by_frame, reach = normals.unflatten(2, (x.shape[1], -1)), int(threat.eps)
        worst = torch.stack(
            [by_frame[:, :, max(t - reach, 0) : t + reach + 1].amax(2) for t in range(x.shape[1])], 2
        )
        gain = ((worst.flatten(2) - normals) * flat).sum(2)
    else:
        gain = (normals * ((normals > 0).float() - flat)).topk(int(threat.eps)).values.sum(2)
    return (logits - logits.gather(1, y[:, None]) + gain).scatter(1, y[:, None], -torch.inf).amax(1)


class Mapped(nn.Module):
    """A model whose logits pass through a function. It keeps every input that it is given."""

    def __init__(self, model, function=lambda logits: logits):
        super().__init__()
        self.model, self.function, self.seen = model, function, []

    def forward(self, x):
        self.seen.append(x.detach().clone())
        return self.function(self.model(x))


def unbreakable(model):
    """The same model, in which class 0 always wins."""
    return Mapped(model, lambda logits: logits + 1000 * (torch.arange(logits.shape[1]) == 0))


def linear_case(classes=5, count=6, shape=IMAGE):
    """A linear model with inputs far from the ends of the range, and its own labels."""
    model, x = linear(shape, classes), inputs(shape, count, low=0.4, high=0.6)
    return model, x, labels(model, x)
