"""Running a neuron on the kernel and on the reference."""

import copy
import itertools

import torch
from torch import nn

from spikeproof.defenses.dither import DitheredLIF
from spikeproof.nn import LIF, swap_gradient
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.blocks import ConvBlock
from spikeproof.nn.kernels import counts
from spikeproof.nn.kernels.dynamics import SHAPES
from spikeproof.nn.rates import with_gradient_of


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def spikes_and_gradient(layer, currents, upstream=None):
    currents = currents.detach().requires_grad_()
    spikes = layer(currents)
    upstream = noise(*spikes.shape, seed=1).to(spikes) if upstream is None else upstream
    return spikes, torch.autograd.grad(spikes, currents, upstream)[0]


def assert_kernel_matches(layer, currents, rule="triangle", upstream=None, tolerance=1e-4):
    """Two passes, so that an adaptive rule's second one reads what its first wrote."""

    def passes():
        with swap_gradient(layer, rule):
            return [spikes_and_gradient(layer, x, upstream) for x in (currents / 2, currents)]

    with reference_kernels():
        expected = passes()
    for (spikes, gradient), (expected_spikes, expected_gradient) in zip(passes(), expected, strict=True):
        torch.testing.assert_close(spikes, expected_spikes, rtol=0, atol=0)
        torch.testing.assert_close(gradient, expected_gradient, rtol=tolerance, atol=tolerance)


def block(channels=5, pool=True, neuron=None, **norm_options):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(channels, **norm_options)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        if tensor is not None:
            tensor.data.uniform_(0.3, 1.2)
    pool = nn.AvgPool2d(2) if pool is True else pool
    return ConvBlock(nn.Conv2d(2, channels, 3, padding=1, bias=False), norm, neuron or LIF(tau=2), pool)


def sequence(steps=3, samples=4, height=6, width=6):
    return 2 * noise(steps, samples, 2, height, width, seed=1)


def everything(model, x, steps=None):
    """Output, all gradients and all buffers of one pass through a copy of `model`."""
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    out = model(x if steps is None else x.expand(steps, *x.shape[1:]))
    weights = noise(out.shape, seed=2).to(out)
    return out, *torch.autograd.grad((out * weights).sum(), [x, *model.parameters()]), *model.buffers()


def assert_matches_reference(model, x, steps=None):
    out, *rest = everything(model, x, steps)
    with reference_kernels():
        expected_out, *expected = everything(model, x, steps)
    assert 0 < out.mean() < 1
    rounding = 0 if isinstance(model.activation, LIF) else 1e-5
    torch.testing.assert_close(out, expected_out, rtol=0, atol=rounding)
    for found, wanted in zip(rest, expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5 * max(1, wanted.abs().max().item()))


def assert_neurons_match(device):
    currents = (noise(3, 2, 300) + 0.6).to(device)
    for rule, reset in itertools.product([*SHAPES, "hart:0.5", "rga"], ["soft", "hard"]):
        assert_kernel_matches(LIF(3, 0.7, reset, 0.2), currents, rule)
    assert_kernel_matches(LIF(detach_reset=True), currents[0].expand(5, -1, -1), "arctan:7")
    assert_kernel_matches(LIF(detach_membrane=True), currents, upstream=currents[0].expand_as(currents))
    assert_kernel_matches(LIF(), currents[:1, :1, :1])
    for dtype in (torch.float16, torch.bfloat16):
        assert_kernel_matches(LIF(), currents.to(dtype), tolerance=1e-2)


def assert_blocks_match(device):
    """Odd sizes, and more channels than one tile holds."""
    for constant, pool, training in itertools.product([True, False], [True, None], [True, False]):
        neuron = LIF(2, reset="hard" if pool else "soft", surrogate="arctan" if training else "assg")
        model = block(35, pool, neuron).train(training).to(device)
        x = sequence(1 if constant else 3, 2, 3, 5).to(device)
        assert_matches_reference(model, x, 3 if constant else None)
    for constant in (True, False):
        model = block(35, True, DitheredLIF(LIF(None, initial=0.5), 1.0)).to(device)
        assert_matches_reference(
            model, sequence(1 if constant else 3, 2, 3, 5).to(device), 3 if constant else None
        )
    for activation, pool, constant in ((nn.ReLU(), True, False), (nn.Hardtanh(0.0, 1.0), None, True)):
        x = sequence(1 if constant else 2, 2, 3, 5).to(device)
        assert_matches_reference(block(35, pool, activation).to(device), x, 2 if constant else None)


def operators_run(model, x):
    with torch.autograd.profiler.profile() as profile:
        model(x)
    return [event.name for event in profile.function_events]


def assert_rates_match(device):
    """The bounds on firing rates, against a staircase that has the slope of a ramp."""
    edges, (centre, radius, *upstream) = torch.tensor([0.1, 0.5, 0.8]), noise(4, 1, 7, 40, 3, 4).to(device)
    scale, shift = noise(2, 40).to(device)
    leaves = [tensor.clone().requires_grad_() for tensor in (centre, radius.abs() / 4, scale, shift)]

    def formula(centre, radius, scale, shift):
        middle, reach = (
            centre * scale[:, None, None] + shift[:, None, None],
            radius * scale.abs()[:, None, None],
        )
        low, high = (
            with_gradient_of((end[..., None] >= edges.to(device)).float().mean(-1), end.clamp(0, 1))
            for end in (middle - reach, middle + reach)
        )
        return (high + low) / 2, (high - low) / 2

    fields = {"steps": 1, "edges": edges, "most": 1.0, "below": 0.0, "above": 0.0}
    both = counts.bound_spikes(*leaves, torch.ones_like(scale), **fields), formula(*leaves)
    results = [(*ends, *torch.autograd.grad(ends, leaves, upstream)) for ends in both]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
