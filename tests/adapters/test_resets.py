"""With the reset cut, every kind of neuron gives the gradient that ours gives with `detach_reset`."""

from functools import partial

import pytest
import torch

import spikeproof
from spikeproof.adapters import adapter_for
from spikeproof.attacks.losses import margin
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.setup.options import split_options
from spikeproof.nn import LIF
from spikeproof.nn.gradients import ARCTAN
from tests.adapters.kit import library
from tests.adapters.ports import NEURON, PORTS

X, Y = torch.rand(4, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(4)


def lively():
    model = spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=4, width=0.25).eval()
    for module in model.modules():
        if isinstance(module, LIF):
            module.tau, module.reset = NEURON["tau"], NEURON["reset"]
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.fill_(4)
            module.bias.data.fill_(0.5)
    return model


def gradients(model, options):
    """With the reset cut, and then as the model has it."""
    adapter = adapter_for(model, split_options(options)[1])
    with adapter.prepared(X):
        targets = [
            Target(adapter, X, Y, Threat("linf", 0), Access(Route(ARCTAN(4.0), detach_reset=cut)))
            for cut in (True, False)
        ]
        return [target.gradient(X, partial(margin, y=Y)).gradient for target in targets]


@pytest.mark.parametrize("port", PORTS)
def test_the_reset_is_cut_for_one_call(port):
    if port in ("spikingjelly", "snntorch", "norse"):
        library(port)
    (cut, whole), theirs = gradients(lively(), {}), gradients(*PORTS[port](lively()))
    close = partial(torch.allclose, rtol=1e-3, atol=1e-4 * float(cut.abs().max()))
    assert not close(cut, whole)
    assert close(theirs[0], cut) and close(theirs[1], cut if port == "snntorch" else whole)
