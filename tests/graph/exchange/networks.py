"""Tiny built-in networks whose every layer fires."""

import torch
from torch import nn

import spikeproof
from spikeproof.graph.export import Shipment, export
from spikeproof.nn.backend import reference_kernels

SOFT = {"tau": "none", "initial": 0.5}
HARD = {"tau": "none", "reset": "hard"}


def images(count=8, shape=(1, 8, 8)):
    """Pixels on the 256 levels, or event counts for a shape with a time axis."""
    values = torch.rand(count, *shape, generator=torch.Generator().manual_seed(0))
    return (values * 3).floor() if len(shape) == 4 else (values * 255).round() / 255


@torch.no_grad()
def lively(name="spiking-convnet", shape=(1, 8, 8), width=1 / 16, **settings):
    """With batch norm and normalization that are not the identity, so that folding has work to do."""
    model = spikeproof.build(name, shape=shape, classes=4, width=width, **settings)
    generator = torch.Generator().manual_seed(1)
    if len(shape) == 3:
        model.layers.normalize.fit(images(32, shape))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.5, 1.5, generator=generator)
            module.bias.uniform_(0, 0.6, generator=generator)
        elif isinstance(module, nn.Linear):
            module.weight.normal_(generator=generator)
        elif hasattr(module, "branch_gain"):
            module.branch_gain.fill_(2.0)
    with reference_kernels():
        model.train()(images(32, shape))
    return model.eval()


def exported(network, x, out, original=None, **options):
    """The labels are the original's own predictions."""
    original = original or network
    return export(Shipment(network, original), x, original(x).argmax(1), out, **options)
