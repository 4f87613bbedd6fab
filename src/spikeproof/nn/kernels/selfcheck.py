"""Trying a device's kernel against the reference before it is trusted."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.kernels import fused
from spikeproof.nn.kernels.dynamics import SHAPES
from spikeproof.nn.kernels.planning import neuron_plan
from spikeproof.nn.step import Neuron, spike_train
from spikeproof.nn.surrogates import spike

_LEAKY, _HARD = Neuron(0.5, 1.0, False, 0.0), Neuron(1.0, 0.8, True, 0.3)
_CHANNELS = 48  # More than one tile holds.


def kernel_agrees(device: torch.device) -> bool:
    """Whether the kernel runs on `device` and gives the reference's spikes and gradients. Warns if not."""
    try:
        # A new thread is outside the caller's no_grad, autocast and activation checkpointing.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_compare, device).result()
            pool.submit(_compare_block, device).result()
    except Exception as error:
        warnings.warn(
            f"The fused neuron failed its check on {device}, so neurons there run in plain PyTorch, "
            f"which is slower. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _reference(currents: Tensor, neuron: Neuron, surrogate: str) -> Tensor:
    run = GradientRun(surrogate)
    return spike_train(currents, neuron, lambda distance: spike(distance, run.surrogate(None, distance, 0)))


def _compare(device: torch.device) -> None:
    currents, upstream = torch.randn(2, 4, 3, 400, generator=torch.Generator().manual_seed(0)).to(device)
    currents = (currents + 0.5).requires_grad_()
    for surrogate in SHAPES:
        for neuron in (_LEAKY, _HARD):
            found = fused.fire(currents, neuron_plan(neuron, GradientRun(surrogate), None, currents, None))
            expected = _reference(currents, neuron, surrogate)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            gradients = [torch.autograd.grad(spikes, currents, upstream) for spikes in (found, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def _compare_block(device: torch.device) -> None:
    """Few distinct inputs, so that no membrane lies within rounding of the threshold."""
    generator, norm = torch.Generator().manual_seed(0), nn.BatchNorm2d(_CHANNELS, device=device)
    norm.weight.data.copy_(torch.linspace(0.8, 1.3, _CHANNELS))
    norm.bias.data.fill_(0.2)
    plain = copy.deepcopy(norm)
    upstream = torch.randn(4, 2, 2, 2, _CHANNELS, generator=generator).to(device)
    for distinct in (1, 4):
        x = torch.randint(4, (distinct, 2, 4, 5, _CHANNELS), generator=generator)
        x = x.to(device).float().requires_grad_()
        found = fused.normalize_and_fire(
            x, norm, 4, True, neuron_plan(_LEAKY, GradientRun("triangle"), None, x, None)
        )
        currents = plain(x.flatten(0, 1).movedim(-1, 1)).unflatten(0, (distinct, 2)).expand(4, -1, -1, -1, -1)
        spikes = nn.functional.avg_pool2d(_reference(currents, _LEAKY, "triangle").flatten(0, 1), 2)
        expected = spikes.unflatten(0, (4, 2)).movedim(2, -1)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        results = [
            (*torch.autograd.grad(out, [x, *layer.parameters()], upstream), *layer.buffers())
            for out, layer in ((found, norm), (expected, plain))
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
