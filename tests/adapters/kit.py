"""One small network, written out by hand, against which every other way of writing it is checked."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

from spikeproof import seeds
from spikeproof.adapters import adapter_for
from spikeproof.adapters.foreign.adapter import COPIED
from spikeproof.nn import LIF
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.surrogates import Slope, arctan, spike
from spikeproof.records.flags import Driving

STEPS = 3  # As many as the samples from which the adapter learns, so that shapes alone say nothing.
LEAK = 0.5


def need_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("This torch no longer has torch.jit.script.", allow_module_level=True)


def library(name):
    """Skips the test where the library cannot be imported, as Norse cannot without TorchScript."""
    if name.startswith("norse"):
        need_torchscript()
    return pytest.importorskip(name)


def images(count=STEPS, seed=0):
    return torch.rand(count, 1, 6, 6, generator=seeds.generator(seed))


class Layers(nn.Module):
    """conv, norm, neurons, hidden, neurons, head. Every subclass has the same weights."""

    def __init__(self):
        super().__init__()
        with seeds.global_seed(1):
            self.conv, self.norm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)
            self.hidden, self.head = nn.Linear(64, 16), nn.Linear(16, 5)
        self.norm.running_var.fill_(0.1)
        self.hidden.weight.data *= 4
        self.eval()

    def first(self, x):
        return self.norm(self.conv(x))

    def second(self, spikes):
        return self.hidden(spikes.flatten(-3))


class Unrolled(Layers):
    """Hard reset to 0 at threshold 1. `fire` maps the membrane to spikes."""

    def __init__(self, fire=None, detach_reset=False):
        super().__init__()
        self.fire = fire or (lambda membrane: spike(membrane - 1, Slope(arctan, 3.0)))
        self.detach_reset = detach_reset

    def step(self, carried, current):
        membrane = LEAK * carried + current
        spikes = self.fire(membrane)
        return spikes, membrane * (1 - (spikes.detach() if self.detach_reset else spikes))

    def forward(self, x):
        first = second = logits = 0
        for _ in range(STEPS):
            spikes, first = self.step(first, self.first(x))
            spikes, second = self.step(second, self.second(spikes))
            logits = logits + self.head(spikes)
        return logits / STEPS


class WithOurNeurons(Layers):
    def __init__(self, **settings):
        super().__init__()
        self.one, self.two = (LIF(tau=1 / (1 - LEAK), reset="hard", **settings) for _ in range(2))

    def forward(self, x):
        spikes = self.one(self.first(x).repeat(STEPS, 1, 1, 1, 1))
        return self.head(self.two(self.second(spikes))).mean(0)


@contextmanager
def adapted(model, x=None, **options):
    adapter = adapter_for(model, Driving(**options))
    with adapter.prepared(images() if x is None else x):
        yield adapter


def gradient_of(forward, x):
    x = x.clone().requires_grad_()
    logits = forward(x)
    loss = (logits * torch.arange(logits.shape[1])).sum()
    gradient = (
        torch.autograd.grad(loss, x, materialize_grads=True)[0] if loss.requires_grad else 0 * x.detach()
    )
    return logits.detach(), gradient


def through(adapter, x, rule=None, straight=False):
    """Logits and input gradient by way of the adapter. `rule` is a spike gradient's name or a run."""
    run = GradientRun(rule) if isinstance(rule, str) else rule
    with (
        adapter.swapped(run) if run else nullcontext(),
        adapter.straight_through() if straight else nullcontext(),
    ):
        if run:
            run.begin_pass()
        return gradient_of(adapter.forward, x)


def counts(adapter):
    layers = adapter.spiking_layers()
    return layers.found, layers.swapped, len(layers.unreached)


def assert_same_gradient(found, expected):
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def assert_copied(adapter, x, rules=("arctan:3",)):
    """There is a faster copy, and on x it has the model's logits and gradients."""
    faster = adapter.with_copies(x[:3])
    for rule in rules:
        passes = []
        for each in (faster, adapter):
            with each.detached_resets(), each.draw(1):
                passes.append(through(each, x, rule))
        torch.testing.assert_close(passes[0][0], passes[1][0])
        assert_same_gradient(passes[0][1], passes[1][1])
    assert [note for note in adapter.notes if "faster copy" in note] == [COPIED]
