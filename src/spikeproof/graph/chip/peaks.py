"""The highest charges of a first core, from the events that really occur.

Frames of events are nearly empty, so on a CPU this costs a small part of the convolutions in `training`, which
are its reference.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph.chip.core import Core
from spikeproof.graph.chip.events import Synapses


def peak_charges(core: Core, frames: Tensor, slack: float, jitter: float) -> Tensor:
    """[2, N, C, H, W]: the least and the most that each neuron's highest charge can be, in thresholds."""
    pooled = core.pool_events(frames).float().reshape(*frames.shape[:2], -1).contiguous()
    weight = (core.weight / core.threshold).flatten(1).float()
    peaks = _Peaks.apply(weight, pooled, Synapses.of(core), float(slack), float(jitter))
    return peaks.unflatten(2, core.neurons[1:]).movedim(-1, 2)


class _Peaks(torch.autograd.Function):
    """From weights [C, taps] and events [N, T, addresses] to charges [2, N, places, C]."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, frames: Tensor, synapses: Synapses, *lateness: float) -> Tensor:
        # Numba takes a while to import, so that waits for the first call.
        from spikeproof.graph.chip import peak_sweeps as sweeps

        blocks = _in_blocks(weight.detach().T, sweeps.BLOCK)
        peaks, times = blocks.new_empty(2, len(frames), len(blocks), 2 * synapses.size, sweeps.BLOCK).numpy()
        weights, events = blocks.numpy(), frames.detach().numpy()

        def sweep(sample: int) -> tuple:
            arrivals = sweeps.list_arrivals(events[sample], *synapses)
            sums = np.zeros((2, events.shape[1] + 1, sweeps.BLOCK), np.float32)
            sweeps.find_peaks(*arrivals, weights, *lateness, peaks[sample], times[sample], sums)
            return arrivals

        ctx.kept = _for_each(sweep, len(frames)), weights, lateness, times
        return _from_blocks(torch.from_numpy(peaks), len(weight)).unflatten(1, (2, -1)).transpose(0, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_peaks: Tensor) -> tuple:
        from spikeproof.graph.chip import peak_sweeps as sweeps

        arrivals, weights, lateness, times = ctx.kept
        upstream = _in_blocks(of_peaks.transpose(0, 1).flatten(1, 2), sweeps.BLOCK).numpy()
        # Each sample has a sum of its own, so that no result depends on the threads.
        sums = of_peaks.new_zeros(len(arrivals), *weights.shape)
        of_weights = sums.numpy()
        _for_each(
            lambda n: sweeps.add_gradient(
                *arrivals[n], weights, *lateness, upstream[n], times[n], of_weights[n]
            ),
            len(arrivals),
        )
        return _from_blocks(sums.sum(0), of_peaks.shape[-1]).T, None, None, None, None


def _in_blocks(values: Tensor, block: int) -> Tensor:
    """From [..., rows, C] to [..., blocks, rows, block], filled up with zeros."""
    return (
        F.pad(values, (0, -values.shape[-1] % block))
        .unflatten(-1, (-1, block))
        .transpose(-2, -3)
        .contiguous()
    )


def _from_blocks(blocks: Tensor, channels: int) -> Tensor:
    return blocks.transpose(-2, -3).flatten(-2)[..., :channels]


def _for_each(work: Callable[[int], Any], samples: int) -> list:
    if torch.get_num_threads() == 1:
        return list(map(work, range(samples)))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, range(samples)))
