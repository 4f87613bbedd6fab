"""The attack on the order of events. Every order that it tries is run, so its result is one that can happen.

A neuron's count follows its highest charge. So an event should come early in its frame if it excites the neurons
whose spikes help the rival class, or inhibits those that help the true one. Only frames in which a neuron
could pass its peak count.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikeproof.graph.chip.events import RunningCore, Stream

RIVALS, TRIALS = 3, 6
# The deviation of the logarithm of the random factors on the neurons' worth, in all but a rival's first trial.
SPREAD = 0.7
# Later trials add little to the first. They are left out where the lead is still this many times what it took.
FAR = 2


class Execution(NamedTuple):
    """What each core took, in its order, and the spikes of each output neuron."""

    streams: list[Stream]
    outputs: np.ndarray


def execute(cores: Sequence[RunningCore], stream: Stream, priorities: Sequence[np.ndarray] = ()) -> Execution:
    """Without `priorities`, which has one array for each core, each takes its events as they were sent."""
    streams = []
    for number, core in enumerate(cores):
        streams.append(stream.sorted_by(priorities[number]) if priorities else stream)
        stream = core(streams[-1])
    return Execution(streams, np.bincount(stream.addresses, minlength=cores[-1].size))


def worst_execution(cores: Sequence[RunningCore], counts: np.ndarray, label: int) -> Execution:
    """Of the orders that were tried for one sample's events [T, ...], the one that leaves `label` the least lead."""

    def lead(execution: Execution, rival: int) -> float:
        """A tie goes to the lower class."""
        return execution.outputs[label] - execution.outputs[rival] + (0.5 if label < rival else -0.5)

    def least_lead(execution: Execution) -> float:
        return min(lead(execution, rival) for rival in others)

    events, generator = Stream.of(counts), torch.Generator().manual_seed(0)
    worst = first = execute(cores, events)
    others = [number for number in range(len(first.outputs)) if number != label]
    openings = _openings(cores, first, len(counts))
    reachable = openings[-1].highest.flatten().tolist()
    for rival in sorted(others, key=lambda number: -reachable[number])[:RIVALS]:
        best, known = first, openings
        for trial in range(TRIALS):
            if least_lead(worst) < 0:
                return worst
            tried = execute(
                cores, events, _priorities(cores, known, label, rival, generator if trial else None)
            )
            worst = min(worst, tried, key=least_lead)
            if lead(tried, rival) < lead(best, rival):
                best, known = tried, _openings(cores, tried, len(counts))
            if lead(best, rival) > FAR * (lead(first, rival) - lead(best, rival) + 2):
                break
    return worst


class _Opening(NamedTuple):
    frames: Tensor  # [T, C, H, W]: where the order within a frame could raise the neuron's count
    highest: Tensor  # [C, H, W]: its charge under the order that suits it best


def _openings(cores: Sequence[RunningCore], execution: Execution, frames: int) -> list[_Opening]:
    found = []
    for running, stream in zip(cores, execution.streams, strict=True):
        core = running.core
        counts = (
            torch.from_numpy(stream.counts(frames, math.prod(core.inputs))).float().view(-1, *core.inputs)
        )
        weight = core.weight.float()
        added, excitation = core.charge(counts, weight), core.charge(counts, weight.relu())
        charge = added.cumsum(0)
        if core.hard_reset or charge.min() < core.floor:  # It forgets, so any frame may matter.
            found.append(_Opening(excitation > 0, excitation.sum(0)))
            continue
        highest, peak = charge - added + excitation, charge.amax(0).clamp(min=core.threshold)
        found.append(_Opening(highest >= peak, highest.amax(0)))
    return found


@torch.enable_grad()
def _priorities(
    cores: Sequence[RunningCore],
    openings: Sequence[_Opening],
    label: int,
    rival: int,
    generator: torch.Generator | None,
) -> list[np.ndarray]:
    """[T, addresses] for each core. `worth` is what one more spike of each neuron does for the rival."""
    worth = torch.zeros(cores[-1].size)
    worth[rival], worth[label] = 1.0, -1.0
    priorities: list[np.ndarray] = []
    for running, opening in zip(reversed(cores), reversed(openings), strict=True):
        core, worth = running.core, worth.view(running.core.neurons)
        if generator:
            worth = worth * (SPREAD * torch.randn(worth.shape, generator=generator)).exp()
        # The last row is for the recording as a whole.
        weighted = worth * torch.cat([opening.frames, opening.frames.any(0, keepdim=True)])
        counts = torch.zeros(len(weighted), *core.inputs, requires_grad=True)
        (gains,) = torch.autograd.grad(core.charge(counts, core.weight.float()), counts, weighted)
        priorities.insert(0, gains[:-1].flatten(1).numpy())
        worth = gains[-1].contiguous()
    return priorities
