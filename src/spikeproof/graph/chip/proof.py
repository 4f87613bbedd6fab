"""Bounds on the spikes of every core that hold for every order of events.

A spike belongs to the frame of the event that caused it. The proof assumes that each core takes all of one frame
before any of the next, in any order and after any delay, and that nothing is dropped.

Let P and M be the excitation and inhibition that a neuron has had, and G the charge that its floor has given
back. Its membrane is P − M + G − θ·N after N spikes, so N is the whole part of the highest (P − M + G) / θ so far.
That is highest if a frame's excitation comes before its inhibition, and the frame's end is reached in any order.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.shifts import cumulative_range
from spikeproof.graph import NotUnderstood
from spikeproof.graph.chip.core import Core
from spikeproof.nn.step import HIGHEST


class Counts(NamedTuple):
    """The fewest and the most spikes up to the end of each frame: [T, N, C, H, W], as whole numbers in float64.

    They hold for the samples [N] that are `sound`. In the others a membrane may overflow.
    """

    fewest: Tensor
    most: Tensor
    sound: Tensor


def count_bounds(cores: Sequence[Core], frames: Tensor, jitter: int = 0) -> Iterator[Counts]:
    """For the events [N, T, C, H, W], which may each move by `jitter` frames, and then for each core's spikes."""
    fewest, most = (end.transpose(0, 1) for end in cumulative_range(frames.double(), jitter))
    counts = Counts(fewest, most, torch.ones(len(frames), dtype=torch.bool))
    yield counts
    for core in cores:
        yield (counts := _spikes(core, counts))


def keeps_class(last: Core, inputs: Counts, outputs: Counts, y: Tensor) -> Tensor:
    """[N]: whether the neuron of the class `y` ends with more spikes than any other of the `last` core."""
    beaten = outputs.fewest[-1].flatten(1).gather(1, y[:, None]) > outputs.most[-1].flatten(1)
    if last.dense:
        # No neuron fires more than its excitation alone pays for. Where none is inhibited, this loses nothing.
        weight = last.weight.double()
        leads = last.least_leads(
            inputs.fewest[-1], inputs.most[-1], weight[y].clamp(max=last.threshold), weight.relu()
        )
        beaten |= leads.round() >= last.threshold
    return outputs.sound & beaten.scatter(1, y[:, None], True).all(1)


def _spikes(core: Core, inputs: Counts) -> Counts:
    if core.hard_reset:
        raise NotUnderstood(
            f"{core.name} resets to zero, and the proof for any order needs neurons that subtract their threshold."
        )
    weight, theta, floor = core.weight.double(), core.threshold, core.floor
    exciting, inhibiting = weight.relu(), (-weight).relu()
    # An event brings at most one spike. A neuron fires no less than one whose weights end at θ, which never owes any.
    ends = (
        core.charge(inputs.fewest, exciting.clamp(max=theta)),
        core.charge(inputs.most, exciting),
        core.charge(inputs.fewest, inhibiting),
        core.charge(inputs.most, inhibiting),
    )
    fewest = most = least_given = most_given = inhibited = excited = peak = torch.zeros_like(ends[0][0])
    lower, upper = [], []
    for least_up, most_up, least_down, most_down in zip(*(end.round() for end in ends), strict=True):
        # `inhibited` bounds M − G from below at the frame's start. It never falls, since G only undoes inhibition.
        highest, before = most_up - inhibited, most
        peak = peak.maximum(highest - theta * fewest)
        most = most.maximum(highest.div(theta, rounding_mode="floor"))
        fewest = fewest.maximum((least_up - most_down + least_given).div(theta, rounding_mode="floor"))
        # On the floor, G = floor + M + θ·N − P. A spike within this frame has used up its own excitation.
        unpaid = (theta * most - excited).minimum((theta * before - excited).maximum(-inhibited))
        most_given = most_given.maximum(floor + most_down + unpaid)
        least_given = least_given.maximum(floor + least_down + theta * fewest - most_up)
        inhibited, excited = inhibited.maximum(least_down - most_given), least_up
        lower.append(fewest)
        upper.append(most)
    largest = float(exciting.max())
    if largest <= theta:
        peak = peak.clamp(max=theta - 1 + largest)
    return Counts(torch.stack(lower), torch.stack(upper), inputs.sound & (peak.flatten(1).amax(1) <= HIGHEST))
